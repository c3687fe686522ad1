"""Whole tiny models through the CUDA back end, with decode steps replayed."""

from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from triton.runtime.jit import JITFunction

from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.worker.distributed.topology import Topology
from kvmesh.worker.executor.adapters import AdapterRows
from kvmesh.worker.kernels.cuda.kernels import CudaKernels
from kvmesh.worker.models import inspect_model, load_model
from kvmesh.worker.scheduler.plan import DecodeInput, KVCacheHandle, StepPlan
from tests.support.adapters import peft_adapter
from tests.support.checkpoints import FAMILIES, WINDOW, tiny_checkpoint
from tests.support.gpu import H100, assert_close, make_batch, rerun
from tests.support.models import VOCAB
from tests.support.quantized import quantized_copy

BLOCK = 16
# The interpreter takes milliseconds for each program, so these have fewer layers and heads.
SMALLER = {
    "gemma3_text": {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen3_5_moe_text": {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "num_experts": 4,
        "num_experts_per_tok": 2,
    },
}


def steps(prompt):
    """(row, tokens cached, new tokens). Two mixed steps, then two that are replayed."""
    return [
        [(0, 0, 1), (1, 0, 2), (2, 0, prompt)],
        [(0, 1, 1), (2, prompt, 2)],
        [(2, prompt + 2, 1), (0, 2, 1), (1, 2, 1)],
        [(2, prompt + 3, 1), (2, prompt + 4, 1)],  # a run, and then padding
    ]


def tiny(family):
    return tiny_checkpoint(family, vocab_size=VOCAB, **SMALLER.get(family, {}))


def prepare(folder, kernels, **settings):
    """The model, and its eager forward pass over a cache of NaNs, with that cache's tables."""
    config = ServeConfig(model=str(folder), dtype="float32", **settings)
    spec = inspect_model(config)
    model, _ = load_model(
        config, spec, kernels, Topology(spec.family.num_hidden_layers), lambda _: None
    )
    slots = torch.arange(7, device=kernels.device)
    stores = [model.new_store(lane, len(slots), BLOCK) for lane in range(len(model.lanes))]
    for store in stores:
        store.write(slots, [part.fill_(torch.nan) for part in store.read(slots)])
    table = torch.tensor([[5, 2], [1, 4], [6, 3], [0, 0]], dtype=torch.int32).to(kernels.device)
    return model, partial(model.forward, stores=stores), (table,) * len(stores)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32])
@pytest.mark.parametrize(
    ("family", "prompt"), [("gemma3_text", WINDOW), ("deepseek_v3", 15), ("qwen3_5_moe_text", 4)]
)
@torch.inference_mode()
def test_logits_equal_the_reference(kernels, reference, family, prompt):
    model, forward, tables = prepare(tiny(family), kernels)
    expected_model, expected_forward, _ = prepare(tiny(family), reference)
    # The interpreter is too slow to record the smaller sizes too.
    with patch("kvmesh.worker.kernels.cuda.graphs.recorded_sizes", lambda _: [3]):
        forward = kernels.accelerate(forward, tables, 3)
    for chunks in steps(prompt):
        batch = make_batch(chunks, tables, torch.randint(VOCAB, (sum(c[2] for c in chunks),)))
        assert_close(model.logits(forward(batch)), expected_model.logits(expected_forward(batch)))
    assert forward.replayed_steps == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "writer"),
    [*((each, None) for each in FAMILIES), ("qwen3_moe", "gptq-act-order"), ("llama", "ct-w8a8")],
)
def test_a_step_never_reads_the_device_or_gives_it_host_memory(family, writer, tmp_path):
    """Either would break a graph. Meta tensors have no values, so any read of one raises."""
    launches = []

    def launch(kernel, *args, **kwargs):
        flat = [each for arg in args for each in (arg if isinstance(arg, tuple) else [arg])]
        launches.append({arg.device.type for arg in flat if isinstance(arg, torch.Tensor)})

    kernels = CudaKernels(torch.device("meta"), torch.bfloat16, H100, lambda: rerun)
    folder = quantized_copy(tiny(family), tmp_path, writer)[0] if writer else tiny(family)
    model, forward, tables = prepare(folder, kernels)
    adapted, with_adapters, _ = prepare(folder, kernels, enable_lora=True)
    with patch.object(JITFunction, "run", launch):
        with adapted.adapters.bank.applied((batch := make_batch(steps(9)[1], tables)).token_rows):
            adapted.logits(with_adapters(batch))
        assert forward(make_batch(steps(9)[1], tables)).shape == (3, model.hidden_size)
    assert set().union(*launches) == {"meta"}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32])
@torch.inference_mode()
def test_one_recording_serves_whichever_adapters_its_rows_come_to_have(kernels, reference):
    folder = tiny_checkpoint(vocab_size=VOCAB, num_hidden_layers=1)
    ids = [torch.randint(VOCAB, (sum(chunk[2] for chunk in chunks),)) for chunks in steps(5)]
    builder = SimpleNamespace(upload=lambda lists: torch.tensor(lists).int().to(kernels.device))

    def run(back_end):
        model, layers, tables = prepare(folder, back_end, enable_lora=True, max_loras=2)
        rows, recorded = AdapterRows(model.adapters, builder), []

        def accelerate(forward):
            with patch("kvmesh.worker.kernels.cuda.graphs.recorded_sizes", lambda _: [3]):
                recorded.append(back_end.accelerate(forward, tables, 3))
            return recorded[-1]

        forward, results = rows.forward(layers, accelerate), []
        for slot in range(2):  # only after the recordings were made
            model.adapters.load(slot, peft_adapter(folder, seed=slot))
        for chunks, tokens, slots in zip(
            steps(5), ids, [{2: 1}, {2: 1}, {0: 0, 2: 1}, {}], strict=True
        ):
            inputs = [DecodeInput("", [], KVCacheHandle(c[0], 0), *[None] * 4) for c in chunks]
            rows.begin(StepPlan(0, 0, started=[(0, 0), (0, 2)], adapted=slots, inputs=inputs))
            results.append(forward(make_batch(chunks, tables, tokens)).clone())
        return results, recorded

    (found, recorded), (expected, _) = run(kernels), run(reference)
    for pair in zip(found, expected, strict=True):
        assert_close(*pair)
    assert [each.replayed_steps for each in recorded] == [1, 1]
