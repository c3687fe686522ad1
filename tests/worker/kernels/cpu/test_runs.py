"""A run, which is a token and its drafts, gives what its tokens give one step at a time."""

from dataclasses import replace

import pytest
import torch

from kvmesh.worker.distributed.collectives import SingleRank
from kvmesh.worker.kernels.interface import DeltaOp
from kvmesh.worker.kernels.reference import TorchKernels
from tests.support.checkpoints import tiny_checkpoint
from tests.support.cpu import (
    REAL_ISAS,
    CpuKernels,
    assert_close,
    batch_of,
    ints,
    load_on,
    randn,
    run_of,
)
from tests.support.models import BLOCK, VOCAB, random_tokens

STALE = 10**9


def back_end(name, dtype=torch.float32, threads=3):
    if name == "reference":
        return TorchKernels(torch.device("cpu"), dtype)
    return CpuKernels(dtype, threads, name)


class Recurrence:
    """One DeltaNet layer and three sequences' inputs, the same for every instance."""

    def __init__(self, name):
        torch.manual_seed(0)
        self.kernels = back_end(name)
        self.op = DeltaOp(0, 0, 2, 4, 16, 40, randn(224, 4), randn(4) - 2, randn(4))
        self.inputs = [randn(3, 200, width) for width in (224, 4, 4)]
        self.store = self.kernels.recurrent_store(1, 12, 2, (112, 3), (2, 16, 40))
        self.store.conv.fill_(torch.nan), self.store.state.fill_(torch.nan)

    def step(self, table, spans):
        batch = batch_of(ints(table), spans)
        inputs = (part[batch.token_rows, batch.positions] for part in self.inputs)
        return self.kernels.gated_delta(*inputs, self.op, self.store, batch).clone()

    def state(self, slot):
        return torch.cat([part.flatten() for part in self.store.read(torch.tensor([slot]))])


@pytest.mark.parametrize("name", ["reference", *REAL_ISAS])
@pytest.mark.parametrize("start", [0, 7])
def test_each_token_of_a_run_leaves_its_state_in_its_own_column(name, start):
    ring, plain = Recurrence(name), Recurrence(name)
    table, single = [[5, 2, 9, 4], [1, 3, 6, 7], [0] * 4], [[1], [2], [0]]
    if start:
        ring.step(table, [(0, 0, start), (1, 0, start)])
        plain.step(single, [(0, 0, start), (1, 0, start)])
    spans = run_of(0, start, 4) + run_of(1, start, 2)
    outputs = ring.step(table, [*spans, (2, 0, 1), (2, 0, 1)])
    tolerance = 1e-4 if name == "reference" else 0
    for output, (row, position, _) in zip(outputs, spans, strict=False):
        assert_close(output, plain.step(single, [(row, position, 1)])[0], tolerance)
        assert_close(ring.state(table[row][position % 4]), plain.state(single[row][0]), tolerance)


@pytest.mark.parametrize("name", ["reference", *REAL_ISAS])
def test_a_chunk_moves_the_state_between_two_columns_and_reads_no_other(name):
    ring, plain = Recurrence(name), Recurrence(name)
    ring.step([[STALE, 3, STALE]], [(0, 0, 5)])
    plain.step([[1]], [(0, 0, 5)])
    kept = ring.state(3)
    moved = ring.step([[STALE, 3, 8]], [(0, 5, 130)])
    assert torch.equal(moved, plain.step([[1]], [(0, 5, 130)]))
    assert torch.equal(ring.state(8), plain.state(1))
    assert torch.equal(ring.state(3), kept)


@pytest.mark.parametrize("table", [[[STALE, 1]], [[1, STALE]], [[1, -1]]])
def test_a_ring_that_points_outside_the_store_is_refused(table):
    with pytest.raises(IndexError, match="outside its table or store"):
        Recurrence("avx2").step(table, [(0, 1, 1)])


def decode_logits(folder, isa, steps, **options):
    """A lone sequence's logits after a prompt. A step has so many right tokens, then wrong ones."""
    kernels, tokens, done = CpuKernels(torch.bfloat16, 2, isa), random_tokens(176), 110
    model = load_on(kernels, folder, SingleRank(), **options)
    stores = [model.new_store(lane, 33, BLOCK) for lane in range(len(model.lanes))]
    tables = (ints([range(1, 33), [0] * 32]),) * len(stores)
    forward = kernels.accelerate(lambda batch: model.forward(batch, stores), tables, 32)

    def step(spans, ids):
        batch = replace(batch_of(tables[0], spans), token_ids=ints(ids), tables=tables)
        return model.logits(forward(batch))

    step([(0, 0, done)], tokens[:done])
    logits = []
    for right, wrong in steps:
        ids = tokens[done : done + right] + [7] * wrong
        logits.append(step(run_of(0, done, len(ids)), ids)[:right].clone())
        done += right
    assert forward.replays
    return torch.cat(logits)


@pytest.mark.parametrize("isa", REAL_ISAS)
@pytest.mark.parametrize(
    ("family", "quantization"),
    [
        *((family, None) for family in ("gemma3_text", "gpt_oss", "deepseek_v3", "qwen3_next")),
        *(("llama", scheme) for scheme in (None, "int8", "int4", "fp8")),
    ],
)
def test_drafts_change_no_bit_of_a_lone_sequences_logits(isa, family, quantization):
    folder = tiny_checkpoint(family, vocab_size=VOCAB)
    drafted = [(4, 0), (1, 3), (2, 0), (9, 7), (1, 0), (3, 1), (30, 2), (1, 8), (5, 4)]
    with torch.inference_mode():
        ours, plain = (
            decode_logits(folder, isa, steps, quantization=quantization)
            for steps in (drafted, [(1, 0)] * 56)
        )
    assert torch.equal(ours, plain)
