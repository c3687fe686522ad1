import pytest
import torch

from kvmesh.worker.kernels.interface import DeltaOp, Storage
from tests.support.gpu import DEVICE, assert_close
from tests.support.models import make_batch
from tests.worker.kernels.cuda.caches import scattered


def random(*shape):
    return torch.randn(shape, device=DEVICE)


# (row, tokens cached, new tokens). Decodes and chunks, new and resumed; one chunk is shorter than
# the convolution.
PLAIN = [[4], [2], [6], [1], [3], [0]], [(0, 0, 1), (1, 9, 1), (2, 1, 2), (3, 0, 5), (4, 30, 5)]
# Runs: from position 0, around a ring with a slot twice, and in one slot. Then padding, a lone
# token and a chunk that each end in another slot, and a chunk in place.
RINGS = (
    [[4, 1, 5, 4], [2, 2, 7, 8], [6] * 4, [3, 9, 3, 3], [10, 10, 11, 10], [12] * 4, [0] * 4],
    [
        *((0, n, 1) for n in range(3)),
        *((1, n, 1) for n in range(9, 14)),
        *((2, n, 1) for n in (1, 2)),
        *[(6, 0, 1)] * 2,
        (3, 5, 1),
        (4, 5, 2),
        (5, 3, 4),
    ],
)

# Chunks of several tiles: whole ones, and with a last of 1 token and of 31. No decode.
TILES = PLAIN[0], [(0, 0, 32), (1, 9, 33), (3, 0, 63)]


@pytest.mark.parametrize("step", [PLAIN, RINGS, TILES], ids=["plain", "rings", "tiles"])
@pytest.mark.parametrize(
    ("key_heads", "group", "key_dim", "value_dim", "width", "arena"),
    [(2, 2, 12, 8, 4, True), (1, 3, 16, 20, 2, False)],
)
def test_gated_delta(kernels, reference, key_heads, group, key_dim, value_dim, width, arena, step):
    heads, per_head = key_heads * group, 2 * key_dim + group * value_dim
    taps = random(key_heads * per_head, width)
    op = DeltaOp(0, 1, key_heads, heads, key_dim, value_dim, taps, random(heads), 4 * random(heads))
    shapes = (per_head, width - 1), (group, key_dim, value_dim)
    slots, parts = (
        torch.arange(1, 13, device=DEVICE),
        [random(12, key_heads, 2, *s) for s in shapes],
    )
    for part in parts:
        part[[3, 0], :, 1] = torch.nan  # what a new sequence finds in slots 4 and 1
    storage = Storage(allot=scattered(13) if arena else None)
    store, expected_store = (
        each.recurrent_store(2, 13, key_heads, *shapes, storage) for each in (kernels, reference)
    )
    store.write(slots, parts)
    expected_store.write(slots, parts)
    batch = make_batch(step[1], (torch.tensor(step[0], dtype=torch.int32, device=DEVICE),))
    inputs = random(len(batch.positions), len(taps) + 2 * heads).to(kernels.dtype)
    qkv, a, b = inputs.split([len(taps), heads, heads], 1)

    expected = reference.gated_delta(qkv, a, b, op, expected_store, batch)
    assert_close(kernels.gated_delta(qkv, a, b, op, store, batch), expected)
    (conv, state), (expected_conv, expected_state) = store.read(slots), expected_store.read(slots)
    assert torch.equal(conv, expected_conv)
    # A real card's TF32 has the digits of float16. The interpreter's has all.
    assert_close(state, expected_state, kernels.dtype if state.is_cuda else None)


@pytest.mark.parametrize("dtype", [torch.float16])
def test_a_repeated_key_that_never_decays_stays_exact(kernels, reference):
    """Each update then cancels the last, and powers of a tile's matrix would be enormous."""
    taps, stays = torch.ones(48, 2, device=DEVICE), torch.full((1,), -20.0, device=DEVICE)
    op = DeltaOp(0, 0, 1, 1, 16, 16, taps, stays, stays)
    qkv = torch.cat([random(1, 32).expand(70, -1), random(70, 16)], 1).half()
    gates = torch.full((70, 1), 8.0, device=DEVICE).half()
    batch = make_batch([(0, 0, 70)], (torch.tensor([[1], [0]], dtype=torch.int32, device=DEVICE),))
    actual, expected = (
        each.gated_delta(
            qkv, gates, gates, op, each.recurrent_store(1, 2, 1, (48, 1), (1, 16, 16)), batch
        )
        for each in (kernels, reference)
    )
    assert_close(actual, expected)
