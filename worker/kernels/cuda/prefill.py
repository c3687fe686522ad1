"""Causal attention for chunks of prompts. A program takes a tile of one sequence's chunk."""

import triton
import triton.language as tl
from torch import Tensor

from kvmesh.worker.kernels.batch import Batch
from kvmesh.worker.kernels.cuda import tiling
from kvmesh.worker.kernels.cuda.chunks import find_chunk, most_tiles
from kvmesh.worker.kernels.cuda.paging import Memory, Pages
from kvmesh.worker.kernels.cuda.softmax import (
    VARYING,
    Layer,
    attend,
    first_seen,
    shape_of,
    sink_weight,
    store_rows,
)
from kvmesh.worker.kernels.cuda.tiling import Card


@triton.jit(do_not_specialize=[*VARYING, "context_lens", "query_starts", "decodes", "sequences"])
def _prefill_kernel(
    queries: tl.tensor,
    memory: Memory,
    places: tl.tensor | None,
    table: tl.tensor,
    table_stride: tl.tensor,
    rows: tl.tensor,
    scale: tl.tensor,
    context_lens: tl.tensor,
    query_starts: tl.tensor,
    decodes: tl.tensor,
    sequences: tl.tensor,
    sinks: tl.tensor | None,
    out: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = SHAPE.group
    ROWS: tl.constexpr = SHAPE.rows
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # late tiles are longest: start them first
    tile, kv_head = program // SHAPE.kv_heads, program % SHAPE.kv_heads
    sequence, first_pair = find_chunk(query_starts, decodes, sequences, tile, GROUP, ROWS)
    first_token = tl.load(query_starts + sequence)
    length = tl.load(query_starts + sequence + 1) - first_token
    if first_pair >= length * GROUP:
        return

    wanted = first_pair + tl.arange(0, ROWS)
    pairs = tl.minimum(wanted, length * GROUP - 1)  # spare rows repeat the last, and are not stored
    cached = tl.load(context_lens + sequence) - length
    heads = (first_token + pairs // GROUP).to(tl.int64) * SHAPE.kv_heads + kv_head
    heads = heads * GROUP + pairs % GROUP
    first_position = cached + first_pair // GROUP
    first = first_seen(first_position, SHAPE)
    open_end = (first_position + 1 if SHAPE.window == 0 else first) // SHAPE.columns * SHAPE.columns
    end = cached + tl.minimum((first_pair + ROWS - 1) // GROUP + 1, length)
    result, log_total = attend(
        queries + heads * (SHAPE.dim + SHAPE.extra), cached + pairs // GROUP,
        memory, places, table + tl.load(rows + sequence).to(tl.int64) * table_stride, kv_head,
        scale, first, open_end, end, 1 if SHAPE.window == 0 else 0, 1, SHAPE,
    )  # fmt: skip
    if sinks is not None:
        result /= 1.0 + sink_weight(sinks + kv_head * GROUP + pairs % GROUP, log_total)[:, None]
    store_rows(out + heads * SHAPE.dim, wanted == pairs, result, SHAPE.dim)


def attend_chunks(
    queries: Tensor,
    pages: Pages,
    batch: Batch,
    layer: Layer,
    scale: float,
    sinks: Tensor | None,
    card: Card,
    out: Tensor,
) -> None:
    """Fill the rows of `out` that follow the batch's decodes."""
    sequences, decodes = len(batch.rows), batch.decodes
    tiles = tiling.prefill_tiles(card, pages.reading(queries))
    _prefill_kernel[(most_tiles(batch, layer.group, tiles.rows) * layer.kv_heads,)](
        queries,
        *pages.arguments,
        batch.rows,
        scale,
        batch.context_lens,
        batch.query_starts,
        decodes,
        sequences,
        sinks,
        out,
        shape_of(layer, tiles),
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
