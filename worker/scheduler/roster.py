"""Which sequences run and which wait, and their moves between the two."""

from bisect import insort
from operator import attrgetter

from kvmesh.worker.cache.blocks import BlockCache
from kvmesh.worker.scheduler.adapters import AdapterSlots
from kvmesh.worker.scheduler.pausing import Pausing
from kvmesh.worker.scheduler.sequence import BatchSeq

_by_turn = attrgetter("turn")


class Roster:
    def __init__(
        self, cache: BlockCache, rows: int, pausing: Pausing, adapters: AdapterSlots
    ) -> None:
        self.adapters = adapters
        self.running: list[BatchSeq] = []  # both in the order of their turns
        self.waiting: list[BatchSeq] = []
        self.rows = list(reversed(range(rows)))  # those that are free
        self.yielding: dict[BatchSeq, float | None] = {}  # with its turn as a paused stream
        self.ending = 0  # sequences that have ended, and still have steps in flight
        self._cache, self._pausing = cache, pausing

    def queue(self, seq: BatchSeq) -> None:
        insort(self.waiting, seq, key=_by_turn)

    def put_last_resorts_first(self, now: float) -> None:
        """No deadline can make up for a wait that long, so nothing passes these any more."""
        late = [seq for seq in self.waiting if seq.due and seq.due.last_resort <= now]
        if late and self.waiting[: len(late)] != late:
            for seq in late:
                seq.turn = min(seq.turn, self.waiting[0].turn - 1)
            self.waiting.sort(key=_by_turn)

    def start(self, seq: BatchSeq) -> int:
        """Returns its row."""
        self.leave(seq, self.waiting)
        insort(self.running, seq, key=_by_turn)
        self.adapters.hold(seq)
        return self.rows.pop()

    def leave(self, seq: BatchSeq, place: list[BatchSeq]) -> None:
        place.remove(seq)
        self.yielding.pop(seq, None)
        self._pausing.resumed(seq)

    def give_way(self, streams: list[BatchSeq], after: float | None) -> None:
        """They pause, and take their turns no sooner than `after`. With None they are preempted."""
        for seq in streams:
            assert seq.due is not None
            seq.yielding = True
            self.yielding[seq] = None if after is None else max(seq.due.at, after)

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
