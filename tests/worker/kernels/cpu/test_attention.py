"""Paged attention equals the reference's, through scattered slots that start out as NaN."""

import random
from dataclasses import replace

import psutil
import pytest
import torch

from kvmesh.worker.kernels.interface import AttentionOp, LatentOp, Storage, Temperature
from kvmesh.worker.kernels.kv_types import KV_TYPES
from kvmesh.worker.kernels.reference import TorchKernels
from tests.support.cpu import (
    DTYPES,
    ISAS,
    REAL_ISAS,
    assert_close,
    back_ends,
    batch_of,
    every_path,
    randn,
    run_of,
    strided,
)

STALE = 10**9
LONGEST = 700


def rope(dims):
    angles = torch.arange(LONGEST)[:, None] * 100 ** -torch.linspace(0, 1, dims // 2)
    return torch.cat([angles.cos(), angles.sin()], 1)


def poisoned(part):
    return torch.full_like(part, -128 if part.dtype == torch.int8 else torch.nan)


class Pair:
    """The tuned kernels beside the reference, with caches of the same type and the same table."""

    def __init__(self, isa, dtype, op, block, rows=3, threads=3, kv_type=None):
        self.op, self.block, self.storage = op, block, Storage(kv_type)
        self.kernels = back_ends(isa, dtype, threads)[0], TorchKernels(torch.device("cpu"), dtype)
        # A key that two back ends compute a bit apart may round to different cached values.
        self.tolerance = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 2e-5}[dtype]
        if dtype == torch.bfloat16 and "bf16" in isa:
            self.tolerance = 5e-2
        if kv_type is not None:
            rounds = "bf16" in isa and (kv_type != torch.int8 or isinstance(op, LatentOp))
            self.tolerance = max(self.tolerance, 5e-2 if rounds else 2e-3)
        width = -(-LONGEST // block)
        self.table = (1 + torch.randperm(rows * width)).view(rows, width).int()
        slots = torch.arange(rows * width + 1)
        self.stores = [self._new_store(kernels, len(slots)) for kernels in self.kernels]
        for store in self.stores:
            store.write(slots, [poisoned(part) for part in store.read(slots)])

    def _new_store(self, kernels, slots):
        op = self.op
        if isinstance(op, LatentOp):
            dim = op.latent_dim + op.rope.shape[1]
            return kernels.latent_store(2, slots, self.block, dim, self.storage)
        return kernels.kv_store(2, slots, op.kv_heads, self.block, op.head_dim, self.storage)

    def step(self, spans):
        op, table = self.op, torch.full_like(self.table, STALE)
        for row, first, count in spans:
            window = getattr(op, "window", 0) or LONGEST
            seen = slice(
                max(0, first - window + 1) // self.block, -(-(first + count) // self.block)
            )
            table[row, seen] = self.table[row, seen]
        batch = batch_of(table, spans)
        if isinstance(op, LatentOp):
            dim = op.latent_dim + op.rope.shape[1]
            name, widths = "latent_attention", [op.heads * dim, dim]
        else:
            name, widths = "attention", [(op.heads + 2 * op.kv_heads) * op.head_dim]
        inputs = [randn(len(batch.positions), width) for width in widths]
        actual, expected = (
            getattr(kernels, name)(*map(strided, inputs), op, store, batch)
            for kernels, store in zip(self.kernels, self.stores, strict=True)
        )
        assert_close(actual, expected, self.tolerance)

    def run_mixed_steps(self, steps=7):
        generator, done = random.Random(self.block), [0] * len(self.table)
        for _ in range(steps):
            counts = [generator.choice([1, 1, 2, 17, 64, 97]) for _ in done]
            self.step([(row, done[row], count) for row, count in enumerate(counts)])
            done = [before + count for before, count in zip(done, counts, strict=True)]


@every_path
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "rotary", "block", "window", "normed"),
    [
        (9, 3, 64, 64, 64, 0, False),
        (2, 2, 24, 8, 16, 0, True),
        (4, 1, 7, 6, 256, 0, False),
        (2, 1, 32, 32, 32, 45, True),
        (2, 1, 16, 16, 21, 150, False),
        (50, 1, 8, 8, 128, 1, False),
    ],
)
def test_prefill_and_decode_mixed(isa, dtype, heads, kv_heads, dim, rotary, block, window, normed):
    norms = [1 + randn(dim, scale=0.2) if normed else None for _ in range(2)]
    op = AttentionOp(0, 1, heads, kv_heads, dim, dim**-0.5, rope(rotary), window, *norms)
    Pair(isa, dtype, op, block).run_mixed_steps()


