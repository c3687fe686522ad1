"""Which cached block goes first.

Time is counted in turnovers of the pool, not in seconds, so one rule fits every pool size and
request rate. A span ranks by when it entered the pool, plus a turnover for each doubling of its
uses, less ten if it is a spare copy. So it is LRU among equals, and any head start runs out.
"""

import heapq
from math import log2
from typing import Generic, Protocol, TypeVar

_MOST_USES = 256  # so a prefix that has gone cold stays for at most 8 turnovers more than a one-off
_SPARE_TURNOVERS = 10.0  # more than any use earns, as is the next
_AWAITED_TURNOVERS = 16.0
_TURNOVER_SECONDS = 300.0  # stands in where there is no pool to count turnovers in


class Evictable(Protocol):
    """A span. It is used whenever one that continues it is, so it should outlive those."""

    hash: bytes
    parent: bytes
    start: int  # its first position
    uses: int  # requests that computed or reused it
    last_used: float  # seconds, on one clock

    @property
    def spare(self) -> bool:
        """Another group holds it too, or has gone on without it."""

    @property
    def awaited(self) -> int:
        """By paused streams that will go on from its end."""


T = TypeVar("T", bound=Evictable)
# Rank, last use, -start, a serial number that keeps spans from being compared, entry time, span.
_Entry = tuple[float, float, int, int, float, T]


class EvictionOrder(Generic[T]):
    """The unleased spans of one pool. When a span's fields change, `add` it again."""

    def __init__(self) -> None:
        self._entries: dict[bytes, _Entry[T]] = {}
        self._children: dict[bytes, int] = {}  # in this pool, by the parent's hash
        self._heap: list[_Entry[T]] = []  # every childless span, among entries that are out of date
        self._serial = 0
        self._turnovers = 0.0
        self._largest = 1

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, span: T, counts_uses: bool = True) -> None:
        entered = self._turnovers
        former = self._entries.get(span.hash)
        if former is None:
            self._children[span.parent] = self._children.get(span.parent, 0) + 1
        elif former[1] == span.last_used:
            entered = former[4]  # advice about copies does not make a span any younger
        self._serial += 1
        rank = entered + _head_start(span, counts_uses)
        entry = (rank, span.last_used, -span.start, self._serial, entered, span)
        self._entries[span.hash] = entry
        if span.hash not in self._children:
            self._push(entry)

    def discard(self, span: T) -> None:
        if self._entries.pop(span.hash, None) is None:
            return
        siblings = self._children.pop(span.parent) - 1
        if siblings:
            self._children[span.parent] = siblings
        elif parent := self._entries.get(span.parent):
            self._push(parent)

    def peek(self) -> T:
        """The span that is worth least, of those that no other here continues."""
        while True:
            entry = self._heap[0]
            span = entry[5]
            if self._entries.get(span.hash) is entry and span.hash not in self._children:
                return span
            heapq.heappop(self._heap)

    def pop(self) -> T:
        """Remove and return the span that `peek` names."""
        span, entries = self.peek(), self._entries
        heapq.heappop(self._heap)
        if len(entries) > self._largest:
            self._largest = len(entries)
        self._turnovers += 1 / self._largest
        self.discard(span)
        return span

    def _push(self, entry: _Entry[T]) -> None:
        heapq.heappush(self._heap, entry)
        if len(self._heap) > 2 * len(self._entries) + 16:
            self._heap = [e for span, e in self._entries.items() if span not in self._children]
            heapq.heapify(self._heap)


def _head_start(span: Evictable, counts_uses: bool = True) -> float:
    """In turnovers, over a span that was used once and has no other copy."""
    if span.awaited:
        return _AWAITED_TURNOVERS
    frequency = log2(min(span.uses, _MOST_USES)) if counts_uses and span.uses > 1 else 0.0
    return frequency - _SPARE_TURNOVERS if span.spare else frequency


def worth(span: Evictable) -> tuple[float, ...]:
    """A sort key for spans of any pool: the higher, the more a span deserves to be kept."""
    return (span.last_used + _TURNOVER_SECONDS * _head_start(span), -span.start)
