"""Sorts a step's choices of experts, so that a product can take them a tile at a time.

A choice is one of a token's k experts, numbered token * k + i. One launch sorts the choices by
expert. A product's grid then covers the most tiles that any routing could need, and each program
works out from the sorted bounds whether it has a tile, and whose. The host never learns which.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvmesh.worker.kernels.interface import Among

_SORT_STEP = 1024


class Choices(NamedTuple):
    chosen: Tensor  # int32 [T, k]
    order: Tensor  # int32 [T * k]
    bounds: Tensor  # int32 [E, 2]: each expert's run of `order`
    among: Among  # places of `order` that belong to experts outside the stack are not written

    def in_stack(self) -> Tensor:
        """`chosen` as places in the stack. An expert outside it becomes the nearest inside."""
        if self.among.total == len(self.bounds):
            return self.chosen
        return (self.chosen - self.among.first).clamp_(0, len(self.bounds) - 1)

    def most_tiles(self, rows: int) -> int:
        return min(len(self.order), len(self.order) // rows + len(self.bounds))


@triton.jit(do_not_specialize=["chosen", "count", "first"])
def _sort_kernel(
    chosen: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    STEP: tl.constexpr,
) -> None:
    """Write one expert's run of `order`, and its start and end. No atomics, so no run differs."""
    expert = first + tl.program_id(0)
    bounds += 2 * tl.program_id(0)
    earlier = tl.zeros([STEP], tl.int32)
    for start in range(0, count, STEP):
        choices = start + tl.arange(0, STEP)
        earlier += (tl.load(chosen + choices, choices < count, expert) < expert).to(tl.int32)
    place = tl.sum(earlier, 0)
    tl.store(bounds, place)
    for start in range(0, count, STEP):
        choices = start + tl.arange(0, STEP)
        mine = tl.load(chosen + choices, choices < count, -1) == expert
        tl.store(order + place + tl.cumsum(mine.to(tl.int32), 0) - 1, choices, mine)
        place += tl.sum(mine.to(tl.int32), 0)
    tl.store(bounds + 1, place)


def sort(chosen: Tensor, experts: int, among: Among | None = None) -> Choices:
    chosen, among = chosen.contiguous(), among or Among(0, experts)
    order = torch.empty(chosen.numel(), dtype=torch.int32, device=chosen.device)
    bounds = order.new_empty((experts, 2))
    _sort_kernel[(experts,)](chosen, order, bounds, len(order), among.first, STEP=_SORT_STEP)
    return Choices(chosen, order, bounds, among)


@triton.jit
def find_tile(
    bounds: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its expert, its first place in the order, and where that expert's end. It may be empty."""
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    starts = tl.load(bounds + 2 * experts, experts < EXPERTS, 0)
    ends = tl.load(bounds + 2 * experts + 1, experts < EXPERTS, 0)
    tiles = tl.cdiv(ends - starts, ROWS)
    passed = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(passed.to(tl.int32), 0)
    start = tl.load(bounds + 2 * expert, expert < EXPERTS, 0)
    end = tl.load(bounds + 2 * expert + 1, expert < EXPERTS, 0)
    return expert, start + (tile - tl.sum(tl.where(passed, tiles, 0), 0)) * ROWS, end
