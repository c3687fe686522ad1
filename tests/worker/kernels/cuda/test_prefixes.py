"""Decodes that share a prefix read it once, and get what they would have got alone."""

import random
from collections import Counter
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from triton.runtime.interpreter import InterpreterBuilder

from kvmesh.worker.kernels.cuda import prefix_plan, tiling
from kvmesh.worker.kernels.cuda.softmax import Layer, shape_of
from kvmesh.worker.kernels.interface import Temperature
from kvmesh.worker.kernels.reference import TorchKernels
from tests.support.gpu import DEVICE, H100, assert_close, cuda_kernels
from tests.support.models import make_batch
from tests.worker.kernels.cuda.caches import LAYER, Case, attention_op, bytes_of, latent_op

HALF = pytest.mark.parametrize("dtype", [torch.float16])
COUNTED = pytest.mark.skipif(
    DEVICE.type == "cuda", reason="only the interpreter's loads can be counted"
)


@pytest.fixture
def kernels(dtype):
    torch.manual_seed(0)
    with cuda_kernels(dtype, multiprocessors=3) as loaded:
        yield loaded


@pytest.fixture
def plans(monkeypatch):
    """Every plan that is made. The first of its totals is the count of its runs."""
    made, make_plan = [], prefix_plan.make_plan

    def keep(*arguments):
        made.append(make_plan(*arguments))
        return made[-1]

    monkeypatch.setattr(prefix_plan, "make_plan", keep)
    return made


def decode(block, own, **stretches):
    """A decode whose context is so many blocks of each named stretch, then `own` tokens."""
    names = [(name, n) for name, blocks in stretches.items() for n in range(blocks)]
    return len(names) * block + own, 1, *names


