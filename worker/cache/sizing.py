"""How large a pool is. It is counted in pages, of which each lane's slots take a fixed number."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvmesh.cluster.cache.layout import Lane, LaneKind

_LEAST_STATES = 8
_HARMLESS_WASTE = 1.03
MOST_BLOCKS = 2**20


class SlotCells(NamedTuple):
    """One rank's slot of a lane, as the pieces that no page's edge may cut. It may have none."""

    number: int
    size: int  # in bytes


def page_bytes(slots: Sequence[SlotCells], costs: Sequence[int]) -> int:
    """The least that a rank's pages can have, if each lane's slot is to fit in its cost."""
    return max(-(-slot.number // cost) * slot.size for slot, cost in zip(slots, costs, strict=True))


def slot_costs(slots: Sequence[SlotCells]) -> tuple[int, ...]:
    """The pages of each lane's slot, for the largest page that wastes next to nothing."""

    def costs(page: int) -> tuple[int, ...]:
        return tuple(-(-slot.number // (page // slot.size)) for slot in slots)

    def waste(page: int) -> float:
        taken = zip(slots, costs(page), strict=True)
        return max(_HARMLESS_WASTE, *(cost * page / (n * size) for (n, size), cost in taken))

    least = max(slot.size for slot in slots)
    pages = {n * slot.size for slot in slots for n in range(1, slot.number + 1)}
    return costs(min(sorted((page for page in pages if page >= least), reverse=True), key=waste))


@dataclass(frozen=True)
class PoolSize:
    costs: tuple[int, ...]  # the pages of a slot, for each of the model's lanes
    pages: int = 0
    blocks: int = 0  # what it is said to hold, in metrics and to the router

    @property
    def hidden_slots(self) -> int:
        """Hidden states are too small for pages, so they have a little memory of their own."""
        return self.pages // self.costs[0]

    def nbytes(self, page: int, hidden_slot: int) -> int:
        return self.pages * page + self.hidden_slots * hidden_slot


@dataclass(frozen=True)
class PoolShape:
    lanes: Sequence[Lane]  # the model's
    costs: tuple[int, ...]
    block_size: int
    step_tokens: int
    context: int

    def holding(self, blocks: int) -> PoolSize:
        """Room for that many blocks in every paged lane, and as much again for recurrent states."""
        lanes = list(zip(self.lanes, self.costs, strict=True))
        pages = paged = blocks * sum(cost for rule, cost in lanes if rule.kind is LaneKind.PAGED)
        for rule, cost in lanes:
            if rule.kind is LaneKind.STATE:
                pages += cost * min(max(_LEAST_STATES, paged // cost), 2 * blocks)
        return PoolSize(self.costs, pages, blocks)

    def of_pages(self, pages: int) -> PoolSize:
        """Its `blocks` are those of the longest sequences, which windows and states cost least."""
        longest = max(1, -(-self.longest_sequence(pages) // self.block_size))
        full = any(rule.kind is LaneKind.PAGED and not rule.window for rule in self.lanes)
        blocks = pages * longest // self._pages_for(longest, windows=full)
        return PoolSize(self.costs, pages, blocks)

    def pages_within(self, budget: int, page: int, hidden_slot: int) -> int:
        def cost(pages: int) -> int:
            return PoolSize(self.costs, pages).nbytes(page, hidden_slot)

        most = MOST_BLOCKS * self.costs[0]
        return max(0, bisect_right(range(most + 1), budget, key=cost) - 1)

    def longest_sequence(self, pages: int) -> int:
        """The most tokens, up to the context, that one sequence can have in this pool."""
        lengths = range(1, -(-self.context // self.block_size) + 1)
        return min(
            self.context, bisect_right(lengths, pages, key=self._pages_for) * self.block_size
        )

    def _pages_for(self, blocks: int, windows: bool = True) -> int:
        """The most that a sequence of that many blocks holds during a step."""
        pages = 0
        for rule, cost in zip(self.lanes, self.costs, strict=True):
            slots = 1 if rule.kind is LaneKind.STATE else blocks
            if rule.window and windows:
                slots = min(slots, (rule.window + self.step_tokens) // self.block_size + 4)
            pages += slots * cost
        return pages
