"""The gated delta rule for prompts, a tile of tokens at a time, on tensor cores.

Within a tile each token's update depends linearly on the earlier ones, as in `reference.delta`. One
launch solves that for all tiles at once, since it needs no state. A second walks each sequence's
tiles with five products for each. The state stays in float32, and enters them as TF32.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvmesh.worker.kernels.batch import Batch
from kvmesh.worker.kernels.cuda.chunks import find_chunk, first_tile, most_tiles
from kvmesh.worker.kernels.cuda.softmax import load_rows
from kvmesh.worker.kernels.cuda.states import VARYING, state_place
from kvmesh.worker.kernels.cuda.tiling import ceil_div, dot_side
from kvmesh.worker.kernels.interface import DeltaOp, RecurrentStore

_LEVELS = tl.constexpr(5)
_TOKENS = tl.constexpr(2**_LEVELS.value)
_COLUMNS = tl.constexpr(32)  # of the state, for each program


@dataclass(frozen=True)
class _Heads:
    keys: int
    values: int
    key_dim: int
    key_padded: int
    value_dim: int
    channels: int  # of a token: all queries, then all keys, then all values


@triton.jit
def _tile_inputs(
    mixed: tl.tensor,
    gates: tl.tensor,
    tokens: tl.tensor,
    present: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Pointers to the queries and to the gates, and the log of the decay since the tile began."""
    key_head = head // (HEADS.values // HEADS.keys)
    pairs = gates + (tokens * HEADS.values + head) * 2
    since_start = tl.cumsum(tl.load(pairs, present, 0.0), 0)
    return mixed + tokens * HEADS.channels + key_head * HEADS.key_dim, pairs, since_start


@triton.jit
def _square(squares: tl.tensor, tile: tl.tensor, head: tl.tensor, HEADS: tl.constexpr) -> tl.tensor:
    """Pointers to a tile's first square. Its second follows."""
    within = tl.arange(0, _TOKENS)[:, None] * _TOKENS + tl.arange(0, _TOKENS)[None, :]
    return squares + (tile.to(tl.int64) * HEADS.values + head) * (2 * _TOKENS * _TOKENS) + within


@triton.jit(do_not_specialize=["query_starts", "decodes", "sequences"])
def _solve_kernel(
    mixed: tl.tensor,
    gates: tl.tensor,
    # For each tile and head: what turns the tokens' errors into their updates, and what turns those
    # into their outputs.
    squares: tl.tensor,
    query_starts: tl.tensor,
    decodes: tl.tensor,
    sequences: tl.tensor,
    HEADS: tl.constexpr,
) -> None:
    tile, head = tl.program_id(0), tl.program_id(1)
    sequence, first = find_chunk(query_starts, decodes, sequences, tile, 1, _TOKENS)
    first += tl.load(query_starts + sequence)
    end = tl.load(query_starts + sequence + 1)
    if first >= end:
        return
    tokens = first.to(tl.int64) + tl.arange(0, _TOKENS)
    present = tokens < end
    queries, pairs, since_start = _tile_inputs(mixed, gates, tokens, present, head, HEADS)
    key = load_rows(queries + HEADS.keys * HEADS.key_dim, present, HEADS.key_dim, HEADS.key_padded)
    query = load_rows(queries, present, HEADS.key_dim, HEADS.key_padded)
    beta = tl.load(pairs + 1, present, 0.0)
    later, earlier = tl.arange(0, _TOKENS)[:, None], tl.arange(0, _TOKENS)[None, :]
    between = since_start[:, None] - since_start[None, :]
    between = tl.exp(tl.where(later >= earlier, between, float("-inf")))
    targets = _square(squares, tile, head, HEADS)
    seen = between * tl.dot(query, tl.trans(key), input_precision="tf32")
    tl.store(targets + _TOKENS * _TOKENS, seen)
    lower = beta[:, None] * between * tl.dot(key, tl.trans(key), input_precision="tf32")
    # The inverse of 1 + `lower` below its diagonal. Each level joins pairs of diagonal blocks.
    inverse = tl.where(later == earlier, 1.0, tl.where(later == (earlier | 1), -lower, 0.0))
    for level in tl.static_range(1, _LEVELS):
        corners = tl.where(((later ^ earlier) >> level == 1) & (later > earlier), lower, 0.0)
        corners = tl.dot(inverse, corners, input_precision="tf32x3")
        inverse -= tl.dot(corners, inverse, input_precision="tf32x3")
    tl.store(targets, inverse * beta[None, :])


