"""MLA for long chunks: cuBLAS expands the latents to each head's keys and values, a slab at a time.

In DeepSeek's shape a query then meets a key in 320 multiply-adds, where the latent takes 1,088. To
expand a key takes as many as 170 queries save, so short chunks attend to the latent as decodes do.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvmesh.worker.kernels.batch import Batch
from kvmesh.worker.kernels.cuda.softmax import NOTHING, load_rows, store_rows
from kvmesh.worker.kernels.cuda.tiling import Card, ceil_div, dot_side, expanded_tiles
from kvmesh.worker.kernels.interface import Expansion, LatentOp, Temperature
from kvmesh.worker.kernels.reference.attention import PagedStore, gathered

EXPANDED_BYTES = 2**27  # of a slab's keys and values
# A slab takes a dozen launches, in whose time the card could do about this many multiply-adds.
SLAB_COST = 2**34


@dataclass(frozen=True)
class _Shape:
    """Each size comes with the power of two that holds it."""

    heads: int
    latent: int
    plain: int
    plain_padded: int
    rotary: int
    rotary_padded: int
    value_dim: int
    value_padded: int
    rows: int
    columns: int
    heat: Temperature | None


@triton.jit(do_not_specialize=["tokens", "position", "keys", "resumed"])
def _expanded_kernel(
    queries: tl.tensor,
    query_stride: tl.tensor,
    rope: tl.tensor,
    latents: tl.tensor,  # [keys, latent + rotary]
    plain_keys: tl.tensor,  # [H, keys, plain]
    values: tl.tensor,  # [H, keys, value]
    out: tl.tensor,  # float32 [tokens, H, value]
    log_totals: tl.tensor,  # [tokens, H]
    scale: tl.tensor,
    tokens: tl.tensor,
    position: tl.tensor,  # of the first token
    keys: tl.tensor,
    resumed: tl.tensor,  # the keys before this slab, whose results `out` has
    SHAPE: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = SHAPE.rows
    COLUMNS: tl.constexpr = SHAPE.columns
    HALF: tl.constexpr = SHAPE.rotary // 2
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) * ROWS  # late tiles are longest
    head = tl.program_id(1).to(tl.int64)
    end = tl.minimum(position - resumed + tl.minimum(first + ROWS, tokens), keys)
    if end <= 0:
        return
    rows = first + tl.arange(0, ROWS)
    real, positions = rows < tokens, position + rows
    starts = queries + rows.to(tl.int64) * query_stride
    query = load_rows(starts + head * SHAPE.plain, real, SHAPE.plain, SHAPE.plain_padded)

    dims = tl.arange(0, SHAPE.rotary_padded)[None, :]
    turning = real[:, None] & (dims < SHAPE.rotary)
    rotary = starts[:, None] + (SHAPE.heads * SHAPE.plain + head * SHAPE.rotary)
    angles = rope + positions.to(tl.int64)[:, None] * SHAPE.rotary + dims % HALF
    partner = tl.load(rotary + (dims + HALF) % SHAPE.rotary, turning, 0.0).to(tl.float32)
    turned = tl.load(rotary + dims, turning, 0.0).to(tl.float32) * tl.load(angles, turning, 0.0)
    turned += tl.where(dims < HALF, -partner, partner) * tl.load(angles + HALF, turning, 0.0)
    turned = turned.to(query.dtype)
    factor = tl.zeros([ROWS], tl.float32) + scale
    if SHAPE.heat is not None:
        periods = ((positions + SHAPE.heat.shift) // SHAPE.heat.period).to(tl.float32)
        factor *= 1.0 + SHAPE.heat.strength * tl.log(1.0 + periods)

    results, earlier = rows.to(tl.int64) * SHAPE.heads + head, real & (resumed > 0)
    weighted = load_rows(
        out + results * SHAPE.value_dim, earlier, SHAPE.value_dim, SHAPE.value_padded
    )
    peak, total = tl.load(log_totals + results, earlier, NOTHING), earlier.to(tl.float32)
    open_end = tl.minimum(tl.maximum(position - resumed + first + 1, 0), keys) // COLUMNS * COLUMNS
    for MASKED in tl.static_range(2):
        if MASKED:
            low, high = open_end, end
        else:
            low, high = open_end * 0, open_end
        for tile in range(low // COLUMNS, tl.cdiv(high, COLUMNS)):
            columns = tile * COLUMNS + tl.arange(0, COLUMNS)
            present = tl.full([COLUMNS], 1, tl.int1)
            if MASKED:
                present = columns < end
            own = head * keys + columns
            shared = latents + columns.to(tl.int64) * (SHAPE.latent + SHAPE.rotary) + SHAPE.latent
            extra = load_rows(shared, present, SHAPE.rotary, SHAPE.rotary_padded)
            key = load_rows(
                plain_keys + own * SHAPE.plain, present, SHAPE.plain, SHAPE.plain_padded
            )
            scores = tl.dot(turned, tl.trans(extra), input_precision="ieee")
            scores = tl.dot(query, tl.trans(key), scores, input_precision="ieee")
            if MASKED:
                seen = present[None, :] & (columns[None, :] + resumed <= positions[:, None])
                scores = tl.where(seen, scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1) * factor)
            weights = tl.exp2(scores * factor[:, None] - new_peak[:, None])
            fade = tl.exp2(peak - new_peak)
            total = total * fade + tl.sum(weights, 1)
            value = load_rows(
                values + own * SHAPE.value_dim, present, SHAPE.value_dim, SHAPE.value_padded
            )
            weighted *= fade[:, None]
            weighted = tl.dot(weights.to(value.dtype), value, weighted, input_precision="ieee")
            peak = new_peak
    store_rows(
        out + results * SHAPE.value_dim, real, weighted * (1.0 / total)[:, None], SHAPE.value_dim
    )
    tl.store(log_totals + results, peak + tl.log2(total), real)


def _slab(expansion: Expansion) -> int:
    """In keys."""
    (heads, _, plain), value = expansion.keys.shape, expansion.values.shape[1]
    return max(1, EXPANDED_BYTES // (heads * (plain + value) * expansion.keys.itemsize))


def gains(op: LatentOp, expansion: Expansion, batch: Batch) -> bool:
    """Whether the batch's chunks, taken together, cost less when they are expanded."""
    if batch.decodes == len(batch.rows):
        return False
    width, saved = expansion.keys.shape[2] + expansion.values.shape[1], 0
    for cached, new in zip(*(each[batch.decodes :] for each in batch.feeds[1:]), strict=True):
        pairs = new * cached + new * new // 2
        saved += op.heads * (pairs * (2 * op.latent_dim - width) - cached * op.latent_dim * width)
        saved -= SLAB_COST * ceil_div(cached + new, _slab(expansion))
    return saved > 0