@every_path
@pytest.mark.parametrize(("heads", "latent", "rotary", "block"), [(4, 64, 16, 64), (3, 21, 4, 16)])
def test_latent(isa, dtype, heads, latent, rotary, block):
    op = LatentOp(0, 1, heads, latent, (latent + rotary) ** -0.5, rope(rotary))
    Pair(isa, dtype, op, block).run_mixed_steps()


@every_path
@pytest.mark.parametrize("window", [0, 400])
def test_a_long_context_is_split_over_threads(isa, dtype, window):
    op = AttentionOp(0, 0, 2, 1, 16, 0.25, rope(16), window)
    pair = Pair(isa, dtype, op, 32, rows=1, threads=4)
    for first, count in [(0, 600), (600, 1), (601, 20), (621, 1)]:
        pair.step([(0, first, count)])
        assert pair.kernels[0].attention_work().pieces >= 3


@every_path
@pytest.mark.parametrize("threads", [1, 4])
def test_sequences_that_share_prefixes_as_a_tree(isa, dtype, threads):
    op = AttentionOp(0, 0, 16, 2, 16, 0.25, rope(16))
    pair = Pair(isa, dtype, op, 16, rows=12, threads=threads)
    pair.step([(0, 0, 400)])
    lengths = [400]
    generator = random.Random(0)
    for row in range(1, 12):
        parent = generator.randrange(row)
        blocks = lengths[parent] // 16 - generator.choice([0, 0, 1, 5])
        pair.table[row, :blocks] = pair.table[parent, :blocks]
        own = generator.choice([0, 3, 15, 40])
        if own:
            pair.step([(row, 16 * blocks, own)])
        lengths.append(16 * blocks + own)
    for turn in range(2):
        pair.step([(row, length + turn, 1) for row, length in enumerate(lengths)])


def test_shared_blocks_are_read_once():
    pair = Pair("avx2", torch.float32, AttentionOp(0, 0, 3, 1, 16, 0.25, rope(16)), 16, rows=4)
    pair.table[1:, :20] = pair.table[0, :20]
    pair.table[3, 20:25] = pair.table[2, 20:25]
    pair.step([(0, 0, 320)])
    pair.step([(1, 320, 5), (2, 320, 80)])
    pair.step([(0, 320, 1), (1, 325, 1), (2, 400, 1), (3, 400, 1)])
    assert pair.kernels[0].attention_work().keys_read == 320 + 80 + (1 + 6 + 1 + 1)


def quarter_turns(dims):
    """A rope that rounds nothing, so that all back ends quantise the very same keys."""
    return rope(dims).round()


EIGHT_BIT = {
    "grouped": (AttentionOp(0, 1, 9, 3, 64, 0.125, quarter_turns(64)), 64),
    "odd-sizes": (AttentionOp(0, 1, 4, 1, 7, 0.4, quarter_turns(6)), 256),
    "windowed": (AttentionOp(0, 1, 2, 2, 32, 0.2, quarter_turns(8), 45), 16),
    "deep-sums": (AttentionOp(0, 1, 1, 1, 640, 0.04, quarter_turns(8)), 32),
    "latent": (LatentOp(0, 1, 4, 64, 0.1, quarter_turns(16)), 64),
    "odd-latent": (LatentOp(0, 1, 3, 21, 0.2, quarter_turns(4)), 16),
}


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("kv_type", KV_TYPES)
@pytest.mark.parametrize("case", EIGHT_BIT)
def test_an_8_bit_cache_holds_the_references_bytes_and_gives_its_results(isa, kv_type, case):
    pair = Pair(isa, torch.float32, *EIGHT_BIT[case], kv_type=KV_TYPES[kv_type])
    pair.run_mixed_steps(5)
    slots = torch.arange(pair.table.numel() + 1)
    ours, theirs = (store.read(slots) for store in pair.stores)
    written = ~theirs[-1][..., 0].isnan()
    assert written.any()
    for part, expected in zip(ours, theirs, strict=True):
        assert torch.equal(part.float()[written], expected.float()[written])


