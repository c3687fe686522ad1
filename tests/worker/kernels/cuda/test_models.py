"""Whole tiny models through the CUDA back end, with decode steps replayed."""

from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.worker.distributed.topology import Topology
from kvmesh.worker.executor.adapters import AdapterRows
from kvmesh.worker.kernels.cuda import expanded
from kvmesh.worker.models import inspect_model, load_model
from kvmesh.worker.scheduler.plan import DecodeInput, KVCacheHandle, StepPlan
from tests.support.adapters import peft_adapter
from tests.support.checkpoints import WINDOW, tiny_checkpoint
from tests.support.gpu import assert_close
from tests.support.models import VOCAB, make_batch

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
    config = ServeConfig(
        model=str(folder), dtype=str(kernels.dtype).removeprefix("torch."), **settings
    )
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
@pytest.mark.parametrize("dtype", [torch.float32])
@torch.inference_mode()
def test_a_model_expands_its_latents_unless_adapters_are_in_use(kernels, reference, monkeypatch):
    folder, launched = tiny("mistral4"), []
    monkeypatch.setattr(
        expanded, "gains", lambda op, expansion, batch: batch.decodes < len(batch.rows)
    )
    attend = expanded.attend_expanded
    monkeypatch.setattr(
        expanded, "attend_expanded", lambda *args: launched.append(1) or attend(*args)
    )
    (model, forward, tables), (_, expected, _) = (
        prepare(folder, each, enable_lora=True) for each in (kernels, reference)
    )
    batch = make_batch([(0, 0, 1), (2, 0, 23)], tables, torch.randint(VOCAB, (24,)))
    assert_close(forward(batch), expected(batch))
    with model.adapters.bank.applied(batch.token_rows):
        forward(batch)
    assert len(launched) == 2  # once in each layer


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
