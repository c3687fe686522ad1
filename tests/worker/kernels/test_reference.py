"""What the kernel interface promises, where comparing with transformers cannot show it."""

import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from kvmesh.worker.kernels.interface import Among, AttentionOp, Storage
from kvmesh.worker.kernels.reference import TorchKernels, attention
from kvmesh.worker.kernels.select import select_kernels
from tests.support.checkpoints import WINDOW, tiny_checkpoint
from tests.support.memory import Memory
from tests.support.models import (
    BLOCK,
    CPU,
    VOCAB,
    Stepper,
    load,
    make_batch,
    on_ranks,
    random_tokens,
)


def test_table_entries_behind_the_window_or_past_the_end_are_not_read():
    model, _ = load(tiny_checkpoint("mistral", vocab_size=VOCAB))
    intact, stale = (Stepper(model, [random_tokens(120)]) for _ in range(2))
    for count in (3 * BLOCK + WINDOW - 1, 1, 5):
        assert torch.equal(intact.step([count])[0], stale.step([count])[0])
        stale.tables[0][0, :3] = stale.tables[0][0, 5:] = 10**6


@pytest.mark.parametrize("family", ["gemma3_text", "deepseek_v3", "qwen3_next"])
def test_two_ranks_continue_from_the_portable_form_that_one_wrote(family):
    folder, tokens = tiny_checkpoint(family, vocab_size=VOCAB), random_tokens(50)
    whole = Stepper(load(folder)[0], [tokens])
    whole.step([37])

    def resume(collectives):
        shard = Stepper(load(folder, collectives)[0], [tokens])
        for lane, rule in enumerate(shard.model.lanes):
            slots = whole.tables[lane][0].long()
            heads = list(rule.head_range(collectives.rank, collectives.size))
            parts = whole.stores[lane].read(slots)
            assert all(part.is_contiguous() and part.shape[2] == len(rule.layers) for part in parts)
            shard.stores[lane].write(slots, [part[:, heads] for part in parts])
        shard.done = [37]
        return shard.step([13])[0]

    resumed = torch.cat(on_ranks(2, resume), 1)
    torch.testing.assert_close(resumed, whole.step([13])[0], atol=1e-4, rtol=0)


def test_copy_moves_every_layer_and_nothing_else():
    store = TorchKernels(CPU, torch.float32).kv_store(layers=2, slots=4, heads=3, block=4, dim=5)
    parts = list(torch.randn(2, 4, 3, 2, 4, 5))
    store.write(torch.arange(4), parts)
    store.copy(torch.tensor([3]), torch.tensor([1]))
    for before, after in zip(parts, store.read(torch.arange(4)), strict=True):
        assert torch.equal(after, before[[0, 3, 2, 3]])


def test_selection_falls_back_and_says_why(monkeypatch):
    class Unavailable(Exception):
        pass

    def refuse(dtype, threads):
        raise Unavailable("no AVX2")

    back_end = SimpleNamespace(
        load=lambda dtype, threads: (dtype, threads), Unavailable=Unavailable
    )
    monkeypatch.setitem(sys.modules, "kvmesh.worker.kernels.cpu", back_end)
    assert select_kernels(CPU, torch.float32, 3, "auto") == (torch.float32, 3)
    assert type(select_kernels(CPU, torch.float32, 3, "torch")) is TorchKernels
    back_end.load = refuse
    fallback = select_kernels(CPU, torch.float32, 3, "auto")
    assert type(fallback) is TorchKernels
    assert "no AVX2" in fallback.description