SINKS = torch.tensor([-80.0, 0.0, 2.0, 4.0, 6.0, 200.0])
OPTIONS = {
    "sinks": {"sinks": SINKS, "window": 350},
    "capped-sinks": {"sinks": SINKS, "soft_cap": 1.5},
    "chunks": {"window": 301, "chunked": True, "rope": quarter_turns(8)[:301]},
    "no-rope": {"rope": torch.empty(LONGEST, 0), "temperature": Temperature(0.3, 100, 1)},
}


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("kv_type", [None, *KV_TYPES])
@pytest.mark.parametrize("option", OPTIONS)
def test_an_option_in_whole_split_and_shared_pieces(isa, kv_type, option):
    op = replace(AttentionOp(0, 1, 6, 2, 16, 0.25, quarter_turns(8)), **OPTIONS[option])
    pair = Pair(isa, torch.float32, op, 16, threads=4, kv_type=KV_TYPES.get(kv_type))
    pair.table[1:, :18] = pair.table[0, :18]
    pair.step([(0, 0, 299)])
    pair.step([(0, 299, 1), (1, 288, 1), (2, 288, 1)])
    assert pair.kernels[0].attention_work().keys_read == 288 + (12 + 1 + 1)
    pair.step([(0, 300, 5)])  # a piece with few queries is split, and a chunk ends within it
    pair.step([(0, 305, 1), (1, 289, 1), (2, 289, 80)])


RUN_OPS = {
    "plain": AttentionOp(0, 1, 24, 8, 64, 0.125, quarter_turns(8)),
    "latent": LatentOp(0, 1, 4, 64, 0.1, quarter_turns(16)),
    "short-window": AttentionOp(0, 1, 2, 2, 32, 0.2, quarter_turns(8), 5),
} | {
    name: replace(AttentionOp(0, 1, 6, 2, 16, 0.25, quarter_turns(8)), **options)
    for name, options in OPTIONS.items()
}


@pytest.mark.parametrize("isa", REAL_ISAS)
@pytest.mark.parametrize("kv_type", [None, *KV_TYPES])
@pytest.mark.parametrize("case", RUN_OPS)
def test_runs_beside_a_chunk_and_after_rejected_drafts(isa, kv_type, case):
    pair = Pair(isa, torch.float32, RUN_OPS[case], 16, kv_type=KV_TYPES.get(kv_type))
    pair.step([(0, 0, 298), *run_of(1, 0, 3)])
    pair.table[2, :18] = pair.table[0, :18]
    pair.step([*run_of(0, 298, 9), *run_of(2, 288, 4), (1, 3, 20)])
    pair.step([*run_of(0, 300, 33), *run_of(1, 23, 2), (2, 289, 1)])


@pytest.mark.parametrize("case", ["plain", "latent", "sinks"])
def test_a_run_reads_its_keys_once(case):
    pair = Pair("avx2", torch.float32, RUN_OPS[case], 16)
    pair.step([(0, 0, 400)])
    pair.step(run_of(0, 400, 32))
    seen = 350 + 31 if case == "sinks" else 432
    assert pair.kernels[0].attention_work().keys_read == seen


