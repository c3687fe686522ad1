"""The sealed spans that a group holds, findable by hash and by their first tokens."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from operator import attrgetter

from kvmesh.cluster.cache.hashing import TOKEN_BYTES
from kvmesh.cluster.cache.identity import Tier
from kvmesh.cluster.protocol.messages import Place, SpanRecord
from kvmesh.worker.cache.work import BlockRef, SpanInfo

_by_tokens = attrgetter("tokens")
_SLICE = 64
_LARGEST_TAIL = 256  # spans
_NEIGHBOURS = 8  # on each side, in case the nearest have lost their blocks


class Span:
    """At most one block of tokens after a given prefix, and where each lane of it is.

    Its bytes never change. A lease on a lane keeps that lane where it is, in every tier.
    """

    __slots__ = (
        "awaited",
        "copied",
        "device",
        "disk",
        "end",
        "hash",
        "host",
        "junction",
        "last_used",
        "leases",
        "left_after",
        "listed",
        "loading",
        "parent",
        "passed",
        "root",
        "session_id",
        "start",
        "tokens",
        "uses",
    )

    def __init__(self, info: SpanInfo, lanes: int) -> None:
        self.hash, self.parent, self.root = info.hash, info.parent, info.root
        self.start, self.end, self.tokens = info.start, info.start + info.length, info.tokens
        self.session_id = info.session_id
        self.uses, self.last_used = info.uses, info.last_used
        self.copied = False  # another group holds it too
        self.left_after: float | None = None  # its last use, if its conversation then moved away
        self.awaited = 0
        self.device = [0] * lanes  # a slot for each lane, or 0
        self.host = [0] * lanes
        self.leases = [0] * lanes
        self.disk = 0  # bit masks of lanes
        self.loading = 0
        self.passed = 0  # windows and states that sequences have left behind, which go first
        self.junction = False  # prompts part here or within a window, so it is never passed
        self.listed = True  # if not, only those who lease it know of it, and it goes with them

    @property
    def spare(self) -> bool:
        return self.copied or self.left_after == self.last_used

    @property
    def in_memory(self) -> int:
        """The bit mask of the lanes that are on the device or the host."""
        lanes, lane, host = 0, 0, self.host
        for slot in self.device:  # every match asks this of every block, so it is kept plain
            if slot or host[lane]:
                lanes |= 1 << lane
            lane += 1  # noqa: SIM113
        return lanes

    @property
    def held(self) -> int:
        return self.in_memory | self.disk

    def info(self) -> SpanInfo:
        return SpanInfo(
            self.hash,
            self.parent,
            self.root,
            self.start,
            self.tokens,
            self.session_id,
            self.uses,
            self.last_used,
        )

    def nearest(self, lane: int) -> BlockRef:
        """The lane's copy in the fastest tier that has one."""
        if self.device[lane]:
            return BlockRef(self.info(), lane, Tier.DEVICE, self.device[lane])
        if self.host[lane]:
            return BlockRef(self.info(), lane, Tier.HOST, self.host[lane])
        return BlockRef(self.info(), lane, Tier.DISK, -1)

    def record(self) -> SpanRecord:
        places = [Place(lane, Tier.DEVICE, slot) for lane, slot in enumerate(self.device) if slot]
        if any(self.host):
            places += [Place(lane, Tier.HOST, slot) for lane, slot in enumerate(self.host) if slot]
        if self.disk:
            places += [Place(n, Tier.DISK, -1) for n in range(len(self.host)) if self.disk >> n & 1]
        return SpanRecord(
            self.hash, self.parent, self.start, self.end, self.session_id, tuple(places)
        )


def common_tokens(first: bytes, second: bytes) -> int:
    """How many leading tokens two packed sequences share."""
    if first[:TOKEN_BYTES] != second[:TOKEN_BYTES]:
        return 0
    size = min(len(first), len(second))
    if first[:size] == second[:size]:
        return size // TOKEN_BYTES
    difference = int.from_bytes(first[:size], "little") ^ int.from_bytes(second[:size], "little")
    return ((difference & -difference).bit_length() - 1) // (8 * TOKEN_BYTES)


