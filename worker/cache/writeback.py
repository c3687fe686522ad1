"""Which blocks are on disk, and which are still to be written there."""

from collections import OrderedDict

from kvmesh.cluster.cache.layout import CacheLayout
from kvmesh.worker.cache.spans import Span, SpanTable
from kvmesh.worker.cache.work import Report, Save

# A block about to leave memory unwritten may join a backlog this many times the usual one.
_LAST_CHANCE = 16
_MOST_HALF_SAVED = 2**16  # blocks that only some ranks have reported, as when one's disk is full
_RETRY_AFTER = 1024  # saves, at least, between two retries of all that were refused


class WriteBack:
    """A save works from a copy of its block, so the backlog is bounded to bound that memory."""

    def __init__(self, layout: CacheLayout, spans: SpanTable, saves_in_flight: int) -> None:
        self.blocks = 0  # spans on disk, of which the span table has only some
        self._spans = spans
        self._limit = saves_in_flight
        self._unwritten: OrderedDict[tuple[Span, int], None] = OrderedDict()
        self._refused: dict[tuple[Span, int], None] = {}  # in memory, until a write succeeds again
        self._until_retry = 0
        self._in_flight = [0] * layout.ranks
        # A block is on disk once every rank that stores the lane has found its shard there, and
        # rank 0 its shard or its receipt.
        self._shards: dict[tuple[bytes, int], int] = {}
        self._all_shards = [
            sum(1 << rank for rank in {0, *layout.keepers(lane)})
            for lane in range(len(layout.lanes))
        ]

    @property
    def settled(self) -> bool:
        return not self._unwritten and not any(self._in_flight)

    def want(self, span: Span, lane: int) -> None:
        """Have a block that is in memory written, unless it has been."""
        if self._limit and span.listed and not span.disk >> lane & 1:
            self._unwritten[span, lane] = None

    def next_saves(self) -> list[Save]:
        room = min(len(self._unwritten), self._limit - max(self._in_flight))
        return [self._save(*self._unwritten.popitem(last=False)[0]) for _ in range(room)]

    def last_chance(self, span: Span, lane: int) -> list[Save]:
        """What must be saved before this block leaves memory."""
        if not self._withdraw(span, lane):
            return []
        return [self._save(span, lane)] if max(self._in_flight) < _LAST_CHANCE * self._limit else []

    def forget(self, span: Span) -> None:
        """Its blocks are about to be deleted."""
        for lane in range(len(self._all_shards)):
            self._withdraw(span, lane)
            self._shards.pop((span.hash, lane), None)
        self.mark(span, 0)

    def mark(self, span: Span, lanes: int) -> None:
        """These lanes of it, and no others, are known to be on disk."""
        if span.disk != lanes:
            span.disk = lanes
            self._spans.changed(span)

    def hear(self, rank: int, report: Report) -> None:
        self._in_flight[rank] -= report.saves
        self._until_retry -= report.saves
        for span_hash, lane in report.lost:
            if span := self._spans.get(span_hash):
                self.mark(span, span.disk & ~(1 << lane))
        for span_hash, lane in report.refused:
            if (span := self._spans.get(span_hash)) and span.in_memory >> lane & 1:
                self._refused[span, lane] = None
        for info, lane in report.found:
            shards = self._shards.pop((info.hash, lane), 0) | 1 << rank
            if shards != self._all_shards[lane]:
                self._shards[info.hash, lane] = shards
                if len(self._shards) > _MOST_HALF_SAVED:
                    self._shards.clear()
                continue
            span = self._spans.obtain(info)
            self._withdraw(span, lane)
            self.mark(span, span.disk | 1 << lane)
            if self._refused and self._until_retry <= 0:
                self._unwritten.update(self._refused)
                self._refused.clear()
                self._until_retry = len(self._unwritten) + _RETRY_AFTER

    def _withdraw(self, span: Span, lane: int) -> bool:
        """Whether it was still to be written."""
        waiting = (span, lane) in self._unwritten or (span, lane) in self._refused
        self._unwritten.pop((span, lane), None)
        self._refused.pop((span, lane), None)
        return waiting

    def _save(self, span: Span, lane: int) -> Save:
        self._in_flight = [count + 1 for count in self._in_flight]
        return Save(span.nearest(lane))
