"""MLA on expanded keys equals attention to the latent, and is chosen where it saves work."""

from dataclasses import replace

import pytest
import torch

from kvmesh.worker.kernels.cuda import expanded
from kvmesh.worker.kernels.interface import Expansion, LatentOp, Temperature
from tests.support.gpu import DEVICE, assert_close
from tests.support.models import make_batch
from tests.worker.kernels.cuda.caches import Case, bytes_of, latent_op, strided

HEADS, LATENT, PLAIN, ROTARY, VALUE = 2, 24, 20, 8, 12


@pytest.mark.parametrize(
    ("spans", "slab", "kv", "heat"),
    [
        ([(0, 1), (70, 1), (0, 19), (130, 2)], 1000, "", None),
        ([(0, 150), (90, 45)], 70, "", Temperature(0.3, 40)),
        ([(5, 1), (100, 30)], 64, "int8", None),
    ],
)
def test_it_equals_attention_to_the_latent(kernels, reference, monkeypatch, spans, slab, kv, heat):
    dtype, op = kernels.dtype, replace(latent_op(HEADS, LATENT, ROTARY), temperature=heat)
    monkeypatch.setattr(expanded, "EXPANDED_BYTES", slab * HEADS * (PLAIN + VALUE) * dtype.itemsize)
    case = Case(op, kv=kv, arena=bool(kv))
    store, batch = case.cache(kernels, spans)
    expected_store = case.new_store(reference, store.cells.places.shape[1])
    bytes_of(expected_store).copy_(bytes_of(store))
    shapes = (HEADS, LATENT, PLAIN), (HEADS, VALUE, LATENT)
    weights = Expansion(*(kernels.pack_heads(torch.randn(s) / LATENT**0.5) for s in shapes))
    widths = HEADS * (PLAIN + ROTARY), LATENT + ROTARY
    queries, latent = (strided(len(batch.positions), width, dtype) for width in widths)
    actual = kernels.expanded_attention(queries, latent, op, weights, store, batch)
    assert_close(
        actual, reference.expanded_attention(queries, latent, op, weights, expected_store, batch)
    )


@pytest.mark.parametrize(
    ("chunks", "gains"),
    [
        ([(0, 8192)], True),
        ([(100_000, 1), (50_000, 2048)], True),
        ([(100_000, 1)], False),
        ([(50_000, 100)], False),  # to expand the context would cost more than it saves
        ([(0, 80)] * 100, False),  # and so would the launches
    ],
)
def test_only_long_chunks_are_expanded_in_deepseeks_shape(chunks, gains):
    op = LatentOp(0, 0, 16, 512, 0.1, torch.empty(0, 64))
    shapes = (16, 512, 128), (16, 128, 512)
    weights = Expansion(*(torch.empty(shape, dtype=torch.bfloat16) for shape in shapes))
    table = torch.zeros((1, 1), dtype=torch.int32, device=DEVICE)
    assert expanded.gains(op, weights, make_batch([(0, *c) for c in chunks], (table,))) == gains
