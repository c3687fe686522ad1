"""Paged attention equals the reference, whatever lies in the slots that it must not read."""

import pytest
import torch

from kvmesh.worker.kernels.arena import ALIGN, Cells
from kvmesh.worker.kernels.cuda import tiling
from kvmesh.worker.kernels.interface import LatentOp, Storage
from tests.support.gpu import DEVICE, H100, assert_close
from tests.support.models import make_batch
from tests.worker.kernels.cuda.caches import Case, attention_op, latent_op, rope_table, strided

# (tokens cached, new tokens): decodes at and around block edges, then chunks cold and resumed.
MIXED = [(0, 1), (63, 1), (64, 1), (200, 1), (0, 19), (130, 2), (90, 45)]


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "rotary", "block", "window", "norm", "arena"),
    [
        (6, 2, 32, 32, 16, 0, False, False),
        (1, 1, 24, 12, 64, 0, True, True),
        (2, 1, 16, 16, 256, 0, False, False),
        (3, 1, 40, 40, 16, 21, True, True),
        (2, 1, 16, 4, 128, 70, False, False),
    ],
)
def test_attention(kernels, heads, kv_heads, dim, rotary, block, window, norm, arena):
    case = Case(attention_op(heads, kv_heads, dim, rotary, window, norm), block, arena=arena)
    case.check(kernels, *case.cache(kernels, MIXED))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "spans"),
    [
        pytest.param(10, 10, 16, [(70, 1), (3, 2)], id="more heads than a program rotates"),
        pytest.param(20, 1, 16, [(140, 1), (3, 2)], id="a group wider than a tile"),
        pytest.param(2, 1, 256, [(70, 1), (40, 9)], id="wide heads"),
        pytest.param(2, 1, 16, [(500, 1)], id="one long decode"),
        pytest.param(2, 1, 16, [(0, 64), (64, 64)], id="chunks that fill their tiles"),
    ],
)
def test_batch_and_head_shapes(kernels, heads, kv_heads, dim, spans):
    case = Case(attention_op(heads, kv_heads, dim), 32)
    case.check(kernels, *case.cache(kernels, spans))


@pytest.mark.parametrize(
    ("heads", "latent", "rotary", "block", "arena", "spans"),
    [(3, 24, 8, 16, True, MIXED), (18, 512, 64, 64, False, [(100, 1), (60, 7)])],
)
def test_latent_attention(kernels, heads, latent, rotary, block, arena, spans):
    case = Case(latent_op(heads, latent, rotary), block, arena=arena)
    case.check(kernels, *case.cache(kernels, spans))


@pytest.mark.parametrize("dtype", [torch.float16])
@pytest.mark.parametrize("arena", [False, True])
def test_slots_beyond_32_bit_offsets(kernels, reference, arena):
    """The cache is 4 GiB of address space; on the CPU only the used block becomes memory."""
    block, dim = 256, 16
    slots = 2**31 // (block * dim) + 2

    def allot(cells, size):
        places = torch.arange(slots, device=DEVICE)[None] * (size // ALIGN)
        return Cells(kernels.new_bytes(slots * size).unfold(0, size, ALIGN), places)

    huge = kernels.latent_store(1, slots, block, dim, Storage(allot=allot if arena else None))
    op = LatentOp(0, 0, 2, 8, 0.25, rope_table(8))
    table = torch.tensor([[slots - 1], [0]], dtype=torch.int32, device=DEVICE)
    small = reference.latent_store(1, 2, block, dim)
    for cached, new in [(0, 5), (5, 1)]:
        queries, fresh = strided(new, 2 * dim, kernels.dtype), strided(new, dim, kernels.dtype)
        near = make_batch([(0, cached, new)], (table.clamp(max=1),))
        expected = reference.latent_attention(queries.clone(), fresh.clone(), op, small, near)
        far = make_batch([(0, cached, new)], (table,))
        assert_close(kernels.latent_attention(queries, fresh, op, huge, far), expected)
    assert_close(huge.parts[0][-1, :6], small.parts[0][1, :6])


@pytest.mark.parametrize("programs", [1, 8, 100, 527, 528, 100_000])
def test_the_merge_has_room_for_every_split(programs):
    splits = tiling.decode_splits(H100, programs, 64)
    assert 1 < splits.count <= tiling.MAX_SPLITS