def plain_step(op, sequences, kv_type=None, device=CPU, dtype=torch.float32, block=16):
    """A step of (cached, new) sequences, whose contexts lie in their own random blocks."""
    torch.manual_seed(0)
    kernels, width = TorchKernels(device, dtype), -(-max(map(sum, sequences)) // block)
    table = torch.arange((len(sequences) + 1) * width, dtype=torch.int32).view(-1, width)
    store = kernels.kv_store(1, table.numel(), op.kv_heads, block, op.head_dim, Storage(kv_type))
    for part in store.parts:
        part.copy_(torch.randn(part.shape, device=device))
    batch = make_batch([(n, *each) for n, each in enumerate(sequences)], (table.to(device),))
    qkv = torch.randn(
        len(batch.positions), (op.heads + 2 * op.kv_heads) * op.head_dim, device=device
    )
    return partial(kernels.attention, qkv.to(dtype), op, store, batch)


@pytest.mark.parametrize(
    "options", [{}, {"window": 21}, {"window": 32, "chunked": True}, {"sinks": torch.randn(4)}]
)
def test_attention_is_the_same_in_pieces_of_any_size(monkeypatch, options):
    op = AttentionOp(0, 0, 4, 2, 8, 0.4, torch.empty(999, 0), **options)
    sequences = [(0, 1), (600, 1), (30, 1), (31, 1), (400, 1), (0, 50), (70, 33)]
    whole = plain_step(op, sequences)()
    monkeypatch.setattr(attention, "GATHERED_BYTES", 40 * 2 * 8 * 4)  # 40 keys
    monkeypatch.setattr(attention, "MOST_SCORES", 300)
    torch.testing.assert_close(plain_step(op, sequences)(), whole, atol=1e-5, rtol=0)


class Fused(Memory):
    """As a GPU's fused attention, which keeps no scores, and takes no `enable_gqa` with a mask."""

    def __init__(self):
        super().__init__()
        self.calls = 0

    def attend(self, q, k, v, mask, scale):
        assert q.shape[:2] == k.shape[:2] and q.ndim == 4 and q.dtype == torch.bfloat16
        self.calls += 1
        bias = None if mask is None else mask.to(q.dtype)
        return torch.empty_like(q) if bias is None else torch.empty_like(q) + bias.numel()


@pytest.mark.parametrize("kv_type", [None, torch.int8])
@pytest.mark.parametrize(
    ("sequences", "calls"),
    [
        ([(1000 + n, 1) for n in range(100)], 2),
        ([(120_000, 1024)], None),
        ([(1_000_000, 1), (200_000, 40)], None),
    ],
)
def test_attention_is_batched_and_its_memory_is_bounded(monkeypatch, kv_type, sequences, calls):
    meta = torch.device("meta")
    op = AttentionOp(0, 0, 32, 8, 128, 0.1, torch.empty(2**20, 0, device=meta))
    step, memory = plain_step(op, sequences, kv_type, meta, torch.bfloat16), Fused()
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", memory.attend)
    memory.ignore(step.args[0], *step.args[2].parts)
    with memory:
        step()
    assert 2**27 < memory.peak < 5 * attention.GATHERED_BYTES
    assert calls is None or 1 <= memory.calls <= calls


def test_experts_take_two_grouped_products_however_many_are_chosen(monkeypatch):
    kernels, calls, real = TorchKernels(CPU, torch.float32), [], torch.nn.functional.grouped_mm
    monkeypatch.setattr(
        torch.nn.functional,
        "grouped_mm",
        lambda *args, offs: calls.append(1) or real(*args, offs=offs),
    )
    gate, up, down = torch.randn(12, 8, 16), torch.randn(12, 8, 16), torch.randn(12, 16, 8)
    x, shares, chosen = torch.randn(40, 16), torch.rand(40, 3), torch.rand(40, 20).topk(3).indices
    stacks = kernels.pack_experts(gate, up, down)
    actual = kernels.experts(x, stacks, chosen.int(), shares, "silu", Among(5, 20))
    every = torch.einsum(
        "tei,ehi->teh",
        F.silu(torch.einsum("th,eih->tei", x, gate)) * torch.einsum("th,eih->tei", x, up),
        down,
    )
    weights = torch.zeros(40, 20).scatter_(1, chosen, shares)[:, 5:17]
    torch.testing.assert_close(actual, (every * weights[..., None]).sum(1), atol=1e-3, rtol=0)
    assert len(calls) == 2
