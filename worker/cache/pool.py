"""The memory of one tier, as pages that its lanes share. Each is free, cached, or leased."""

from collections.abc import Mapping

from kvmesh.worker.cache.sizing import PoolSize
from kvmesh.worker.cache.tenancy import Tenancy
from kvmesh.worker.cache.victims import Victims


class SlotPool:
    """Each lane numbers its slots from 1, since the kernels keep slot 0 for scratch.

    A slot that is given back keeps its pages until another lane needs them, so the ranks hear of
    pages only when the lanes' shares change. Sizes count pages.
    """

    def __init__(
        self,
        total: int,
        costs: Mapping[int, int],
        resumes_anywhere: bool = True,
        tenancy: Tenancy | None = None,
    ) -> None:
        self.total = self.free = total
        self.costs = costs  # the pages of a slot, by lane
        self.cached = Victims(costs, total, resumes_anywhere, tenancy or Tenancy())
        self.pages: dict[int, list[list[int]]] = {lane: [[]] for lane in costs}  # by lane and slot
        self._touched = 0  # the pages from this one on have never been used
        self._loose: list[int] = []  # used pages that no slot has
        self._idle: dict[int, list[int]] = {lane: [] for lane in costs}  # free slots with pages
        self._bare: dict[int, list[int]] = {lane: [] for lane in costs}  # and without

    @property
    def available(self) -> int:
        return self.free + self.cached.pages

    def has_free(self, lane: int) -> bool:
        return self.free >= self.costs[lane]

    def has_available(self, lane: int) -> bool:
        return self.available >= self.costs[lane]

    def take(self, lane: int) -> tuple[int, bool]:
        """A free slot, and whether its pages are new to it."""
        assert self.has_free(lane), "no free slot"
        self.free -= self.costs[lane]
        if self._idle[lane]:
            return self._idle[lane].pop(), False
        slots, pages = self.pages[lane], [self._take_page() for _ in range(self.costs[lane])]
        if self._bare[lane]:
            slots[slot := self._bare[lane].pop()] = pages
            return slot, True
        slots.append(pages)
        return len(slots) - 1, True

    def give_back(self, lane: int, slot: int) -> None:
        self.free += self.costs[lane]
        self._idle[lane].append(slot)

    def _take_page(self) -> int:
        if not self._loose:
            if self._touched < self.total:
                self._touched += 1
                return self._touched - 1
            lane = next(lane for lane, idle in self._idle.items() if idle)
            self._bare[lane].append(slot := self._idle[lane].pop())
            self._loose, self.pages[lane][slot] = self.pages[lane][slot][::-1], []
        return self._loose.pop()


def pools_by_lane(size: PoolSize, resumes_anywhere: bool, tenancy: Tenancy) -> list[SlotPool]:
    """One pool for all of the model's lanes, then the hidden lane's."""
    lanes = len(size.costs)
    shared = SlotPool(size.pages, dict(enumerate(size.costs)), resumes_anywhere, tenancy)
    return [*[shared] * lanes, SlotPool(size.hidden_slots, {lanes: 1}, tenancy=tenancy)]
