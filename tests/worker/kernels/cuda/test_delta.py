import pytest
import torch

from kvmesh.worker.kernels.interface import DeltaOp, Storage
from tests.support.gpu import DEVICE, assert_close, make_batch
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


@pytest.mark.parametrize("step", [PLAIN, RINGS], ids=["plain", "rings"])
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
    assert_close(state, expected_state)
