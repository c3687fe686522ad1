"""Attention to the prefixes that decodes share. See `prefix_plan` for runs, teams and ranks.

A tile's rows are the query heads of all the sequences in a run, so the run's keys are read once for
them all. A program keeps one partial result for each rank that it meets, and adds later runs to it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvmesh.worker.kernels.batch import Batch
from kvmesh.worker.kernels.cuda import tiling
from kvmesh.worker.kernels.cuda.paging import Memory, Pages
from kvmesh.worker.kernels.cuda.prefix_plan import Plan, Planner
from kvmesh.worker.kernels.cuda.softmax import (
    VARYING,
    Layer,
    attend,
    load_rows,
    shape_of,
    store_rows,
)
from kvmesh.worker.kernels.cuda.tiling import Card, ceil_div
from kvmesh.worker.kernels.interface import AttentionOp, LatentOp

_ADDED = tl.constexpr(8192)  # elements at a time


class Shared(NamedTuple):
    """What the decodes have seen together, for `decode` to merge with what each sees alone."""

    plan: Plan
    parts: Tensor  # [partial results, H, dim], beside `plan.log_totals`
    team: int


@triton.jit
def _rows(
    pairs: tl.tensor,
    members: tl.tensor,
    first_head: tl.tensor,
    SHAPE: tl.constexpr,
    HEADS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """For rows of a tile: how far each one's partial result is from the first, and if it exists."""
    member, head = pairs // HEADS, pairs % HEADS
    wanted = member < members
    if SHAPE.group % HEADS != 0:
        wanted = wanted & (head < SHAPE.group - first_head)
    return member * (SHAPE.kv_heads * SHAPE.group) + head, wanted