def random_tree(rng, count, longest):
    """Names of blocks for each sequence, which leaves an earlier one anywhere or extends it."""
    paths = [[]]
    for number in range(count):
        stem = rng.choice(paths[-4:])
        stem = stem[: rng.choice([len(stem), rng.randint(0, len(stem))])]
        grown = rng.randint(0, longest // 2)
        paths.append([*stem, *((number, n) for n in range(grown))][:longest])
    return rng.sample(paths[1:], count)


def plan_for(paths, team, programs, least_saved=0):
    """Of tables that hold those blocks, each followed by its own last one, then by stale entries
    which all agree. A tile is one block."""
    slots, width = {}, max(map(len, paths)) + 3
    table = torch.ones(len(paths), width, dtype=torch.int32)
    for row, path in enumerate(paths):
        held = [slots.setdefault(name, len(slots) + 2) for name in path]
        table[row, : len(path)] = torch.tensor(held)
    chunks = [(row, len(path) * 64 + 63 * (row % 2), 1) for row, path in enumerate(paths)]
    batch = make_batch(chunks, (table.to(DEVICE),))
    shape = shape_of(Layer(1, 1, 16, 0, 64, 0, None, False), tiling.Tiles(team, 64, 16, 8, 1))
    sharing = tiling.Sharing(1, team, programs, least_saved)
    plan = prefix_plan.make_plan(batch.tables[0], batch, shape, sharing)
    count, share = plan.totals.tolist()
    return plan.order.tolist(), plan.sequences[:, 0].tolist(), plan.runs[:count].tolist(), share


def reads_of(paths, team):
    """How often the plan reads each block, having checked that each sequence sees its own once."""
    order, firsts, runs, _ = plan_for(paths, team, 4)
    seen, reads = [[] for _ in paths], Counter()
    for first, end, low, high, _ in runs:
        assert 2 <= end - first <= team
        blocks = paths[order[first]][low:high]
        reads.update(blocks)
        for sequence in order[first:end]:
            seen[sequence] += blocks
    for path, together, first in zip(paths, seen, firsts, strict=True):
        assert together + path[first // 64 :] == path
        reads.update(path[first // 64 :])
    return reads


@HALF
@pytest.mark.parametrize("seed", range(4))
def test_a_plan_reads_each_block_of_any_tree_once(kernels, seed):
    paths = random_tree(random.Random(seed), 12, 40)
    assert set(reads_of(paths, team=12).values()) == {1}
    reads_of(paths, team=2 + seed)


@HALF
def test_forks_at_every_block_of_one_conversation(kernels):
    assert set(reads_of([list(range(n)) for n in range(20)], team=32).values()) == {1}


@HALF
def test_teams_are_cut_between_documents_and_not_within_one(kernels):
    paths = [["system", *((document, n) for n in range(9))] for document in "abcabcabc"]
    reads = reads_of(paths, team=4)
    assert reads.pop("system") == 3 and set(reads.values()) == {1}


@HALF
def test_tables_that_part_and_meet_again_share_only_their_start(kernels):
    assert reads_of([[0, 1, 3, 4], [0, 2, 3, 4]], team=4) == {0: 1, 1: 1, 2: 1, 3: 2, 4: 2}


@HALF
def test_more_sequences_than_are_compared_at_a_time(kernels):
    paths = [[n % 5, 5 + n % 10] for n in range(20)]
    with patch.object(prefix_plan, "_COMPARED", 8):
        assert set(reads_of(paths, team=16).values()) == {1}


@HALF
def test_one_long_prefix_keeps_the_card_full_and_a_short_one_is_left_alone(kernels):
    tiles = tiling.shared_tiles(H100, tiling.Reading(128, 2, False, False))
    sharing = tiling.sharing(H100, tiles, kv_heads=8, group=4)
    assert 0.95 * H100.multiprocessors < 8 * sharing.programs <= H100.multiprocessors
    settings = sharing.team, sharing.programs, sharing.least_saved
    _, _, (run,), share = plan_for([list(range(250))] * 2, *settings)
    assert tiling.ceil_div(run[-1], share) == sharing.programs
    assert plan_for([[0, 1]] * 2, *settings)[1:3] == ([0, 0], [])


def loads_of(case, kernels, store, batch):
    """How often a step loads from each byte of the store."""
    memory, load = bytes_of(store), InterpreterBuilder.create_masked_load
    loads = np.zeros(len(memory), dtype=np.int64)

    def counted(builder, pointers, mask, *rest):
        offsets = pointers.data[mask.data.astype(bool)].astype(np.int64) - memory.data_ptr()
        np.add.at(loads, offsets[(offsets >= 0) & (offsets < len(loads))], 1)
        return load(builder, pointers, mask, *rest)

    with patch.object(InterpreterBuilder, "create_masked_load", counted):
        case.run(kernels, case.inputs(len(batch.positions), kernels.dtype), store, batch)
    return loads


def with_runs(batch, count):
    """Its first `count` sequences, each as a run of single tokens."""
    lengths = batch.query_starts.diff().tolist()
    chunks = []
    for row, (length, end) in enumerate(zip(lengths, batch.context_lens.tolist(), strict=True)):
        singles = [(row, position, 1) for position in range(end - length, end)]
        chunks += singles if row < count else [(row, end - length, length)]
    return make_batch(chunks, batch.tables)


@COUNTED
@HALF
def test_a_token_and_its_drafts_read_their_whole_blocks_once(kernels):
    case = Case(attention_op(2, 1, 16), 64)
    store, batch = case.cache(kernels, [(5 * 64 + 2, 4)])
    loads = loads_of(case, kernels, store, with_runs(batch, 1))
    assert loads.sum() == (5 * 64 + 3 + 4 + 5 + 6) * 32


@pytest.mark.parametrize(
    ("make_op", "kv", "dtype"),
    [
        (lambda: attention_op(4, 2, 16), "int8", torch.float16),
        (lambda: attention_op(2, 1, 16, window=128), "", torch.float32),
        (lambda: latent_op(2, 16, 8), "", torch.float32),
    ],
)
def test_runs_equal_the_reference(kernels, plans, make_op, kv):
    """One crosses a block's edge and leaves the window, one is cold, and a chunk follows."""
    op = make_op()
    if kv:  # the last bit of a rotated key could change its code
        op.rope.copy_(torch.arange(op.rope.shape[1]) < op.rope.shape[1] // 2)
    case = Case(op, 32, kv, arena=True)
    store, batch = case.cache(kernels, [(124, 7), (0, 2), (200, 2), (3, 2)])
    case.check(kernels, store, with_runs(batch, 3))
    assert plans[0].totals[0] > 0


@COUNTED
@HALF
@pytest.mark.parametrize(("latent", "kv"), [(False, ""), (True, "int8")])
def test_every_cached_byte_is_loaded_once(kernels, latent, kv):
    """Nested prefixes and another beside them, with a stranger, in a step that has a chunk too."""
    case = Case(latent_op(2, 16, 16) if latent else attention_op(2, 1, 16), 64, kv, arena=latent)
    sequences = [
        decode(64, 5, system=3, document=2),
        decode(64, 0, other=2),
        decode(64, 70, system=3),
        decode(64, 9),
        decode(64, 63, system=3, document=2),
        decode(64, 1, other=2),
        (0, 2),
    ]
    loads = loads_of(case, kernels, *case.cache(kernels, sequences))
    tokens = 7 * 64 + (5 + 70 + 9 + 63 + 1) + 8
    assert (loads.max(), loads.sum()) == (1, tokens * (32 + 2 * bool(kv)))


@pytest.mark.parametrize(
    ("seed", "make_op", "block", "kv", "dtype"),
    [
        (0, lambda: attention_op(6, 2, 24), 32, "", torch.float32),
        (1, lambda: attention_op(20, 1, 16), 16, "", torch.float16),
        (2, lambda: attention_op(3, 1, 16, window=500), 64, "fp8", torch.float16),
        (3, lambda: latent_op(5, 24, 8), 128, "", torch.float32),
        (4, lambda: latent_op(3, 16, 8), 32, "int8", torch.float16),
        (5, lambda: attention_op(4, 1, 32), 64, "int8", torch.bfloat16),
    ],
)
def test_random_trees_equal_the_reference(kernels, plans, seed, make_op, block, kv):
    rng, op = random.Random(seed), make_op()
    if kv:  # the last bit of a rotated key could change its code
        op.rope.copy_(torch.arange(op.rope.shape[1]) < op.rope.shape[1] // 2)
    case = Case(op, block, kv, arena=seed % 2 == 0, value_size=1e-3 if seed == 2 else 1.0)
    paths = [[*range(128 // block), *path] for path in random_tree(rng, 7, 512 // block)]
    decodes = [(len(path) * block + rng.choice([0, 1, block - 1]), 1, *path) for path in paths]
    store, batch = case.cache(kernels, [*decodes, (len(paths[0]) * block, 2, *paths[0])])
    case.check(kernels, store, batch)
    assert plans[0].totals[0] > 1


@pytest.mark.parametrize(
    ("options", "kv", "dtype"),
    [
        ({"sinks": [-80.0, 3.0, 5.0, 200.0], "window": 400}, "", torch.float32),
        ({"sinks": [1.0, 3.0, 5.0, 7.0], "soft_cap": 1.5}, "int8", torch.bfloat16),
        ({"soft_cap": 1.5}, "", torch.float32),
        ({"window": 400, "chunked": True}, "", torch.float32),
        ({"window": 400, "chunked": True, "rotary": 0}, "fp8", torch.float16),
        ({"temperature": Temperature(0.3, 130, 1), "rotary": 0}, "", torch.float32),
    ],
)
def test_an_option_in_shared_prefixes_decodes_and_chunks(kernels, plans, options, kv):
    options, op = dict(options), attention_op(4, 2, 16)
    if "sinks" in options:
        options["sinks"] = torch.tensor(options["sinks"], device=DEVICE)
    rope = op.rope[:, : options.pop("rotary", 16)].contiguous()
    if kv:  # as above
        rope.copy_(torch.arange(rope.shape[1]) < rope.shape[1] // 2)
    case = Case(replace(op, rope=rope, **options), 64, kv)
    sequences = [decode(64, 0, system=6), decode(64, 5, system=6), (420, 1), (397, 6)]
    case.check(kernels, *case.cache(kernels, sequences))
    assert plans[0].totals[0] == 1


@HALF
def test_a_prefix_is_merged_from_many_programs_and_alike_each_time(kernels, plans):
    """Twenty, which is more than are merged at a time. Some have nothing for a sequence."""
    case = Case(attention_op(1, 1, 16), 64)
    store, batch = case.cache(kernels, [decode(64, 3, system=2, **{name: 6}) for name in "aabb"])
    inputs = case.inputs(4, kernels.dtype)
    with patch.object(tiling, "sharing", lambda *_: tiling.Sharing(1, 128, 20, 0, 1)):
        first = case.check(kernels, store, batch, inputs)
        assert torch.equal(case.run(kernels, inputs, store, batch), first)
    assert [plan.totals.tolist() for plan in plans] == [[3, 1]] * 2


@HALF
def test_a_recorded_step_plans_once_and_follows_the_tables(kernels, plans):
    """Two layers, and steps with padding in which others share other things, or nothing."""
    case, reference = Case(attention_op(2, 1, 16), 64), TorchKernels(DEVICE, kernels.dtype)
    sequences = [decode(64, 2, **{name: 6}) for name in "aabb"]
    store, whole = case.cache(kernels, sequences)
    places = store.cells.places
    for part in store.parts:
        part[places[0]] = -part[places[LAYER]]
    inputs = case.inputs(4, kernels.dtype)

    def forward(batch, kernels=kernels):
        some = [x[: batch.decodes] for x in inputs]
        return sum(
            case.run(kernels, [x.clone() for x in some], store, batch, n) for n in (0, LAYER)
        )

    with patch("kvmesh.worker.kernels.cuda.graphs.recorded_sizes", lambda _: [4]):
        replayed = kernels.accelerate(forward, whole.tables, 4)
    for rows, runs in [([0, 2, 1, 3], 2), ([3, 0, 2], 1), ([1, 3], 0)]:
        batch = make_batch([(row, 6 * 64 + 2, 1) for row in rows], whole.tables)
        assert_close(replayed(batch), forward(batch, reference))
        assert plans[-1].totals[0] == runs
    assert len(plans) == (2 if DEVICE.type == "cuda" else 1)  # a real graph is run once beforehand


@HALF
@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_a_sequence_full_of_nans_spoils_no_other(kernels, plans):
    case = Case(attention_op(2, 1, 16), 64)
    sequences = [decode(64, 2, system=3, **{name: 1}) for name in "aabb"]
    store, batch = case.cache(kernels, sequences)
    inputs = case.inputs(4, kernels.dtype)
    sound = case.run(kernels, inputs, store, batch)
    for part in store.parts:
        part[store.cells.places[LAYER, batch.tables[0][0, 3]]] = torch.nan
    spoilt = case.run(kernels, inputs, store, replace(batch))
    assert plans[-1].totals[0] == 3
    assert spoilt[:2].isnan().all() and torch.equal(spoilt[2:], sound[2:])