def attend_expanded(
    queries: Tensor, op: LatentOp, expansion: Expansion, store: PagedStore, batch: Batch, card: Card
) -> list[Tensor]:
    """[tokens, H * value] for each chunk. The store has this step's latents."""
    plain, rotary, value = expansion.keys.shape[2], op.rope.shape[1], expansion.values.shape[1]
    tiles = expanded_tiles(card, plain + rotary + value, queries.element_size())
    sizes = plain, dot_side(plain), rotary, dot_side(rotary), value, dot_side(value)
    shape = _Shape(op.heads, op.latent_dim, *sizes, tiles.rows, tiles.columns, op.temperature)
    results, slab, token = [], _slab(expansion), batch.decodes
    for sequence in range(batch.decodes, len(batch.rows)):
        cached, new = batch.feeds.cached[sequence], batch.feeds.new[sequence]
        out = queries.new_empty((new, op.heads, value), dtype=torch.float32)
        log_totals, row = out.new_empty(out.shape[:2]), batch.rows[sequence : sequence + 1]
        for first in range(0, cached + new, slab):
            positions = torch.arange(first, min(first + slab, cached + new), device=out.device)
            (latents,) = gathered(store, op, batch, row, positions, queries.dtype)
            alike = latents[..., : op.latent_dim].transpose(0, 1).expand(op.heads, -1, -1)
            _expanded_kernel[(ceil_div(new, tiles.rows), op.heads)](
                *(queries[token:], queries.stride(0), op.rope, latents),
                *(alike.bmm(expansion.keys), alike.bmm(expansion.values.mT), out, log_totals),
                *(op.scale * math.log2(math.e), new, cached, len(positions), first, shape),
                num_warps=tiles.warps,
                num_stages=tiles.stages,
            )
        results.append(out.flatten(1).to(queries.dtype))
        token += new
    return results
