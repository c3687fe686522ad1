"""Attention for sequences with one new token.

The keys that a sequence shares with no other are split over several programs. A second launch
merges their partial results, and those that `prefixes` made.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvmesh.worker.kernels.batch import Batch
from kvmesh.worker.kernels.cuda import tiling
from kvmesh.worker.kernels.cuda.paging import Memory, Pages
from kvmesh.worker.kernels.cuda.prefixes import Shared
from kvmesh.worker.kernels.cuda.softmax import (
    NOTHING,
    VARYING,
    Layer,
    attend,
    first_seen,
    shape_of,
    sink_weight,
    store_rows,
)
from kvmesh.worker.kernels.cuda.tiling import Card, ceil_div

_MERGE_DIMS = tl.constexpr(128)
_MAX_SPLITS = tl.constexpr(tiling.MAX_SPLITS)
_SHARED_PARTIALS = tl.constexpr(16)  # merged at a time
_SPLITTING = ["context_lens", "planned", "team", "splits", "least"]


@triton.jit
def _split_keys(
    sequence: tl.tensor,
    context_lens: tl.tensor,
    planned: tl.tensor,  # `Plan.sequences`, which is not read if `team` is 0
    team: tl.tensor,
    splits: tl.tensor,
    least: tl.tensor,
    SHAPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Where the keys that a sequence reads alone begin and end. Then where its first split begins,
    and the keys in each, both of which are whole tiles."""
    length = tl.load(context_lens + sequence)
    first = tl.maximum(first_seen(length - 1, SHAPE), tl.load(planned + sequence * 4, team > 0, 0))
    origin = first // SHAPE.columns * SHAPE.columns
    share = tl.maximum(tl.cdiv(length - origin, splits), least)
    return first, length, origin, tl.cdiv(share, SHAPE.columns) * SHAPE.columns