@triton.jit(do_not_specialize=[*VARYING, "query_starts", "rows", "decodes"])
def _walk_kernel(
    mixed: tl.tensor,
    gates: tl.tensor,
    squares: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    query_starts: tl.tensor,
    rows: tl.tensor,
    decodes: tl.tensor,
    places: tl.tensor,
    places_stride: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    ring: tl.tensor,
    cell_stride: tl.tensor,
    query_scale: tl.tensor,
    HEADS: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = HEADS.values // HEADS.keys
    KEYS: tl.constexpr = HEADS.keys * HEADS.key_dim
    head, sequence = tl.program_id(1), decodes + tl.program_id(2)
    start, end = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
    row, before = tl.load(rows + sequence), tl.load(positions + start) - 1
    dims = tl.arange(0, HEADS.key_padded)[:, None]
    columns = tl.program_id(0) * _COLUMNS + tl.arange(0, _COLUMNS)[None, :]
    cells = states + (head % GROUP * HEADS.key_dim + dims) * HEADS.value_dim + columns
    inside = (dims < HEADS.key_dim) & (columns < HEADS.value_dim)
    place = state_place(
        row, before, head // GROUP, places, places_stride, table, table_stride, ring
    )
    state = tl.load(cells + place * cell_stride, inside & (before >= 0), 0.0)
    tiles = first_tile(query_starts, sequence, decodes, 1, _TOKENS)
    for tile in range(tl.cdiv(end - start, _TOKENS)):
        tokens = (start + tile * _TOKENS).to(tl.int64) + tl.arange(0, _TOKENS)
        present = tokens < end
        wanted = present[:, None] & (columns < HEADS.value_dim)
        queries, _, since_start = _tile_inputs(mixed, gates, tokens, present, head, HEADS)
        from_start, square = (
            tl.exp(since_start)[:, None],
            _square(squares, tiles + tile, head, HEADS),
        )
        key = load_rows(queries + KEYS, present, HEADS.key_dim, HEADS.key_padded)
        own = head * HEADS.value_dim + columns
        error = tl.load(mixed + tokens[:, None] * HEADS.channels + 2 * KEYS + own, wanted, 0.0)
        error -= from_start * tl.dot(key, state, input_precision="tf32")
        updates = tl.dot(tl.load(square), error, input_precision="tf32")
        query = load_rows(queries, present, HEADS.key_dim, HEADS.key_padded)
        result = from_start * tl.dot(query, state, input_precision="tf32")
        result = tl.dot(
            tl.load(square + _TOKENS * _TOKENS), updates, result, input_precision="tf32"
        )
        targets = out + tokens[:, None] * (HEADS.values * HEADS.value_dim) + own
        tl.store(targets, (result * query_scale).to(out.dtype.element_ty), wanted)
        whole = tl.min(since_start, 0)  # no decay is above 1
        updates *= tl.exp(whole - since_start)[:, None]
        state = tl.dot(tl.trans(key), updates, state * tl.exp(whole), input_precision="tf32")
    last = before + end - start
    place = state_place(row, last, head // GROUP, places, places_stride, table, table_stride, ring)
    tl.store(cells + place * cell_stride, state, inside)


def run_chunks(
    mixed: Tensor,
    gates: Tensor,
    op: DeltaOp,
    store: RecurrentStore,
    batch: Batch,
    lookup: tuple[Tensor | int, ...],
    out: Tensor,
) -> None:
    """Fill the rows of `out` that follow the batch's decodes. `lookup` is for `state_place`."""
    sizes = op.key_dim, dot_side(op.key_dim), op.value_dim, mixed.shape[1]
    heads, size = _Heads(op.key_heads, op.value_heads, *sizes), _TOKENS.value
    tiles, sequences, decodes = most_tiles(batch, 1, size), len(batch.rows), batch.decodes
    squares = mixed.new_empty((tiles, op.value_heads, 2, size, size), dtype=torch.float32)
    _solve_kernel[(tiles, op.value_heads)](
        mixed, gates, squares, batch.query_starts, decodes, sequences, heads
    )
    _walk_kernel[(ceil_div(op.value_dim, _COLUMNS.value), op.value_heads, sequences - decodes)](
        *(mixed, gates, squares, store.state, out),
        *(batch.positions, batch.query_starts, batch.rows, decodes, *lookup),
        *(store.state.stride(0), op.key_dim**-0.5, heads),
        num_stages=2,
    )
