"""Which sequences run and which wait, and their moves between the two."""

import math
from bisect import insort

from kvmesh.worker.cache.blocks import BlockCache
from kvmesh.worker.scheduler.adapters import AdapterSlots
from kvmesh.worker.scheduler.fairness import Fairness
from kvmesh.worker.scheduler.pausing import Pausing
from kvmesh.worker.scheduler.sequence import BatchSeq


class Roster:
    def __init__(
        self,
        cache: BlockCache,
        rows: int,
        pausing: Pausing,
        adapters: AdapterSlots,
        fairness: Fairness,
    ) -> None:
        self.adapters, self.fairness = adapters, fairness
        self.running: list[BatchSeq] = []  # both in the order of `Fairness.place`
        self.waiting: list[BatchSeq] = []
        self.rows = list(reversed(range(rows)))  # those that are free
        self.yielding: dict[BatchSeq, float | None] = {}  # with its turn as a paused stream
        self.ending = 0  # sequences that have ended, and still have steps in flight
        self._cache, self._pausing = cache, pausing

    def queue(self, seq: BatchSeq) -> None:
        insort(self.waiting, seq, key=self.fairness.place)

    def put_last_resorts_first(self, now: float) -> None:
        """No deadline can make up for a wait that long, so none of their tenant's passes them."""
        late = [seq for seq in self.waiting if seq.due and seq.due.last_resort <= now]
        if late and self.waiting[: len(late)] != late:
            patient = (seq.turn for seq in self.waiting if not seq.due or seq.due.last_resort > now)
            first = min(patient, default=math.inf)
            for seq in late:
                seq.turn = min(seq.turn, first - 1)
            self.waiting.sort(key=self.fairness.place)

    def start(self, seq: BatchSeq) -> int:
        """Returns its row."""
        self.leave(seq, self.waiting)
        insort(self.running, seq, key=self.fairness.place)
        self.adapters.hold(seq)
        return self.rows.pop()

    def leave(self, seq: BatchSeq, place: list[BatchSeq]) -> None:
        place.remove(seq)
        self.yielding.pop(seq, None)
        self._pausing.resumed(seq)

    def give_way(self, streams: list[BatchSeq], after: float | None) -> None:
        """They pause, and take their turns no sooner than `after`. With None they are preempted."""
        for seq in streams:
            seq.yielding = True
            self.yielding[seq] = max(seq.due.at, after) if seq.due and after is not None else None

    def preempt(self, seq: BatchSeq) -> None:
        self.close(seq)
        self.running.remove(seq)
        seq.expected, seq.pos, seq.yielding = seq.pos, 0, False
        if (turn := self.yielding.pop(seq, None)) is not None:
            seq.turn = turn
            self._pausing.paused(seq)
        else:
            self._cache.counters.preemptions += 1
        self.queue(seq)

    def close(self, seq: BatchSeq) -> None:
        """Give back its row and its blocks. What it has computed stays cached."""
        assert seq.table is not None
        written, seq.pos = seq.pos, min(seq.pos, seq.known)
        seq.hash_output()
        seq.table.close(seq.pos, written)
        self.rows.append(seq.table.row)
        self.adapters.release(seq)
        seq.table, seq.prefilling = None, False