@pytest.mark.parametrize("isa", REAL_ISAS)
@pytest.mark.parametrize("kv_type", [None, *KV_TYPES])
@pytest.mark.parametrize("case", RUN_OPS)
def test_a_lone_sequences_token_gets_the_same_bits_in_any_run(isa, kv_type, case):
    op = RUN_OPS[case]
    latent = isinstance(op, LatentOp)
    widths = [op.heads * 80, 80] if latent else [(op.heads + 2 * op.kv_heads) * op.head_dim]
    inputs = [randn(560, width) for width in widths]
    for dtype, block, threads in [(torch.bfloat16, 64, 2), (torch.float32, 16, 5)]:
        pair = Pair(isa, dtype, op, block, rows=1, threads=threads, kv_type=KV_TYPES.get(kv_type))
        attend = pair.kernels[0].latent_attention if latent else pair.kernels[0].attention

        def step(spans, pair=pair, attend=attend):
            batch = batch_of(pair.table, spans)
            return attend(*(x[batch.positions] for x in inputs), op, pair.stores[0], batch)

        step([(0, 0, 560)])
        # Runs pass a first cut, the end of a chunk, and a window's start moving over a cut.
        for first, count in [(0, 3), (110, 40), (293, 17), (465, 32), (510, 4)]:
            alone = torch.cat([step([span]) for span in run_of(0, first, count)])
            assert torch.equal(step(run_of(0, first, count)), alone)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("kv_type", KV_TYPES)
def test_a_checkpoints_scales_saturate_large_values_and_keep_small_ones(isa, kv_type):
    """With fp8, the second head's values are nearly all subnormal."""
    scales = torch.tensor([[0.003, 0.002], [0.05, 0.05 if kv_type == "int8" else 150.0]])
    op = AttentionOp(0, 1, 4, 2, 32, 0.2, quarter_turns(8), kv_scales=scales)
    pair = Pair(isa, torch.float32, op, 16, kv_type=KV_TYPES[kv_type])
    pair.run_mixed_steps(4)
    kept = pair.stores[0].read(pair.table[0, :1].long())[-1]
    assert torch.equal(kept[0, :, 1, 0], scales)


@pytest.mark.parametrize("dtype", [*DTYPES, *KV_TYPES.values()], ids=str)
@pytest.mark.parametrize(
    "op",
    [
        AttentionOp(0, 1, 4, 2, 23, 0.2, quarter_turns(8)),
        AttentionOp(0, 1, 4, 2, 48, 0.2, quarter_turns(8)),
        LatentOp(0, 1, 2, 24, 0.2, quarter_turns(8)),
    ],
    ids=["odd-heads", "whole-panels", "latent"],
)
def test_blocks_pass_between_back_ends_in_the_portable_form(dtype, op):
    wide = dtype in DTYPES
    pair = Pair("avx2", dtype if wide else torch.float32, op, 16, kv_type=None if wide else dtype)
    pair.step([(0, 0, 41)])
    first, second, third = pair.table[:, :3].long()
    for source, target in (pair.stores, pair.stores[::-1]):
        parts = source.read(first)
        assert all(part.is_contiguous() for part in parts)
        target.write(second, parts)
        target.copy(second, third)
    pair.step([(1, 41, 1), (2, 35, 9)])


def test_a_batch_that_points_outside_the_store_is_refused():
    tuned, _ = back_ends("avx2", torch.float32)
    op, store = AttentionOp(0, 0, 1, 1, 8, 1.0, rope(8)), tuned.kv_store(1, 4, 1, 16, 8)
    for slot, span in [(4, (0, 0, 1)), (-1, (0, 0, 1)), (1, (0, 16, 1)), (1, (1, 0, 1))]:
        batch = batch_of(torch.tensor([[slot]], dtype=torch.int32), [span])
        with pytest.raises(IndexError, match="outside its table or store"):
            tuned.attention(randn(1, 24), op, store, batch)
    with pytest.raises(IndexError, match="rope table"):
        tuned.attention(randn(1, 24), replace(op, rope=op.rope[:0]), store, batch)


def test_a_store_takes_memory_only_as_its_slots_are_used():
    tuned, _ = back_ends("avx2", torch.bfloat16)
    before = psutil.Process().memory_info().rss
    store = tuned.kv_store(30, 4000, 3, 64, 64)  # 5.9 GB
    store.copy(torch.tensor([1]), torch.tensor([3999]))
    assert psutil.Process().memory_info().rss - before < 50e6