@triton.jit
def _add_results(
    parts: tl.tensor,
    log_totals: tl.tensor,
    target: tl.tensor,
    source: tl.tensor,
    members: tl.tensor,
    first_head: tl.tensor,
    SHAPE: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    """Merge a tile of partial results into another, a few rows at a time. Two whole tiles would
    not fit in registers."""
    DIM: tl.constexpr = SHAPE.dim
    STEP: tl.constexpr = min(SHAPE.rows, _ADDED // SHAPE.padded)
    for start in range(0, members * HEADS, STEP):
        beside, wanted = _rows(start + tl.arange(0, STEP), members, first_head, SHAPE, HEADS)
        old, new = target + beside, source + beside
        old_log = tl.load(log_totals + old, wanted, 0.0)
        new_log = tl.load(log_totals + new, wanted, 0.0)
        peak = tl.maximum(old_log, new_log)
        old_weight, new_weight = tl.exp2(old_log - peak), tl.exp2(new_log - peak)
        total = old_weight + new_weight
        merged = load_rows(parts + old * DIM, wanted, DIM, SHAPE.padded) * old_weight[:, None]
        merged += load_rows(parts + new * DIM, wanted, DIM, SHAPE.padded) * new_weight[:, None]
        tl.debug_barrier()  # several threads load what one of them stores
        store_rows(parts + old * DIM, wanted, merged / total[:, None], DIM)
        tl.store(log_totals + old, peak + tl.log2(total), wanted)


@triton.jit(do_not_specialize=[*VARYING, "decodes"])
def _shared_kernel(
    queries: tl.tensor,
    memory: Memory,
    places: tl.tensor | None,
    table: tl.tensor,
    table_stride: tl.tensor,
    rows: tl.tensor,
    scale: tl.tensor,
    decodes: tl.tensor,
    plan: Plan,
    parts: tl.tensor,
    SHAPE: tl.constexpr,
    TEAM: tl.constexpr,
    HEADS: tl.constexpr,  # of each sequence, in a tile
) -> None:
    ALL_HEADS: tl.constexpr = SHAPE.kv_heads * SHAPE.group
    kv_head, program = tl.program_id(0) % SHAPE.kv_heads, tl.program_id(1)
    first_head = tl.program_id(0) // SHAPE.kv_heads * HEADS
    head = kv_head * SHAPE.group + first_head
    spare = (decodes + (tl.num_programs(1) + program) * TEAM).to(tl.int64) * ALL_HEADS + head
    runs, share = tl.load(plan.totals), tl.load(plan.totals + 1)
    work, work_end = program * share, (program + 1) * share
    run, beyond = runs * 0, runs
    while run < beyond:  # to the first run that ends after `work`
        middle = (run + beyond) // 2
        over = tl.load(plan.runs + middle * 5 + 4) <= work
        run = tl.where(over, middle + 1, run)
        beyond = tl.where(over, beyond, middle)

    reached = runs * 0  # a run comes before those within it, so ranks below this are begun
    while (run < runs) & (work < work_end):
        entry = plan.runs + run * 5
        first_rank, end_rank = tl.load(entry), tl.load(entry + 1)
        end_tile, run_end = tl.load(entry + 3), tl.load(entry + 4)
        low = tl.maximum(tl.load(entry + 2), end_tile - (run_end - work))
        high = end_tile - tl.maximum(run_end - work_end, 0)
        if low < high:
            # Both shifts give 0, which the compiler cannot know. It would otherwise work out every
            # row's offsets once, and spill them to make room for the loop over keys.
            pairs, members = tl.arange(0, SHAPE.rows) + (low >> 31), end_rank - first_rank
            beside, wanted = _rows(pairs, members, first_head, SHAPE, HEADS)
            asking = tl.load(plan.order + first_rank + pairs // HEADS, wanted, 0).to(tl.int64)
            # Spare rows repeat the first query of all, and are not stored.
            asking = tl.where(wanted, asking * ALL_HEADS + head + pairs % HEADS, 0)
            row = tl.load(rows + tl.load(plan.order + first_rank)).to(tl.int64)
            result, log_total = attend(
                queries + asking * (SHAPE.dim + SHAPE.extra), None,
                memory, places, table + row * table_stride, kv_head,
                scale, low * SHAPE.columns, high * SHAPE.columns, None, 1, 0, SHAPE,
            )  # fmt: skip
            target = (first_rank + program * TEAM).to(tl.int64) * ALL_HEADS + head
            begun = first_rank < reached
            fresh = tl.where(begun, spare, target)
            beside, wanted = _rows(pairs + (high >> 31), members, first_head, SHAPE, HEADS)
            store_rows(parts + fresh * SHAPE.dim + beside * SHAPE.dim, wanted, result, SHAPE.dim)
            tl.store(plan.log_totals + fresh + beside, log_total, wanted)
            if begun:
                tl.debug_barrier()  # other threads stored those rows, and will store the spare ones
                _add_results(
                    parts, plan.log_totals, target, spare, members, first_head, SHAPE, HEADS
                )
                tl.debug_barrier()
            reached = tl.maximum(reached, end_rank)
        work = run_end
        run += 1


def attend_shared(
    queries: Tensor,
    pages: Pages,
    batch: Batch,
    op: AttentionOp | LatentOp,
    layer: Layer,
    scale: float,
    card: Card,
    planner: Planner,
) -> Shared:
    tiles = tiling.shared_tiles(card, pages.reading(queries))
    sharing = tiling.sharing(card, tiles, layer.kv_heads, layer.group)
    shape = shape_of(layer, tiles)
    plan = planner.plan(batch, op.lane, op.layer, shape, sharing)
    parts = queries.new_empty((*plan.log_totals.shape, layer.dim), dtype=torch.float32)
    _shared_kernel[(layer.kv_heads * ceil_div(layer.group, sharing.heads), sharing.programs)](
        queries,
        *pages.arguments,
        batch.rows,
        scale,
        batch.decodes,
        plan,
        parts,
        shape,
        TEAM=sharing.team,
        HEADS=sharing.heads,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
    return Shared(plan, parts, sharing.team)