class SpanTable:
    """Also numbers the changes, from which the gateways keep their copies of the index."""

    def __init__(self, lanes: int) -> None:
        self.next_event = 0
        self.changes = 0  # while it stays the same, so does every match
        self.resting: dict[bytes, Span] = {}  # those that are only on disk, the latest last
        self._lanes = lanes
        self._spans: dict[bytes, Span] = {}
        self._children: dict[bytes, list[Span]] = {}  # by the parent's hash, sorted by tokens
        self._changed: dict[bytes, Span] = {}

    def __len__(self) -> int:
        return len(self._spans)

    def get(self, span_hash: bytes) -> Span | None:
        return self._spans.get(span_hash)

    def obtain(self, info: SpanInfo) -> Span:
        """The span with this content. Of two with equal content, the first stays."""
        span = self._spans.get(info.hash)
        if span is None:
            span = self._spans[info.hash] = Span(info, self._lanes)
            siblings = self._children.setdefault(info.parent, [])
            siblings.insert(bisect_left(siblings, info.tokens, key=_by_tokens), span)
        return span

    def changed(self, span: Span) -> None:
        """Note that a span's places changed."""
        if span.listed:
            self.changes += 1
            self._changed[span.hash] = span
            self.resting.pop(span.hash, None)
            if not (any(span.device) or any(span.host)):
                if span.disk:
                    self.resting[span.hash] = span
                self.forget_if_empty(span)

    def unlisted(self, info: SpanInfo) -> Span:
        span = Span(info, self._lanes)
        span.listed = False
        return span

    def unlist(self, span: Span) -> None:
        """From now on it is not found, and gateways hear that it is gone."""
        self.changes += 1
        self._changed[span.hash] = self.unlisted(span.info())
        span.listed = False
        self._forget(span)

    def forget_if_empty(self, span: Span) -> None:
        if not (span.disk or any(span.device) or any(span.host) or any(span.leases)):
            self._forget(span)

    def _forget(self, span: Span) -> None:
        if self._spans.get(span.hash) is span:
            del self._spans[span.hash]
            self.resting.pop(span.hash, None)
            siblings = self._children[span.parent]
            del siblings[bisect_left(siblings, span.tokens, key=_by_tokens)]
            if not siblings:
                del self._children[span.parent]

    def take_events(self) -> list[SpanRecord]:
        events = [span.record() for span in self._changed.values()]
        self._changed.clear()
        self.next_event += len(events)
        return events

    def slices(self) -> Iterator[list[Span]]:
        """The spans that it has now, a few at a time, less those that go meanwhile.

        The table may change between two slices, so a scan need not hold up the steps.
        """
        spans = list(self._spans.values())
        for first in range(0, len(spans), _SLICE):
            yield [s for s in spans[first : first + _SLICE] if self._spans.get(s.hash) is s]

    def short_tails(self, span: Span, tokens: int) -> list[Span]:
        """The branches after a span that no other group holds, and that end within `tokens`."""
        found = []
        for child in self._children.get(span.hash, ())[:_NEIGHBOURS]:
            branch = [child]
            for each in branch:
                if each.copied or each.end > span.end + tokens or len(branch) > _LARGEST_TAIL:
                    break
                branch += self._children.get(each.hash, ())[: _LARGEST_TAIL + 1]
            else:
                found += branch
        return found

    def closest(self, parent: bytes, tokens: bytes) -> list[tuple[int, Span]]:
        """The children of `parent` that share the most leading tokens with these, and how many."""
        siblings = self._children.get(parent, [])
        place = bisect_left(siblings, tokens, key=_by_tokens)
        near = siblings[max(0, place - _NEIGHBOURS) : place + _NEIGHBOURS]
        return [(shared, span) for span in near if (shared := common_tokens(span.tokens, tokens))]

    def prefixes(self, parent: bytes, tokens: bytes) -> Iterator[Span]:
        """The children of `parent` that these tokens begin with, longest first."""
        siblings = self._children.get(parent, [])
        while place := bisect_right(siblings, tokens, key=_by_tokens):
            span = siblings[place - 1]
            if tokens.startswith(span.tokens):
                yield span
                tokens = span.tokens[:-TOKEN_BYTES]
            else:
                tokens = tokens[: common_tokens(span.tokens, tokens) * TOKEN_BYTES]
