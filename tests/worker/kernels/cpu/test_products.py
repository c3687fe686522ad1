"""Products with packed weights equal the reference's, for any shape, on every path."""

import pytest
import torch

from tests.support.cpu import (
    assert_close,
    back_ends,
    every_path,
    ints,
    product_tolerance,
    randn,
    strided,
)

# rows, outputs, inputs. The last three go over the depth in several blocks.
SHAPES = [(rows, 53, 37) for rows in range(1, 18)] + [
    (0, 16, 16),
    (3, 0, 8),
    (3, 20, 0),
    (1, 1, 1),
    (5, 64, 32),
    (200, 83, 48),
    (97, 40, 2901),
    (50, 800, 1400),
    (300, 40, 4101),
]


@every_path
def test_linear(isa, dtype):
    tuned, reference = back_ends(isa, dtype)
    for turn, (rows, outputs, inputs) in enumerate(SHAPES):
        x, weight = randn(rows, inputs), randn(outputs, inputs, dtype=dtype)
        bias = randn(outputs) if turn % 2 else None
        actual = tuned.linear(strided(x), tuned.pack(weight.to(dtype), bias))
        expected = reference.linear(x, reference.pack(weight, bias))
        assert_close(actual, expected, product_tolerance(isa, dtype))


@every_path
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_gated_linear(isa, dtype, activation):
    tuned, reference = back_ends(isa, dtype)
    for rows, inner, inputs, scale in [(1, 11, 7, 1), (20, 96, 64, 100), (100, 35, 1500, 0.03)]:
        x = randn(rows, inputs, dtype=dtype)
        gate, up = randn(2, inner, inputs, dtype=dtype, scale=scale)
        for bias in (None, randn(2 * inner)):
            actual, expected = (
                k.gated_linear(x, k.pack_gated(gate, up, bias), activation)
                for k in (tuned, reference)
            )
            assert_close(actual, expected)


@every_path
def test_a_row_gets_the_same_bits_in_any_batch(isa, dtype):
    tuned, _ = back_ends(isa, dtype)
    x, weight = randn(200, 3000), tuned.pack(randn(70, 3000))
    together = tuned.linear(x, weight)
    for rows in (1, 2, 7, 16, 21):
        assert torch.equal(tuned.linear(x[-rows:], weight), together[-rows:])


@every_path
def test_embed_reads_the_packed_matrix(isa, dtype):
    tuned, reference = back_ends(isa, dtype)
    weight, ids = randn(35, 41, dtype=dtype).T, ints(range(60))
    actual, expected = (k.embed(ids, k.pack(weight), 9) for k in (tuned, reference))
    assert torch.equal(actual, expected)


@every_path
def test_head_linear(isa, dtype):
    tuned, reference = back_ends(isa, dtype)
    for rows, heads, outputs, inputs in [(1, 1, 5, 3), (9, 3, 24, 33), (100, 4, 32, 16)]:
        x, weight = randn(rows, heads * inputs), randn(heads, inputs, outputs, dtype=dtype).mT
        actual, expected = (
            k.head_linear(strided(x), k.pack_heads(weight)) for k in (tuned, reference)
        )
        assert_close(actual, expected, product_tolerance(isa, dtype))


@every_path
def test_experts(isa, dtype):
    tuned, reference = back_ends(isa, dtype)
    for rows, count, top, inner, hidden in [
        (1, 8, 2, 11, 33),
        (150, 4, 3, 48, 32),
        (9, 64, 4, 1, 8),
    ]:
        x = randn(rows, hidden, dtype=dtype)
        gate, up, down = randn(3, count, inner, hidden, dtype=dtype, scale=hidden**-0.5)
        shares, chosen = torch.rand(rows, count).topk(top)
        actual, expected = (
            k.experts(strided(x), k.pack_experts(gate, up, down.mT), chosen.int(), shares, "silu")
            for k in (tuned, reference)
        )
        assert_close(actual, expected, product_tolerance(isa, dtype))


def test_wrong_arguments_are_refused_before_memory_is_touched():
    tuned, _ = back_ends("avx2", torch.float32)
    weight = tuned.pack(randn(4, 6))
    for x in (randn(2, 5), randn(2, 6).half(), randn(6, 2).T):
        with pytest.raises(ValueError, match="expected"):
            tuned.linear(x, weight)
    experts = tuned.pack_experts(randn(2, 4, 6), randn(2, 4, 6), randn(2, 6, 4))
    with pytest.raises(IndexError, match="no such expert"):
        tuned.experts(randn(1, 6), experts, ints([2])[None], torch.ones(1, 1), "silu")
