"""The loop of every attention kernel: a tile of queries attends to a run of one sequence's keys.

A tile's rows are (token, query head) pairs that share a KV head, so they read its keys once.
Scores are in base 2. Whatever lies outside the keys that a tile needs is never loaded, scales
included: a zero weight would not cancel a NaN.

8-bit keys and values enter the products unscaled, as float16. Their scales go on the scores and on
the weights, of which there are far fewer.
"""

import math
from dataclasses import dataclass
from functools import cache

import triton
import triton.language as tl

from kvmesh.worker.kernels.cuda.narrow import Coding, widen, widened_scale
from kvmesh.worker.kernels.cuda.paging import Memory, place_of
from kvmesh.worker.kernels.cuda.tiling import Tiles, dot_side

# Triton compiles again for each new mix of 16-byte alignments and of integers that are 1 or
# multiples of 16, unless told not to. These change from step to step, or from layer to layer.
VARYING = ["places", "rows", "table", "table_stride"]
# The log of no weight. Finite, so that a row which sees nothing of a tile avoids inf - inf.
NOTHING = tl.constexpr(-1e30)
_LOG2_E = tl.constexpr(math.log2(math.e))


@dataclass(frozen=True)
class Layer:
    """A head is `dim` dimensions that have values, then `extra` that only a latent's keys have."""

    kv_heads: int
    group: int  # query heads for each KV head
    dim: int
    extra: int
    block: int
    window: int
    coding: Coding | None
    late: bool  # as in `narrow.widen`, for all tiles. Blackwell's pipelines take no other way
    chunked: bool = False
    soft_cap: float = 0.0  # in base 2, as the scores are


@dataclass(frozen=True, kw_only=True)
class Shape(Layer):
    """All that an attention kernel is compiled for, as one constant."""

    rows: int
    columns: int
    padded: int
    extra_padded: int


@cache
def shape_of(layer: Layer, tiles: Tiles) -> Shape:
    return Shape(
        **vars(layer),
        rows=tiles.rows,
        columns=tiles.columns,
        padded=tiles.depth,
        extra_padded=dot_side(layer.extra),
    )


