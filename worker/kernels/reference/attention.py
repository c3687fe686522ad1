"""Paged attention: fill the cache, then gather what each piece of the step sees, and attend.

A piece is some decodes of similar lengths, or a tile of one chunk. Its keys and its mask have
bounded sizes, so the memory that a step takes does not grow with its contexts.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvmesh.worker.kernels.arena import Cells, PartShape
from kvmesh.worker.kernels.batch import Batch
from kvmesh.worker.kernels.interface import AttentionOp, LatentOp
from kvmesh.worker.kernels.kv_types import LARGEST, quantize
from kvmesh.worker.kernels.reference.pointwise import normalize, rotate
from kvmesh.worker.kernels.reference.softmax import MOST_SCORES, fused, fuses, streamed
from kvmesh.worker.uploads import upload

GATHERED_BYTES = 2**28  # of keys at a time, and as many of values
_TILE = 1024  # tokens of a chunk. Larger tiles would spend more on keys that their mask hides
_SHORT = 256  # decodes with at most so many keys go together, however much padding that makes


class PagedStore:
    """Keys and values, or a latent alone, then any scales. A cell is one layer's block.

    Each of `parts` is [places, B, heads, D or 2], and `cells.places[layer, slot]` is a place.
    """

    def __init__(self, cells: Cells, parts: Sequence[PartShape]) -> None:
        self.cells = cells
        self.block = parts[0].shape[0]
        self.parts = cells.views(parts)
        self.quantized = parts[0].dtype in LARGEST

    def read(self, slots: Tensor) -> list[Tensor]:
        places = self.cells.places[:, slots]
        return [part[places].permute(1, 3, 0, 2, 4).contiguous() for part in self.parts]

    def write(self, slots: Tensor, parts: Sequence[Tensor]) -> None:
        places = self.cells.places[:, slots]
        for part, portable in zip(self.parts, parts, strict=True):
            part[places] = portable.permute(2, 0, 3, 1, 4)

    def copy(self, sources: Tensor, targets: Tensor) -> None:
        self.cells.copy(sources, targets)


def paged_attention(qkv: Tensor, op: AttentionOp, store: PagedStore, batch: Batch) -> Tensor:
    heads = qkv.unflatten(1, (-1, op.head_dim))
    queries, keys, values = heads.split([op.heads, op.kv_heads, op.kv_heads], 1)
    for part, weight in ((queries, op.q_norm), (keys, op.k_norm)):
        if weight is not None:
            part.copy_(normalize(part, weight, op.eps))
    turns = batch.positions % op.window if op.chunked else batch.positions
    rotate(heads[:, : op.heads + op.kv_heads], op.rope[turns])
    return _attend(queries, [keys, values], op, store, batch).flatten(1)


def latent_attention(
    queries: Tensor, latent: Tensor, op: LatentOp, store: PagedStore, batch: Batch
) -> Tensor:
    queries, latent = queries.unflatten(1, (op.heads, -1)), latent[:, None]
    angles = op.rope[batch.positions]
    rotate(queries[..., op.latent_dim :], angles)
    rotate(latent[..., op.latent_dim :], angles)
    # The whole row serves as the value too: torch's fused attention wants equal sizes.
    return _attend(queries, [latent], op, store, batch)[..., : op.latent_dim].flatten(1)


def gathered(
    store: PagedStore,
    op: AttentionOp | LatentOp,
    batch: Batch,
    rows: Tensor,
    positions: Tensor,
    dtype: torch.dtype,
) -> list[Tensor]:
    """[..., K, D] keys, and values if the store has any, at those positions of the rows."""
    places = _places(store, op, batch, rows, positions)
    seen = [cache[places] for cache in store.parts]
    if store.quantized:
        scales, seen = seen[-1], [part.float() for part in seen[:-1]]
        for which, half in enumerate(_halves(seen, op)):
            half *= scales[..., which, None]
    return [part.to(dtype) for part in seen]


def _places(
    store: PagedStore, op: AttentionOp | LatentOp, batch: Batch, rows: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor]:
    slots = batch.tables[op.lane][rows, positions // store.block]
    return store.cells.places[op.layer, slots], positions % store.block


class _Piece(NamedTuple):
    tokens: Sequence[Sequence[int]]  # [sequences, tokens of each], of which one is 1
    keys: int  # the most that a sequence's tokens see between them
    masked: bool  # some token sees fewer


def _attend(
    queries: Tensor,
    fresh: list[Tensor],
    op: AttentionOp | LatentOp,
    store: PagedStore,
    batch: Batch,
) -> Tensor:
    """Store `fresh` ([T, K, D] each), then attend. The first is the keys, the last the values."""
    written = _places(store, op, batch, batch.token_rows, batch.positions)
    stored = _quantized(fresh, op, store.parts[0].dtype) if store.quantized else fresh
    for cache, part in zip(store.parts, stored, strict=True):
        cache[written] = part.to(cache.dtype)
    if (heat := op.temperature) is not None:
        periods = (batch.positions + heat.shift) // heat.period
        queries.mul_(1 + heat.strength * periods.float().log1p()[:, None, None])
    # Few CPUs multiply 16-bit numbers as fast as float32.
    dtype = torch.float32 if queries.device.type == "cpu" else queries.dtype
    _, kv_heads, dim = fresh[0].shape
    room = max(1, GATHERED_BYTES // (kv_heads * dim * (4 if store.quantized else dtype.itemsize)))

    def context(tokens: Tensor, masked: bool, keys: range) -> tuple[Tensor, Tensor, Tensor | None]:
        positions = batch.positions[tokens]
        firsts = _first_seen(op, positions)
        wanted = firsts[:, :1] + torch.arange(keys.start, keys.stop, device=tokens.device)
        visible = None
        if masked:
            visible = wanted[:, None] <= positions[..., None]
            visible &= wanted[:, None] >= firsts[..., None]
            wanted = wanted.minimum(positions[:, -1:])  # what lies beyond may be NaN
        seen = gathered(store, op, batch, batch.token_rows[tokens[:, :1]], wanted, dtype)
        return seen[0], seen[-1], visible

    out = queries.new_empty(queries.shape)
    for piece in (*_decodes(batch, op, room), *_tiles(batch, op, room)):
        tokens = upload(piece.tokens, np.int64, queries.device)
        own = queries[tokens].to(dtype).unflatten(2, (kv_heads, -1))
        if fuses(op, dim) and piece.keys <= room:
            result = fused(own, *context(tokens, piece.masked, range(piece.keys)), op.scale)
        else:
            seen = partial(context, tokens, piece.masked)
            result = streamed(own, seen, piece.keys, room // len(tokens), op)
        out[tokens] = result.flatten(2, 3).to(out.dtype)
    return out


def _decodes(batch: Batch, op: AttentionOp | LatentOp, room: int) -> Iterator[_Piece]:
    """The longest first. Padding at most doubles a sequence's keys."""
    positions = torch.tensor(batch.feeds.cached[: batch.decodes], dtype=torch.int64)
    lengths, order = (positions + 1 - _first_seen(op, positions)).sort(descending=True, stable=True)
    keys, tokens, first = lengths.tolist(), order[:, None].tolist(), 0
    while first < len(keys):
        longest = keys[first]
        fitting = keys[first : first + max(1, room // longest)]
        end = first + sum(longest <= max(2 * each, _SHORT) for each in fitting)
        yield _Piece(tokens[first:end], longest, keys[end - 1] < longest)
        first = end


def _tiles(batch: Batch, op: AttentionOp | LatentOp, room: int) -> Iterator[_Piece]:
    _, *spans = (each[batch.decodes :] for each in batch.feeds)
    token = batch.decodes
    for cached, new in zip(*spans, strict=True):
        size = max(1, min(_TILE, MOST_SCORES // min(cached + new, room)))
        starts = torch.arange(0, new, size)
        firsts = _first_seen(op, cached + starts).tolist()
        for start, first in zip(starts.tolist(), firsts, strict=True):
            end = min(start + size, new)
            yield _Piece([range(token + start, token + end)], cached + end - first, end > start + 1)
        token += new


def _first_seen(op: AttentionOp | LatentOp, positions: Tensor) -> Tensor:
    if isinstance(op, LatentOp) or not op.window:
        return torch.zeros_like(positions)
    if op.chunked:
        return positions - positions % op.window
    return (positions - op.window + 1).clamp(min=0)


def _halves(parts: list[Tensor], op: AttentionOp | LatentOp) -> Sequence[Tensor]:
    """Views of the two vectors that have a scale each."""
    return parts[0].tensor_split([op.latent_dim], -1) if isinstance(op, LatentOp) else parts


def _quantized(
    fresh: list[Tensor], op: AttentionOp | LatentOp, kv_type: torch.dtype
) -> list[Tensor]:
    given = op.kv_scales if isinstance(op, AttentionOp) else None
    fixed = (None, None) if given is None else given.unbind(1)
    halves = zip(_halves(fresh, op), fixed, strict=True)
    values, scales = zip(*(quantize(half, kv_type, scale) for half, scale in halves), strict=True)
    joined = [torch.cat(values, -1)] if isinstance(op, LatentOp) else values
    return [*joined, torch.stack(scales, -1)]
