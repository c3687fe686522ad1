"""Finds the longest cached prefix of a token sequence, exact to the token."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec import Struct

from kvmesh.cluster.cache.hashing import PrefixHashes
from kvmesh.cluster.cache.layout import CacheLayout, LaneKind
from kvmesh.worker.cache.spans import Span, SpanTable

# Fewer tokens than this are not worth a block's trip from the host or the disk.
_WORTH_FETCHING = 8


class CachedRange(Struct, frozen=True, gc=False):
    """Positions [start, end) of a match: all of a span, or the first part of the last one."""

    start: int
    end: int
    span: Span | None  # None if it lies behind every window and has been evicted


@dataclass(frozen=True, slots=True)
class PendingLogits:
    """Logits kept as the last hidden state, one product with the output head away."""

    span: Span
    lane: int


@dataclass(frozen=True, slots=True)
class PrefixMatch:
    """What a lookup found. `kv_caches` cover exactly `matched_len` positions."""

    matched_len: int = 0
    kv_caches: tuple[CachedRange, ...] = ()
    pending_logits: PendingLogits | None = None  # they predict the token at `matched_len`
    # How far the first lane alone matches. Beyond `matched_len`, prompts branch there, and a
    # window or a recurrent state is worth keeping.
    branch_len: int = 0

    def blocks(self, layout: CacheLayout) -> Iterator[tuple[Span, int]]:
        """Each span and lane that a sequence needs in order to go on from here."""
        if not self.matched_len:
            return
        for lane, rule in enumerate(layout.lanes):
            needed: Sequence[CachedRange] = ()
            if rule.kind is LaneKind.PAGED:
                needed = self.kv_caches[rule.first_needed(self.matched_len) // layout.block_size :]
            elif rule.kind is LaneKind.STATE or self.pending_logits:
                needed = self.kv_caches[-1:]
            for cached in needed:
                assert cached.span is not None
                yield cached.span, lane


class Matcher:
    def __init__(self, layout: CacheLayout, spans: SpanTable) -> None:
        self._layout = layout
        self._spans = spans
        self._paged = layout.mask_of(LaneKind.PAGED)
        self._state = layout.mask_of(LaneKind.STATE)
        self._hidden = layout.mask_of(LaneKind.HIDDEN)
        self._later_windows = self._paged & ~1

    def match(self, hashes: PrefixHashes, limit: int | None = None) -> PrefixMatch:
        """The most of the sequence, up to `limit`, that needs no pass through the decoder.

        The last token counts only if its logits are pending, since something must predict the next.
        """
        length, block = len(hashes), self._layout.block_size
        chain = _Chain(self._layout, [self._spans.get(whole) for whole in hashes.blocks])
        if limit is None or limit >= length:
            span = self._spans.get(hashes.ending_at(length))
            if span is not None and span.held & self._hidden and chain.resumes(span, length):
                pending = PendingLogits(span, self._hidden.bit_length() - 1)
                return PrefixMatch(length, chain.ranges(span, length), pending, length)
            limit = length - 1
        span, end = self._longest(hashes, chain, limit, also=self._state)
        branch = reach = end
        if self._later_windows:
            branch = max(end, self._longest(hashes, chain, limit, ~1)[1])
        if self._state:
            span, end = next(
                (
                    (span, span.end)
                    for start in range(reach // block * block, -1, -block)
                    for span in self._spans.prefixes(
                        hashes.parent_of(start // block),
                        hashes.between(start, min(start + block, reach)),
                    )
                    if span.held & self._state and chain.resumes(span, span.end)
                ),
                (None, 0),
            )
        return PrefixMatch(end, chain.ranges(span, end) if span else (), None, branch)

    def _longest(
        self, hashes: PrefixHashes, chain: "_Chain", limit: int, also: int
    ) -> tuple[Span | None, int]:
        """The last span and the length of the longest match, supposing the lanes `also` held."""
        block = self._layout.block_size
        whole = chain.resumable(limit // block, also)
        deepest = next((n for n in range(limit // block, whole, -1) if chain.spans[n - 1]), whole)
        # A window may clear a missing block only part of the way into the deepest one.
        for before in dict.fromkeys((deepest, whole)):
            span, end = self._partial(hashes, before, limit, also)
            if span is not None and chain.resumes(span, end, also):
                return span, end
        return chain.spans[whole - 1] if whole else None, whole * block

    def _partial(
        self, hashes: PrefixHashes, before: int, limit: int, also: int
    ) -> tuple[Span | None, int]:
        """The span that goes furthest into the block after `before` whole ones, and where to."""
        start = before * self._layout.block_size
        tokens = hashes.between(start, min(start + self._layout.block_size, limit))
        candidates = [
            (shared, bool(span.device[0]), span)
            for shared, span in self._spans.closest(hashes.parent_of(before), tokens)
            if (span.held | also) & self._paged == self._paged
            and (span.device[0] or shared >= min(_WORTH_FETCHING, limit - start, span.end - start))
        ]
        if not candidates:
            return None, start
        shared, _, span = max(candidates, key=lambda candidate: candidate[:2])
        return span, start + shared


class _Chain:
    """What a group holds of a sequence's whole blocks."""

    def __init__(self, layout: CacheLayout, spans: list[Span | None]) -> None:
        self.spans = spans
        self._layout = layout
        self._held = [span.in_memory | span.disk if span else 0 for span in spans]

    def _ends(self, count: int) -> range:
        block = self._layout.block_size
        return range(block, (count + 1) * block, block)

    def resumable(self, count: int, also: int) -> int:
        held = [mask | also for mask in self._held[:count]] if also else self._held
        return self._layout.resumable(self._ends(count), held)

    def resumes(self, last: Span, end: int, also: int = 0) -> bool:
        before = last.start // self._layout.block_size
        ends, held = [*self._ends(before), end], [*self._held[:before], last.held]
        if also:
            held = [mask | also for mask in held]
        return self._layout.resumable(ends, held) == len(ends)

    def ranges(self, last: Span, end: int) -> tuple[CachedRange, ...]:
        block = self._layout.block_size
        starts = range(0, last.start, block)
        whole = (CachedRange(start, start + block, self.spans[start // block]) for start in starts)
        return (*whole, CachedRange(last.start, end, last))
