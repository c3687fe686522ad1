"""Which adapter is in which of the ranks' slots.

A waiting sequence's adapter is loaded into the idle slot that has been used least of late. If no
slot is idle, the sequence inherits a busy one when its patience ends: from then on nothing new
starts there, so a popular adapter cannot keep a rare one out.
"""

import math
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from cachetools import LRUCache

from kvmesh.cluster.clock import Clock
from kvmesh.cluster.model_files.adapter import Adapter
from kvmesh.cluster.protocol.messages import AdapterLoad
from kvmesh.worker.cache.work import AdapterLoaded
from kvmesh.worker.scheduler.plan import LoadAdapter
from kvmesh.worker.scheduler.sequence import BatchSeq

_HALF_LIFE_SECONDS = 60.0  # of a use
_REMEMBERED = 4096  # adapters whose uses are counted
_MEMORY = 0.8  # the share of the past that each timed load leaves standing


@dataclass(eq=False)
class _Slot:
    number: int
    digest: str | None = None
    ranks_left: int = 0  # that are still loading it
    began: float = 0.0
    problem: str | None = None
    holders: set[BatchSeq] = field(default_factory=set)  # those that have rows
    heir: BatchSeq | None = None

    @property
    def idle(self) -> bool:
        return not (self.holders or self.ranks_left)


class AdapterSlots:
    def __init__(self, slots: int, ranks: int, clock: Clock) -> None:
        self._slots = [_Slot(number) for number in range(slots)]
        self._ranks, self._clock = ranks, clock
        self._resident: dict[str, _Slot] = {}
        self._heat: LRUCache[str, float] = LRUCache(_REMEMBERED)  # log2, on the clock's scale
        self._loads: list[LoadAdapter] = []
        self._load_seconds = 0.0
        self._counts: Counter[str] = Counter()

    def provide(self, waiting: Sequence[BatchSeq]) -> None:
        """Set each sequence's `slot` if it may start, and begin the loads that the others need."""
        now, spoken_for = self._clock.monotonic(), set[_Slot]()
        for slot in self._slots:
            if slot.heir and (slot.heir.finish or _digest(slot.heir) in self._resident):
                slot.heir = None
        heirs = {_digest(slot.heir): slot for slot in self._slots if slot.heir}
        wanted = {digest for seq in waiting if (digest := _digest(seq))}
        for seq in waiting:
            if (adapter := seq.request.adapter) is None:
                continue
            seq.slot, own = None, self._resident.get(adapter.digest)
            if own is None and (own := self._vacant(adapter, spoken_for, wanted)):
                self._load(own, adapter)
            if own is not None:
                spoken_for.add(own)
                if not (own.ranks_left or own.heir):
                    seq.slot = own.number
            elif adapter.digest not in heirs and (seq.due is None or now >= seq.due.urgent_at):
                open_ = [s for s in self._slots if not (s.heir or s in spoken_for or s.ranks_left)]
                if open_:
                    heirs[adapter.digest] = soonest = min(open_, key=_work_left)
                    soonest.heir = seq

    def prefetch(self, adapter: Adapter, waiting: Sequence[BatchSeq]) -> None:
        """For a request that is still on another group. It takes nothing that is wanted here."""
        digests = {_digest(seq) for seq in waiting}
        wanted = [slot for digest, slot in self._resident.items() if digest in digests]
        if adapter.digest not in self._resident and (slot := self._vacant(adapter, wanted, ())):
            self._load(slot, adapter)

    def overdue_holders(self, now: float) -> list[BatchSeq]:
        """Streams that must give way, since their slot's heir nears the bound on its wait."""
        return [
            seq
            for slot in self._slots
            if (heir := slot.heir) and heir.due and heir.due.last_resort <= now and not heir.finish
            for seq in slot.holders
            if seq.active and seq.due and seq.due.pauses and not (seq.prefilling or seq.yielding)
        ]

    def hold(self, seq: BatchSeq) -> None:
        """Call as it takes a row."""
        if seq.slot is not None and (digest := _digest(seq)):
            self._slots[seq.slot].holders.add(seq)
            now = self._clock.monotonic() / _HALF_LIFE_SECONDS
            self._heat[digest] = now + math.log2(1 + 2 ** (self._heat.get(digest, -math.inf) - now))

    def release(self, seq: BatchSeq) -> None:
        if seq.slot is not None:
            self._slots[seq.slot].holders.remove(seq)
            seq.slot = None

    def take_loads(self) -> list[LoadAdapter]:
        loads, self._loads = self._loads, []
        return loads

    def hear(self, news: AdapterLoaded) -> tuple[str, str] | None:
        """One rank's. If the last has now reported and any failed: the digest, and the cause."""
        slot = self._slots[news.slot]
        slot.ranks_left, slot.problem = slot.ranks_left - 1, slot.problem or news.problem
        assert slot.digest is not None
        if slot.ranks_left:
            return None
        if slot.problem is None:
            seconds = self._clock.monotonic() - slot.began
            self._load_seconds = _MEMORY * (self._load_seconds or seconds) + (1 - _MEMORY) * seconds
            self._counts["loads"] += 1
            return None
        failure = slot.digest, slot.problem
        del self._resident[slot.digest]
        slot.digest = slot.problem = None
        self._counts["failures"] += 1
        return failure

    def load(self) -> AdapterLoad | None:
        if not self._slots:
            return None
        return AdapterLoad(
            resident=tuple(digest for digest, slot in self._resident.items() if not slot.heir),
            idle_slots=sum(slot.idle and not slot.heir for slot in self._slots),
            empty_slots=len(self._slots) - len(self._resident),
            load_seconds=self._load_seconds,
            loads=self._counts["loads"],
            failures=self._counts["failures"],
        )

    def _vacant(
        self, adapter: Adapter, spoken_for: Container[_Slot], wanted: Container[str]
    ) -> _Slot | None:
        """The idle slot that it has inherited; else the one that will be missed least."""
        idle = [slot for slot in self._slots if slot.idle]
        for slot in idle:
            if slot.heir and _digest(slot.heir) == adapter.digest:
                return slot
        return min(
            (slot for slot in idle if not (slot.heir or slot in spoken_for)),
            key=lambda slot: (
                slot.digest is not None,
                slot.digest in wanted,
                self._heat.get(slot.digest or "", -math.inf),
            ),
            default=None,
        )

    def _load(self, slot: _Slot, adapter: Adapter) -> None:
        self._resident.pop(slot.digest or "", None)
        self._resident[adapter.digest] = slot
        slot.digest, slot.heir = adapter.digest, None
        slot.ranks_left, slot.began = self._ranks, self._clock.monotonic()
        self._loads.append(LoadAdapter(slot.number, adapter))


def _digest(seq: BatchSeq) -> str | None:
    return seq.request.cache_key.adapter


def _work_left(slot: _Slot) -> tuple[int, int]:
    return len(slot.holders), max((seq.max_tokens - seq.n_gen for seq in slot.holders), default=0)