@triton.jit
def first_seen(position: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    first = position * 0
    if SHAPE.chunked:
        first = position - position % SHAPE.window
    elif SHAPE.window > 0:
        first = tl.maximum(position - SHAPE.window + 1, 0)
    return first


@triton.jit
def sink_weight(sinks: tl.tensor, level: tl.tensor) -> tl.tensor:
    """What the sinks at these pointers add to a softmax's total, in which 1 is 2 ** level."""
    return tl.exp2(tl.minimum(tl.load(sinks) * _LOG2_E - level, 100.0))


@triton.jit
def load_rows(
    starts: tl.tensor, present: tl.tensor, SIZE: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    """[n] pointers -> [n, PADDED], with zeros past SIZE and in absent rows."""
    dims = tl.arange(0, PADDED)[None, :]
    inside = present[:, None]
    if SIZE < PADDED:
        inside = inside & (dims < SIZE)
    return tl.load(starts[:, None] + dims, inside, 0)


@triton.jit
def store_rows(starts: tl.tensor, wanted: tl.tensor, tile: tl.tensor, SIZE: tl.constexpr) -> None:
    dims = tl.arange(0, tile.shape[1])[None, :]
    inside = wanted[:, None] & (dims < SIZE)
    tl.store(starts[:, None] + dims, tile.to(starts.dtype.element_ty), inside)


@triton.jit
def _load_queries(
    starts: tl.tensor, SIZE: tl.constexpr, PADDED: tl.constexpr, CODING: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """In the type that the keys will have, with a factor for each row's scores."""
    query = load_rows(starts, tl.full(starts.shape, 1, tl.int1), SIZE, PADDED)
    factor = tl.full(starts.shape, 1.0, tl.float32)
    if CODING is not None and query.dtype == tl.bfloat16:
        # Dividing by a power of two brings a row into float16's range, and rounds nothing.
        wide = query.to(tl.float32)
        peak = tl.maximum(tl.max(tl.abs(wide), 1), 1e-20)
        factor = (peak.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        query = (wide * (1.0 / factor)[:, None]).to(tl.float16)
    return query, factor


@triton.jit
def _operand(
    tile: tl.tensor, TYPE: tl.constexpr, CODING: tl.constexpr, LATE: tl.constexpr
) -> tl.tensor:
    if CODING is not None:
        tile = widen(tile, CODING, LATE).to(TYPE)
    return tile


@triton.jit
def _exponent(x: tl.tensor) -> tl.tensor:
    """floor(log2(x)), from the bits of a float32 that is not negative."""
    return ((x.to(tl.int32, bitcast=True) >> 23) | 0x4B000000).to(tl.float32, bitcast=True) - (
        8388608.0 + 127.0
    )


@triton.jit
def attend(
    query_rows: tl.tensor,  # [ROWS] pointers
    positions: tl.tensor,  # [ROWS]
    memory: Memory,
    places: tl.tensor | None,
    slots: tl.tensor,  # the sequence's row of the table
    kv_head: tl.tensor,
    scale: tl.tensor,
    first: tl.tensor,
    open_end: tl.tensor,
    end: tl.tensor,
    OPEN: tl.constexpr,
    EDGE: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Attend to keys `first` to `end`; return the outputs and the log of each row's total weight.

    If OPEN, every row sees all keys from `first` to `open_end`, which are whole tiles and need no
    mask. If EDGE, the keys from the tile of `open_end` on are masked by each row's position.
    """
    ROWS: tl.constexpr = SHAPE.rows
    COLUMNS: tl.constexpr = SHAPE.columns
    BLOCK: tl.constexpr = SHAPE.block
    DIM: tl.constexpr = SHAPE.dim
    PADDED: tl.constexpr = SHAPE.padded
    EXTRA: tl.constexpr = SHAPE.extra
    CODING: tl.constexpr = SHAPE.coding
    query, factor = _load_queries(query_rows, DIM, PADDED, CODING)
    if EXTRA > 0:
        query_extra, extra_factor = _load_queries(
            query_rows + DIM, EXTRA, SHAPE.extra_padded, CODING
        )
        extra_factor /= factor
    factor *= scale
    if SHAPE.soft_cap > 0:
        # c * tanh(s / c) is c * (1 - 2 / (1 + e^(2s / c))).
        steepness = factor * (2 * _LOG2_E / SHAPE.soft_cap)
        factor = tl.full([ROWS], SHAPE.soft_cap, tl.float32)
    peak = tl.full([ROWS], NOTHING, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    weighted = tl.zeros([ROWS, PADDED], tl.float32)
    # With so few rows, the warps divide the keys among them.
    LATE: tl.constexpr = ROWS <= 16
    for MASKED in tl.static_range(1 - OPEN, 1 + EDGE):
        if MASKED:
            low, high = open_end, end
        else:
            low, high = first, open_end
        for tile in range(low // COLUMNS, tl.cdiv(high, COLUMNS)):
            columns = tile * COLUMNS + tl.arange(0, COLUMNS)
            present = tl.full([COLUMNS], 1, tl.int1)
            if MASKED:
                present = (columns >= first) & (columns < end)
            if COLUMNS <= BLOCK:
                place = place_of(tl.load(slots + tile // (BLOCK // COLUMNS)), places)
                in_block = tile % (BLOCK // COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)
            else:
                place = place_of(tl.load(slots + columns // BLOCK, present, 0), places)
                in_block = tl.arange(0, COLUMNS) % BLOCK
            head = in_block * SHAPE.kv_heads + kv_head
            starts = place * memory.stride + head * (DIM + EXTRA)
            key = load_rows(memory.key + starts, present, DIM, PADDED)
            key = _operand(key, query.dtype, CODING, SHAPE.late or (LATE and EXTRA == 0))
            transposed = tl.trans(key)
            # Without "ieee", float32 operands would be cut to 10 bits. 16-bit ones ignore it.
            if EXTRA > 0:
                # The small product is first, and so takes the wait for the widened keys. The large
                # one would wait with all its queries in registers, and spill them.
                extra = load_rows(memory.key + starts + DIM, present, EXTRA, SHAPE.extra_padded)
                extra = _operand(extra, query.dtype, CODING, SHAPE.late)
                more = tl.dot(query_extra, tl.trans(extra), input_precision="ieee")
                value = key
            else:
                value = load_rows(memory.value + starts, present, DIM, PADDED)
            if EXTRA > 0 and CODING is None:
                scores = tl.dot(query, transposed, more, input_precision="ieee")
            else:
                scores = tl.dot(query, transposed, input_precision="ieee")
            if CODING is not None:
                scales = memory.scales + place * memory.scale_stride + head * 2
                key_scale = widened_scale(tl.load(scales, present, 0.0), CODING)
                other_scale = widened_scale(tl.load(scales + 1, present, 0.0), CODING)
                scores *= key_scale[None, :]
                if EXTRA > 0:
                    scores += more * extra_factor[:, None] * other_scale[None, :]
                else:
                    value = _operand(value, query.dtype, CODING, SHAPE.late)
            if SHAPE.soft_cap > 0:
                scores = 1.0 - 2.0 / (1.0 + tl.exp2(tl.minimum(scores * steepness[:, None], 100.0)))
            if MASKED:
                seen = (columns[None, :] <= positions[:, None]) & (columns >= first)[None, :]
                if SHAPE.chunked:
                    seen = seen & (columns[None, :] >= first_seen(positions, SHAPE)[:, None])
                elif SHAPE.window > 0:
                    seen = seen & (columns[None, :] > positions[:, None] - SHAPE.window)
                scores = tl.where(seen, scores, float("-inf"))
            if CODING is None:
                new_peak = tl.maximum(peak, tl.max(scores, 1) * factor)
            else:
                # A weight times its value's scale must be a float16, whatever the scale. Any level
                # serves a softmax, so take the one that puts a row's largest product near 2^14.
                value_scale = key_scale if EXTRA > 0 else other_scale
                products = scores * factor[:, None] + _exponent(value_scale)[None, :]
                new_peak = tl.maximum(peak, tl.max(products, 1) - 14.0)
            weights = tl.exp2(scores * factor[:, None] - new_peak[:, None])
            fade = tl.exp2(peak - new_peak)
            total = total * fade + tl.sum(weights, 1)
            if CODING is not None:
                weights *= value_scale[None, :]
            weighted *= fade[:, None]
            weighted = tl.dot(weights.to(value.dtype), value, weighted, input_precision="ieee")
            peak = new_peak
    return weighted * (1.0 / total)[:, None], peak + tl.log2(total)
