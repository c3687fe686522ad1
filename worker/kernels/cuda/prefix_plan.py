"""Finds the prefixes that a step's decodes share, on the device, so that a graph can hold it.

1. Sort the sequences by their rows of the block table. A *link* is what two neighbours in that
   order have in common, in tiles of keys. Those who share any prefix are then all side by side.
2. Cut the order into *teams* whose query heads fit in one tile. A cut reads its link once more, so
   cuts go where links are short.
3. List each team's *runs*: stretches of keys that the same two or more of its members share. A run
   comes before those that continue it.
4. Lay all runs end to end as the *work*, and give each program an equal share of it. So one long
   prefix fills the card as well as many short ones, and a tree of any depth needs no more memory.

Nothing here depends on the order in which programs run.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvmesh.worker.kernels.batch import Batch
from kvmesh.worker.kernels.cuda.softmax import Shape
from kvmesh.worker.kernels.cuda.tiling import Sharing, power_of_two

_COMPARED = 256  # sequences at a time
_STEP = tl.constexpr(16)  # blocks at a time
_FAR = tl.constexpr(2**30)
_RUN_COST = tl.constexpr(2)  # starting and ending a run counts as this many tiles of work


class Plan(NamedTuple):
    """One argument of a kernel. S is the count of decodes, and all but the last are int32."""

    order: Tensor  # [S] the sequence at each rank
    # [S, 4] for each sequence: the first key that it reads alone, its rank, and where its team's
    # work begins and ends. All are 0 if it shares nothing.
    sequences: Tensor
    # [S, 5] for each run: its first rank, the rank after its last, its first tile, the tile after
    # its last, and where its work ends.
    runs: Tensor
    totals: Tensor  # [2] the count of runs, and each program's share of the work
    # [S + 2 * programs * team, H] the log of the total weight of each partial result. Program p
    # has a rank's in row rank + p * team: later programs have later ranks, so no two meet. Every
    # layer writes the same rows, and the others stay at -inf. After all those, each program has
    # `team` spare rows, for a result that it is about to add to an earlier one.
    log_totals: Tensor


@triton.jit
def _whole_blocks(length: tl.tensor, BLOCK: tl.constexpr, WINDOW: tl.constexpr) -> tl.tensor:
    """The blocks that a sequence can share: it sees all of each, and its new token is in none."""
    blocks = (length - 1) // BLOCK
    if WINDOW > 0:
        blocks = tl.where(length > WINDOW, 0, blocks)
    return blocks


@triton.jit(do_not_specialize=["table", "table_stride", "rows", "context_lens", "count"])
def _sort_kernel(
    table: tl.tensor,
    table_stride: tl.tensor,
    rows: tl.tensor,
    context_lens: tl.tensor,
    count: tl.tensor,
    plan: Plan,
    links: tl.tensor,  # [S] between each rank and the one before it
    BLOCK: tl.constexpr,
    WINDOW: tl.constexpr,
    COLUMNS: tl.constexpr,
    COMPARED: tl.constexpr,
) -> None:
    """Compare one sequence with all others. Its rank is the count of those that come before it."""
    sequence = tl.program_id(0)
    own_slots = table + tl.load(rows + sequence).to(tl.int64) * table_stride
    own_blocks = _whole_blocks(tl.load(context_lens + sequence), BLOCK, WINDOW)
    rank, link = sequence * 0, sequence * 0
    for start in range(0, count, COMPARED):
        others = start + tl.arange(0, COMPARED)
        real = (others < count) & (others != sequence)
        slots = table + tl.load(rows + others, real, 0).to(tl.int64) * table_stride
        blocks = _whole_blocks(tl.load(context_lens + others, real, 1), BLOCK, WINDOW)
        common, column = others * 0, sequence * 0
        while tl.max(common, 0) == column:  # some row has agreed so far
            columns = column + tl.arange(0, _STEP)[None, :]
            agreed = common == column
            theirs = tl.load(
                slots[:, None] + columns, agreed[:, None] & (columns < blocks[:, None]), -1
            )
            ours = tl.load(own_slots + columns, columns < own_blocks, -2)
            column += _STEP
            common = tl.where(agreed, tl.min(tl.where(theirs == ours, column, columns), 1), common)
        their_next = tl.load(slots + common, common < blocks, -1)
        own_next = tl.load(own_slots + common, common < own_blocks, -1)
        before = real & tl.where(their_next == own_next, others < sequence, their_next < own_next)
        rank += tl.sum(before.to(tl.int32), 0)
        link = tl.maximum(link, tl.max(tl.where(before, common, 0), 0))
    tl.store(plan.order + rank, sequence)
    tl.store(links + rank, link * BLOCK // COLUMNS)
    tl.store(plan.sequences + sequence * 4 + tl.arange(0, 4), 0)


@triton.jit(do_not_specialize=["count", "programs", "least_saved", "least_share"])
def _divide_kernel(
    plan: Plan,
    links: tl.tensor,
    count: tl.tensor,
    programs: tl.tensor,
    least_saved: tl.tensor,
    least_share: tl.tensor,
    COLUMNS: tl.constexpr,
    COMPARED: tl.constexpr,
    TEAM: tl.constexpr,
    TEAM_PADDED: tl.constexpr,
) -> None:
    """One warp forms the teams and lists their runs, a turn of a loop for each."""
    saved = count * 0
    for start in range(0, count, COMPARED):
        ranks = start + tl.arange(0, COMPARED)
        saved += tl.sum(tl.load(links + ranks, ranks < count, 0), 0)

    members = tl.arange(0, TEAM_PADDED)
    first = tl.where(saved < least_saved, count, 0)
    runs, work = count * 0, count * 0
    while first < count - 1:
        ranks = first + members
        onward = tl.load(links + ranks + 1, ranks + 1 < count, 0)
        # The largest of the teams that read the least again for each member.
        cost = tl.where(members < TEAM, onward.to(tl.float32) / (members + 1), float("inf"))
        size = tl.max(tl.where(cost == tl.min(cost, 0), members + 1, 0), 0)
        present = (members < size) & (ranks < count)
        onward = tl.where(members < size - 1, onward, 0)
        # For each member, the tiles that are in a run already, or will be in an earlier member's.
        listed = tl.load(links + ranks, present & (members > 0), 0)
        team_start = work
        leader = tl.min(tl.where(onward > listed, members, _FAR), 0)
        while leader < _FAR:
            low = tl.sum(tl.where(members == leader, listed, 0), 0)
            last = tl.min(tl.where((members >= leader) & (onward <= low), members, _FAR), 0)
            high = tl.min(tl.where((members >= leader) & (members < last), onward, _FAR), 0)
            work += _RUN_COST + high - low
            run = plan.runs + runs * 5
            tl.store(run, first + leader)
            tl.store(run + 1, first + last + 1)
            tl.store(run + 2, low)
            tl.store(run + 3, high)
            tl.store(run + 4, work)
            runs += 1
            listed = tl.where(members == leader, high, listed)
            leader = tl.min(tl.where(onward > listed, members, _FAR), 0)
        sharing = listed > 0
        entries = plan.sequences + tl.load(plan.order + ranks, sharing, 0) * 4
        tl.store(entries, listed * COLUMNS, sharing)
        tl.store(entries + 1, ranks, sharing)
        tl.store(entries + 2, team_start, sharing)
        tl.store(entries + 3, work, sharing)
        first += size
    tl.store(plan.totals, runs)
    tl.store(plan.totals + 1, tl.maximum(tl.cdiv(work, programs), least_share))


def make_plan(table: Tensor, batch: Batch, shape: Shape, sharing: Sharing) -> Plan:
    """For the batch's decodes. `shape` is that of the kernel that will read the runs."""
    count, heads = batch.decodes, shape.kv_heads * shape.group
    partials = count + 2 * sharing.programs * sharing.team
    plan = Plan(
        order=table.new_empty(count),
        sequences=table.new_empty((count, 4)),
        runs=table.new_empty((count, 5)),
        totals=table.new_empty(2),
        log_totals=table.new_full((partials, heads), -torch.inf, dtype=torch.float32),
    )
    links = table.new_empty(count)
    _sort_kernel[(count,)](
        table,
        table.stride(0),
        batch.rows,
        batch.context_lens,
        count,
        plan,
        links,
        BLOCK=shape.block,
        WINDOW=shape.window,
        COLUMNS=shape.columns,
        COMPARED=_COMPARED,
        num_warps=8,
    )
    _divide_kernel[(1,)](
        plan,
        links,
        count,
        sharing.programs,
        sharing.least_saved,
        sharing.least_share,
        COLUMNS=shape.columns,
        COMPARED=_COMPARED,
        TEAM=sharing.team,
        TEAM_PADDED=power_of_two(sharing.team),
        num_warps=1,
    )
    return plan


class Planner:
    """Keeps a lane's plan from the first of its layers in a step to the last."""

    def __init__(self) -> None:
        self._latest: dict[tuple[int, Shape], tuple[Batch, int, Plan]] = {}

    def plan(self, batch: Batch, lane: int, layer: int, shape: Shape, sharing: Sharing) -> Plan:
        # A recording runs one `Batch` again with other values in it. Then the layers start over.
        latest = self._latest.get((lane, shape))
        if latest is not None and latest[0] is batch and latest[1] < layer:
            plan = latest[2]
        else:
            plan = make_plan(batch.tables[lane], batch, shape, sharing)
        self._latest[lane, shape] = batch, layer, plan
        return plan