@triton.jit(do_not_specialize=[*VARYING, *_SPLITTING])
def _decode_kernel(
    queries: tl.tensor,
    memory: Memory,
    places: tl.tensor | None,
    table: tl.tensor,
    table_stride: tl.tensor,
    rows: tl.tensor,
    scale: tl.tensor,
    context_lens: tl.tensor,
    planned: tl.tensor,
    team: tl.tensor,
    splits: tl.tensor,
    least: tl.tensor,
    parts: tl.tensor,  # [sequences, H, splits, dim]
    log_totals: tl.tensor,  # [sequences, H, splits]
    SHAPE: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = SHAPE.group
    ROWS: tl.constexpr = SHAPE.rows
    tile, kv_head = tl.program_id(0) // SHAPE.kv_heads, tl.program_id(0) % SHAPE.kv_heads
    sequence, split = tl.program_id(1), tl.program_id(2)
    first, length, origin, share = _split_keys(
        sequence, context_lens, planned, team, splits, least, SHAPE
    )
    start = origin + split * share
    if start >= length:
        return

    wanted = tile * ROWS + tl.arange(0, ROWS)
    heads = (sequence.to(tl.int64) * SHAPE.kv_heads + kv_head) * GROUP
    heads += tl.minimum(wanted, GROUP - 1)
    result, log_total = attend(
        queries + heads * (SHAPE.dim + SHAPE.extra), tl.zeros([ROWS], tl.int32) + length - 1,
        memory, places, table + tl.load(rows + sequence).to(tl.int64) * table_stride, kv_head,
        scale, tl.maximum(start, first), start, tl.minimum(start + share, length), 0, 1, SHAPE,
    )  # fmt: skip
    partial = heads * splits + split
    store_rows(parts + partial * SHAPE.dim, wanted < GROUP, result, SHAPE.dim)
    tl.store(log_totals + partial, log_total, wanted < GROUP)


@triton.jit
def _add_partials(
    merged: tl.tensor,
    total: tl.tensor,
    peak: tl.tensor,
    parts: tl.tensor,  # [n] pointers
    logs: tl.tensor,  # [n]
    written: tl.tensor,  # [n]
    dims: tl.tensor,
    DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    part = tl.load(parts[:, None] + dims[None, :], written[:, None] & (dims < DIM)[None, :], 0.0)
    new_peak = tl.maximum(peak, tl.max(logs, 0))
    weights, fade = tl.exp2(logs - new_peak), tl.exp2(peak - new_peak)
    merged = merged * fade + tl.sum(part * weights[:, None], 0)
    return merged, total * fade + tl.sum(weights, 0), new_peak


@triton.jit(do_not_specialize=[*_SPLITTING, "totals"])
def _merge_kernel(
    context_lens: tl.tensor,
    planned: tl.tensor,
    team: tl.tensor,
    splits: tl.tensor,
    least: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    totals: tl.tensor,  # the next three are `Shared`'s, and are not read if `team` is 0
    shared_parts: tl.tensor,
    shared_logs: tl.tensor,
    sinks: tl.tensor | None,
    out: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    HEADS: tl.constexpr = SHAPE.kv_heads * SHAPE.group
    DIM: tl.constexpr = SHAPE.dim
    head = tl.program_id(0).to(tl.int64)  # counted over all sequences
    sequence = tl.program_id(0) // HEADS
    _, length, origin, share = _split_keys(
        sequence, context_lens, planned, team, splits, least, SHAPE
    )
    work_end = tl.load(planned + sequence * 4 + 3, team > 0, 0)
    dims = tl.program_id(1) * _MERGE_DIMS + tl.arange(0, _MERGE_DIMS)
    some = tl.arange(0, _MAX_SPLITS)
    written, partial = some < tl.cdiv(length - origin, share), head * splits + some
    merged, total, peak = _add_partials(
        tl.zeros([_MERGE_DIMS], tl.float32), tl.full([], 0.0, tl.float32),
        tl.full([], NOTHING, tl.float32),
        parts + partial * DIM, tl.load(log_totals + partial, written, float("-inf")), written,
        dims, DIM,
    )  # fmt: skip
    if work_end > 0:
        rank, work = tl.load(planned + sequence * 4 + 1), tl.load(planned + sequence * 4 + 2)
        each = tl.load(totals + 1)
        beyond = tl.cdiv(work_end, each)
        for program in range(work // each, beyond, _SHARED_PARTIALS):
            programs = program + tl.arange(0, _SHARED_PARTIALS)
            theirs = (rank + programs * team) * HEADS + tl.program_id(0) % HEADS
            logs = tl.load(shared_logs + theirs, programs < beyond, float("-inf"))
            merged, total, peak = _add_partials(
                merged, total, peak, shared_parts + theirs * DIM, logs, logs > float("-inf"),
                dims, DIM,
            )  # fmt: skip
    if sinks is not None:
        total += sink_weight(sinks + tl.program_id(0) % HEADS, peak)
    tl.store(out + head * DIM + dims, (merged / total).to(out.dtype.element_ty), dims < DIM)


def attend_decodes(
    queries: Tensor,
    pages: Pages,
    batch: Batch,
    layer: Layer,
    scale: float,
    sinks: Tensor | None,
    card: Card,
    shared: Shared | None,
    out: Tensor,
) -> None:
    """Fill the rows of `out` for the batch's decodes."""
    decodes, heads = batch.decodes, queries.shape[1]
    tiles = tiling.decode_tiles(card, pages.reading(queries))
    shape = shape_of(layer, tiles)
    programs = layer.kv_heads * ceil_div(layer.group, tiles.rows)
    splits = tiling.decode_splits(card, decodes * programs, tiles.columns)
    parts = queries.new_empty((decodes, heads, splits.count, layer.dim), dtype=torch.float32)
    log_totals = parts.new_empty(parts.shape[:3])
    if shared is None:  # tensors of the same types, so that the same compilation serves
        planned, team, theirs = batch.rows, 0, (batch.rows, parts, log_totals)
    else:
        plan = shared.plan
        planned, team = plan.sequences, shared.team
        theirs = (plan.totals, shared.parts, plan.log_totals)
    own = (batch.context_lens, planned, team, splits.count, splits.least, parts, log_totals)
    _decode_kernel[(programs, decodes, splits.count)](
        queries,
        *pages.arguments,
        batch.rows,
        scale,
        *own,
        shape,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        maxnreg=tiles.registers,
    )
    _merge_kernel[(decodes * heads, ceil_div(layer.dim, _MERGE_DIMS.value))](
        *own, *theirs, sinks, out, shape, num_warps=2
    )
