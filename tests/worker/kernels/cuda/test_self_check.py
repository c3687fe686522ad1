"""The check at start-up passes sound kernels, and finds each one that is wrong on purpose."""

from functools import partial

import pytest
import torch

from kvmesh.cluster.errors import StartupError
from kvmesh.worker.kernels.cuda import (
    attention,
    delta,
    expanded,
    experts,
    lookup,
    low_rank,
    products,
    router,
    rowwise,
    self_check,
)
from kvmesh.worker.kernels.cuda import kernels as back_end
from kvmesh.worker.kernels.faults import fault_of
from kvmesh.worker.sampling import fused
from kvmesh.worker.sampling.self_check import compare_samples
from tests.support.checkpoints import tiny_checkpoint
from tests.support.gpu import DEVICE, assert_close
from tests.support.models import VOCAB, make_batch
from tests.worker.kernels.cuda.test_models import prepare, tiny

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("dtype", [torch.float16])]
SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
LATENT = SMALL | {"num_key_value_heads": 2}


def spoiled(result):
    """In one row of many."""
    result[-1] = result[-1].roll(1)
    return result


def refuse(*_):
    raise RuntimeError("out of resource: shared memory\nand a page of source")


# By the kernel's name: a function beneath it, and what goes wrong after it has run.
FAULTS = {
    "linear": (products, "multiply", lambda out, *_: spoiled(out)),
    "embed": (lookup, "widened_rows", lambda out, *_: out.fill_(torch.nan)),
    "gated": (rowwise, "gate", lambda out, *_: out * 1.1),
    "add_low_rank": (low_rank, "add_low_rank", lambda _, out, *rest: spoiled(out)),
    "rms_norm": (rowwise, "norm", refuse),
    "layer_norm": (rowwise, "norm", lambda out, x, w, b, e, sums: sums is None or sums.zero_()),
    "mean_squares": (rowwise, "mean_squares", lambda out, *_: out[:, :1]),
    "split_norm": (rowwise, "split_norm", lambda _, x, *rest: spoiled(x)),
    "route": (router, "route", lambda out, *_: ((out[0] + 1) % 4, out[1])),
    "count_choices": (router, "count_choices", lambda _, chosen, counts, batch: counts.add_(1)),
    "experts": (experts, "run_experts", lambda out, *_: spoiled(out)),
    "attention": (attention, "attend_decodes", lambda _, *given: given[-1][0].zero_()),
    "latent_attention": (back_end, "rotate_and_store", lambda out, *_: -out),
    "expanded_attention": (expanded, "attend_expanded", lambda out, *_: [*map(spoiled, out)]),
    "gated_delta": (delta, "run_chunks", lambda _, *given: given[3].state.mul_(0.9)),
}
FAULTS["gated_linear"] = FAULTS["gated"]
# A model, its settings, and the kernels that are spoiled in it at once.
MODELS = {
    "quantised": (
        partial(tiny_checkpoint, "llama", vocab_size=VOCAB, **SMALL),
        {"quantization": "int4", "enable_lora": True},
        ["linear", "embed", "gated", "add_low_rank", "attention"],
    ),
    "recurrent": (
        partial(tiny, "qwen3_5_moe_text"),
        {},
        ["gated_linear", "rms_norm", "route", "count_choices", "experts", "gated_delta"],
    ),
    "latent": (
        partial(tiny_checkpoint, "deepseek_v3", vocab_size=VOCAB, **LATENT),
        {},
        ["latent_attention"],
    ),
    "expanded": (
        partial(tiny_checkpoint, "deepseek_v3", vocab_size=VOCAB, **LATENT),
        {},
        ["expanded_attention"],
    ),
    "split norms": (
        partial(tiny_checkpoint, "minimax_m2", vocab_size=VOCAB, **SMALL),
        {},
        ["mean_squares", "split_norm"],
    ),
    "layer norms": (
        partial(tiny_checkpoint, "gpt2", vocab_size=VOCAB, num_hidden_layers=1),
        {},
        ["layer_norm"],
    ),
}


def logits_of(model, forward, tables):
    """Of a chunk and then of a decode, with any adapters' kernels."""
    steps = [make_batch([chunk], tables) for chunk in ((0, 0, 2), (0, 2, 1))]
    if model.adapters is None:
        return torch.cat([model.logits(forward(batch)) for batch in steps])
    with model.adapters.bank.applied(steps[0].token_rows):
        first = model.logits(forward(steps[0]))
    return torch.cat([first, model.logits(forward(steps[1]))])


@pytest.mark.parametrize("name", MODELS)
def test_exactly_the_wrong_kernels_are_replaced(kernels, reference, monkeypatch, name):
    folder, settings, wrong = MODELS[name]
    for module, function, spoil in map(FAULTS.get, wrong):
        real = getattr(module, function)

        def faulty(*args, real=real, spoil=spoil):
            result = real(*args)
            changed = spoil(result, *args)
            return result if "layer_norm" in wrong else changed

        monkeypatch.setattr(module, function, faulty)
    trial, told = partial(logits_of, *prepare(folder(), kernels, **settings)), []
    faults = kernels.find_faults(trial, 8, 20, told.append)
    assert {*faults} == {*wrong} < {*told}
    assert_close(trial(), logits_of(*prepare(folder(), reference, **settings)))
    assert kernels.fall_back([]) == (name not in ("quantised", "recurrent", "latent"))
    if "rms_norm" in faults:
        assert faults["rms_norm"] == "it fails with RuntimeError: out of resource: shared memory"
        assert kernels.progress() > 0


def test_every_tuned_kernel_has_a_probe_and_a_planted_fault(kernels):
    plumbing = [
        "pack",
        "pack_experts",
        "expands",
        "accelerate",
        "record",
        "progress",
        "find_faults",
        "fall_back",
    ]
    tuned = {name for name in vars(type(kernels)) if not name.startswith("_")} - {*plumbing}
    planted = {name for *_, wrong in MODELS.values() for name in wrong}
    assert tuned == {*self_check.TUNED} == planted


@pytest.mark.parametrize("fault", [None, "token", "position"])
def test_a_wrong_sample_is_found(kernels, monkeypatch, fault):
    def pick(logits, rows, samplers, scanned, moves, real=fused.pick):
        if fault == "token":
            samplers = samplers._replace(filters=samplers.filters.roll(1, 0))
        return real(logits, rows, samplers, scanned, moves and fault != "position")

    monkeypatch.setattr(fused, "pick", pick)
    assert bool(compare_samples(VOCAB, 2, kernels.dtype, DEVICE)) == bool(fault)


def test_a_fault_that_breaks_the_device_ends_the_start(monkeypatch, dtype):
    def broken(*_, **__):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(torch, "zeros", broken)
    with pytest.raises(
        StartupError, match=r"kernel experts broke .* illegal memory .* --kernels torch"
    ):
        fault_of("experts", DEVICE, broken)
