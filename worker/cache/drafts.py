"""What speculation adds to a running sequence's blocks.

A recurrent state cannot be taken back. So the state after each draft goes to a spare slot, and the
sequence goes on in that of its last accepted draft.

A draft model's lanes are written late, since a sequence that has no use for drafts should not pay
for a pass of it in every step. They are brought up to date before anything can read them.
"""

from kvmesh.cluster.cache.hashing import PrefixHashes
from kvmesh.worker.cache.blocks import BlockCache
from kvmesh.worker.cache.work import CatchUp, RecurrentStateHandle

# States are large. All sequences' spares together evict at most one part in this many of the pool.
_SPARE_SHARE = 16


class SpareStates:
    def __init__(self, cache: BlockCache, lanes: list[int]) -> None:
        """`lanes` hold states. A draft model needs one spare for all its drafts, and keeps none."""
        self._cache = cache
        self._kept = [lane for lane in lanes if lane not in cache.late_lanes]
        self._scratch = [lane for lane in lanes if lane in cache.late_lanes]
        self.slots: dict[int, list[int]] = {}  # by lane: one for each draft

    def room(self, drafts: int) -> int:
        """For how many of that many drafts there are slots."""
        pool = self._cache.device[0]
        each, once = (sum(pool.costs[n] for n in lanes) for lanes in (self._kept, self._scratch))
        by_eviction = pool.total // _SPARE_SHARE - self._cache.spare_pages
        left = max(pool.free, min(pool.available, by_eviction)) - once
        return 0 if left < 0 else min(drafts, left // each) if each else drafts

    def take(self, drafts: int) -> None:
        allocate = self._cache.allocate
        self.slots = {lane: [allocate(lane) for _ in range(drafts)] for lane in self._kept}
        self.slots |= {lane: [allocate(lane)] * drafts for lane in self._scratch}
        self._cache.spare_pages += sum(map(self._pages, self.slots))

    def settle(self, lane: int, own: int, accepted: int) -> int:
        """The slot in which the sequence goes on. The others are given back."""
        self._cache.spare_pages -= self._pages(lane)
        spares = self.slots.pop(lane, [])
        kept = spares[accepted - 1] if accepted and lane in self._kept else own
        for slot in {own, *spares} - {kept}:
            self._cache.device[lane].give_back(lane, slot)
        return kept

    def _pages(self, lane: int) -> int:
        return len({*self.slots.get(lane, ())}) * self._cache.device[lane].costs[lane]


class LateLanes:
    def __init__(self, cache: BlockCache, hashes: PrefixHashes, row: int, written: int) -> None:
        self._written = written  # the positions that they hold, once the planned work has run
        self._cache, self._hashes, self._row = cache, hashes, row

    def take(self, position: int) -> int:
        """The next step drafts from the token there. Returns the first position that they lack."""
        if not self._cache.late_lanes:
            return position
        first, self._written = self._written, position + 1
        return first

    def catch_up(self, position: int, state: RecurrentStateHandle | None) -> None:
        """Before the next step, and before any block is copied, moved or given to another."""
        if self._cache.late_lanes and position > self._written:
            tokens = self._hashes.between(self._written, position)
            self._cache.work.catch_ups.append(CatchUp(self._row, self._written, tokens, state))
            self._written = position
