"""Which streams give up their room, when a sequence with a nearer deadline lacks it.

A stream pauses only if it is ahead of its deadline, and the host tier can keep its blocks. It then
waits like any other sequence, and makes others pause in turn before its own next token is due.
"""

from collections.abc import Collection, Iterable, Sequence

from kvmesh.worker.cache.blocks import BlockCache
from kvmesh.worker.cache.meter import Meter
from kvmesh.worker.scheduler import deadlines
from kvmesh.worker.scheduler.sequence import BatchSeq

# New requests may count on pauses for room: for a share of the host tier, which also keeps
# prefixes, and at most for so many device pools.
_HOST_SHARE = 0.6
_MOST_POOLS = 2
# Room stands idle while blocks come back. That slows all streams, so more pause, and sooner. To
# break that circle, each idle token takes this many from what new requests may count on.
_IDLE_WEIGHT = 3.0
_IDLE_MEMORY_SECONDS = 5.0
# A stream must be able to wait this many seconds longer than the one that it pauses for.
_LEAST_GAIN = 0.5


class Pausing:
    def __init__(self, cache: BlockCache, meter: Meter) -> None:
        self._cache = cache
        self._meter = meter
        self._paused: dict[BatchSeq, int] = {}  # with their tokens
        self._idle, self._idle_at = 0.0, 0.0

    def room(self) -> int:
        """In tokens. Call it after every step."""
        cache, now = self._cache, self._cache.clock.monotonic()
        idle = sum(tokens for seq, tokens in self._paused.items() if seq.pinned)
        self._idle += (idle - self._idle) * min(1, (now - self._idle_at) / _IDLE_MEMORY_SECONDS)
        self._idle_at = now
        pools = cache.tokens_in(_MOST_POOLS * cache.device[0].total)
        most = min(_HOST_SHARE * cache.host_tokens, pools)
        return int(most - min(most, _IDLE_WEIGHT * self._idle) * bool(self._paused))

    def choose(
        self, running: Collection[BatchSeq], pages: int, waiter: BatchSeq | None = None
    ) -> list[BatchSeq]:
        """Streams that hold that many pages between them, and can wait longer; or none."""
        room = self._cache.host_tokens - sum(self._paused.values())
        room -= sum(seq.known for seq in running if seq.yielding)
        if self._cache.tokens_in(pages) > room:
            return []
        now = self._cache.clock.monotonic()
        earliest = (max(self._needed_by(waiter), now) if waiter else now) + _LEAST_GAIN
        able = {
            seq: latest
            for seq in running
            if seq.due and seq.due.pauses and not (seq.prefilling or seq.cleared or seq.yielding)
            if (latest := self._needed_by(seq)) > earliest
        }
        ample = (earliest + 3 * max(able.values(), default=0.0)) / 4
        chosen = _holding([seq for seq in able if able[seq] >= ample], pages)
        chosen = chosen or _holding(able, pages)
        return chosen if sum(seq.known for seq in chosen) <= room else []

    def at_any_cost(self, running: Sequence[BatchSeq], pages: int) -> list[BatchSeq]:
        """For a request that nears the bound on its wait. Those that failed over are spared."""
        streams = [seq for seq in running if seq.due and seq.due.pauses and not seq.prefilling]
        return _holding([seq for seq in streams if not seq.yielding], pages)

    def _needed_by(self, seq: BatchSeq) -> float:
        """The latest moment at which a sequence can get room, and still meet its deadline."""
        assert seq.due is not None
        at = seq.due.at if seq.table else min(seq.due.at, seq.turn)
        return at - deadlines.lead_seconds(seq, self._meter)

    def paused(self, seq: BatchSeq) -> None:
        """Call once it has been preempted."""
        assert seq.due is not None
        cache = self._cache
        deadlines.pause(seq, seq.due, cache.clock.monotonic(), self._meter)
        self._paused[seq] = seq.known
        cache.counters.pauses += 1
        seq.paused_at = cache.spans.get(seq.hashes.ending_at(seq.expected))
        if seq.paused_at is not None:
            cache.mark_awaited(seq.paused_at, True)

    def resumed(self, seq: BatchSeq) -> None:
        """Call when any sequence stops waiting."""
        self._paused.pop(seq, None)
        if seq.paused_at is not None:
            self._cache.mark_awaited(seq.paused_at, False)
            seq.paused_at = None


def _holding(streams: Iterable[BatchSeq], pages: int) -> list[BatchSeq]:
    """The smallest that is enough, or else the largest and so on. So little moves."""
    sizes = {seq: seq.table.own_pages() for seq in streams if seq.table}
    left, chosen = sorted(sizes, key=sizes.__getitem__), []
    while left:
        seq = next((seq for seq in left if sizes[seq] >= pages), left[-1])
        left.remove(seq)
        chosen.append(seq)
        if (pages := pages - sizes[seq]) <= 0:
            return chosen
    return []
