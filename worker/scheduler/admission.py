"""Decides whether a waiting sequence starts now, or first waits for its prefix to arrive.

The prefix may be on its way from a running sequence that computes it, from a lower tier, or from a
peer. Waiting for those is what makes a burst with one cold prefix prefill it once. Every such wait
has a deadline, after which the sequence computes what has not come.

A match takes time in proportion to the prompt, so a sequence remembers what it is waiting for, and
is matched again only when that has happened.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum, auto

from kvmesh.cluster.cache.hashing import PrefixHashes
from kvmesh.cluster.cache.layout import LaneKind
from kvmesh.worker.cache.blocks import Block, BlockCache, Need
from kvmesh.worker.cache.fetch import Fetcher
from kvmesh.worker.cache.match import PrefixMatch
from kvmesh.worker.cache.meter import Meter, Source
from kvmesh.worker.cache.spans import common_tokens
from kvmesh.worker.cache.table import BlockTable, slots_to_reach
from kvmesh.worker.scheduler.sequence import BatchSeq, PrefixWait, Shortage

# Fewer shared tokens than this cost less to compute again than to wait a step for.
WORTH_WAITING = 16
# After this many fetches a sequence makes do with what is on the device.
_MOST_FETCHES = 4
# How many waiting sequences are searched for a branch point, when one starts.
_LOOKAHEAD = 64
# How many at the head of the queue have their prefixes promoted before their turn.
_PROMOTED_EARLY = 8
_NOTABLE = 1 / 16  # of a waiting sequence


class Verdict(Enum):
    STARTED = auto()
    LATER = auto()  # its prefix is on its way; those behind it may start
    NO_ROOM = auto()


def shared_prefix(first: PrefixHashes, second: PrefixHashes) -> int:
    """How many leading tokens two sequences of one cache key share."""
    if first.root != second.root:
        return 0
    blocks = range(min(len(first.blocks), len(second.blocks)))
    equal = bisect_left(blocks, True, key=lambda n: first.blocks[n] != second.blocks[n])
    start, end = equal * first.block_size, (equal + 1) * first.block_size
    return start + common_tokens(first.between(start, end), second.between(start, end))


def _reusable(seq: BatchSeq, tokens: int) -> int:
    return tokens if (limit := seq.reuse_limit) is None else min(tokens, limit)


class Admission:
    def __init__(self, cache: BlockCache, fetcher: Fetcher, meter: Meter, chunk: int) -> None:
        self.pulls: list[PrefixHashes] = []  # prompts that are being pulled from peers
        self._cache = cache
        self._fetcher = fetcher
        self._meter = meter
        self._chunk = chunk
        self.recurrent = any(rule.kind is LaneKind.STATE for rule in cache.layout.lanes)

    def try_start(
        self,
        seq: BatchSeq,
        row: int,
        prefilling: Sequence[BatchSeq],
        waiting: Sequence[BatchSeq],
        owed: Callable[[], int],
    ) -> Verdict:
        """`owed` gives the pages that those ahead of it will still take."""
        cache = self._cache
        if self._still_waits(seq):
            return Verdict.LATER
        if self._still_lacks(seq, owed):
            return Verdict.NO_ROOM
        self.unpin(seq)
        match = cache.match(seq.hashes, seq.reuse_limit)
        late = seq.wait is not None and seq.wait.late
        # A cleared sequence's fetch might save a file from the clear.
        if late or seq.fetches >= _MOST_FETCHES or seq.cleared:
            match = self._on_device(seq, match)
        seq.expected = match.matched_len
        if not late and _reusable(seq, seq.known) > match.matched_len:
            reached = self._on_its_way(seq, match, prefilling)
            if reached is not None and self._may_wait(seq, reached):
                return Verdict.LATER
            seq.awaits = None
        blocks = list(match.blocks(cache.layout))
        if not self._has_room(seq, cache.need(blocks, self._new_slots(seq, match)), owed()):
            seq.wait = seq.wait if late else None  # a wait for room is no wait for the prefix
            return Verdict.NO_ROOM
        if self._begin_pull(seq):
            return Verdict.LATER
        if missing := [(span, lane) for span, lane in blocks if not span.device[lane]]:
            self._fetch(seq, blocks, missing)
            return Verdict.LATER
        seq.pos = seq.scheduled = match.matched_len
        seq.prefilling = seq.pos < seq.known
        if seq.cached_tokens is None:
            seq.started_at = cache.clock.monotonic()
            seq.cached_tokens = min(match.matched_len, len(seq.request.prompt))
            if seq.request.cached_at_most is not None:
                seq.cached_tokens = min(seq.cached_tokens, seq.request.cached_at_most)
            self._count_hit(seq, seq.cached_tokens, pending=match.pending_logits is not None)
        seq.fetches, seq.wait, seq.promoted = 0, None, False
        seq.checkpoints = self._checkpoints(seq, match, waiting)
        resume_at = seq.request.resume_at
        seq.table = BlockTable(cache, seq.hashes, match, row, resume_at, seq.checkpoints)
        seq.table.private = seq.cleared
        for other in waiting:  # it may lease, or compute, much of what another lacks room for
            if other.lacks and shared_prefix(seq.hashes, other.hashes) > _NOTABLE * other.known:
                other.lacks = None
        return Verdict.STARTED

    def promote_early(self, waiting: Sequence[BatchSeq], running: Sequence[BatchSeq]) -> None:
        """Fetch the prefixes of sequences whose turn is near, into room that nobody ahead needs."""
        cache, layout = self._cache, self._cache.layout
        if all(seq.promoted for seq in waiting[:_PROMOTED_EARLY]):
            return
        owed = sum(self.claim(seq) for seq in running if seq.prefilling)
        ahead = [len(running) * (rule.kind is LaneKind.PAGED) for rule in layout.lanes]
        for seq in waiting[:_PROMOTED_EARLY]:
            if self._still_lacks(seq, lambda: owed, early=True):
                return
            own = slots_to_reach(layout, seq.expected, seq.known, self._chunk)
            ahead = [before + count for before, count in zip(ahead, own, strict=True)]
            if seq.promoted or seq.awaits or any(self._pulls_for(seq, seq.expected)):
                continue
            if not (seq.cleared or seq.fetches or seq.wait):
                blocks = list(cache.match(seq.hashes, seq.reuse_limit).blocks(layout))
                missing = [(span, lane) for span, lane in blocks if not span.device[lane]]
                if missing or seq.pull:
                    if not self._has_room(seq, cache.need(blocks, ahead), owed, early=True):
                        return
                    if self._begin_pull(seq):
                        continue
                if missing:
                    self._fetch(seq, blocks, missing)
            seq.promoted = True

    def claim(self, seq: BatchSeq) -> int:
        """The pages that a sequence will still take for its prompt, which is under way."""
        cache, have = self._cache, seq.expected
        if seq.table is not None:
            have = max(seq.scheduled, seq.table.writable)
        elif isinstance(seq.awaits, PrefixHashes):
            spans = filter(None, map(cache.spans.get, seq.hashes.blocks))
            here = sum(1 for span in spans if span.leases[0] and (span.device[0] or span.loading))
            have = here * cache.layout.block_size
        slots = slots_to_reach(cache.layout, min(have, seq.known), seq.known, self._chunk)
        return sum(slots[lane] * cost for lane, cost in cache.device[0].costs.items())

    def _begin_pull(self, seq: BatchSeq) -> bool:
        """A pull into a full pool would bring only a part, and the rest would be computed."""
        pull, seq.pull = seq.pull, None
        if pull is not None:
            pull()
            seq.awaits = next(self._pulls_for(seq, seq.expected), None)
        return pull is not None and seq.awaits is not None

    def unpin(self, seq: BatchSeq) -> None:
        self._cache.release_all(seq.pinned)
        seq.pinned = []

    def _still_waits(self, seq: BatchSeq) -> bool:
        """Whether the prefix that it was last found to wait for has yet to come."""
        other, reached = seq.awaits, 0
        if isinstance(other, BatchSeq):
            sealed = other.table.sealed if other.table else seq.expected
            coming = other.prefilling and other.active and not other.cleared
            coming, reached = coming and sealed < seq.expected, other.pos
        elif other is not None:
            coming = other in self.pulls
        else:
            coming = any(span.loading >> lane & 1 for span, lane in reversed(seq.pinned))
            if seq.pinned and not coming and seq.wait and not seq.wait.late:
                seq.wait = None  # it came in time, however long ago that was
        if coming and self._may_wait(seq, reached):
            return True
        seq.awaits = None
        return False

    def _has_room(self, seq: BatchSeq, need: Need, owed: int, early: bool = False) -> bool:
        lacking = self._cache.lacking(need, owed)
        # Others' leases can make a need seem larger than the pool, and those end unannounced.
        at_most = {pool: min(pages, pool.total) for pool, pages in need.items()}
        seq.lacks = Shortage(at_most, early) if lacking else None
        return seq.lacks is None

    def _still_lacks(self, seq: BatchSeq, owed: Callable[[], int], early: bool = False) -> bool:
        """Room to promote early is more than room to start, so the lack of it stops only that."""
        if (lacks := seq.lacks) is None or (lacks.early and not early):
            return False
        return self._cache.lacking(lacks.need, owed()) > 0

    def _pulls_for(self, seq: BatchSeq, matched: int) -> Iterator[PrefixHashes]:
        enough = matched + WORTH_WAITING
        return (
            pulled
            for pulled in self.pulls
            if _reusable(seq, shared_prefix(seq.hashes, pulled)) >= enough
        )

    def _may_wait(self, seq: BatchSeq, reached: int = 0) -> bool:
        """False once the prefix is late. Whenever more of it has come, the time starts anew."""
        now, wait = self._cache.clock.monotonic(), seq.wait
        if wait is None or (reached > wait.reached and not wait.late):
            wait = seq.wait = PrefixWait(reached, now + self._meter.patience(seq.known - reached))
        wait.late |= now > wait.deadline
        return not wait.late

    def _on_its_way(
        self, seq: BatchSeq, match: PrefixMatch, prefilling: Iterable[BatchSeq]
    ) -> int | None:
        """How much has come of a longer prefix that is being pulled or computed, if any is."""
        enough = match.matched_len + WORTH_WAITING
        for pulled in self._pulls_for(seq, match.matched_len):
            seq.awaits = pulled
            return 0
        for other in prefilling:
            assert other.table is not None
            shared = _reusable(seq, shared_prefix(seq.hashes, other.hashes))
            if other.cleared or shared <= max(match.matched_len, other.table.sealed):
                continue
            twins = shared == seq.known == other.known
            long = shared >= min(enough, (other.cached_tokens or 0) + WORTH_WAITING)
            if (twins or long) and (shared in other.checkpoints or not self.recurrent):
                seq.awaits, seq.expected = other, shared
                return other.pos
        return None

    def _on_device(self, seq: BatchSeq, match: PrefixMatch) -> PrefixMatch:
        layout = self._cache.layout
        while away := [span for span, lane in match.blocks(layout) if not span.device[lane]]:
            match = self._cache.match(seq.hashes, min(span.start for span in away))
        return match

    def _new_slots(self, seq: BatchSeq, match: PrefixMatch) -> list[int]:
        layout = self._cache.layout
        needed = slots_to_reach(layout, match.matched_len, seq.known, self._chunk)
        if match.kv_caches and (last := match.kv_caches[-1].span):
            for lane, rule in enumerate(layout.lanes):
                copied = rule.kind is LaneKind.STATE or match.matched_len % layout.block_size
                # The copy that the sequence goes on in can take the place of its source.
                if needed[lane] and copied and not last.leases[lane]:
                    needed[lane] -= 1
        return needed

    def _fetch(self, seq: BatchSeq, blocks: list[Block], missing: list[Block]) -> None:
        seq.pinned = blocks
        seq.fetches += 1
        seq.wait = None
        self._may_wait(seq)
        self._cache.lease_all(blocks)
        if idle := [(span, lane) for span, lane in missing if not span.loading >> lane & 1]:
            seq.fetched.append(self._fetcher.promote(idle).tokens)

    def _count_hit(self, seq: BatchSeq, tokens: int, pending: bool) -> None:
        counters, fetched = self._cache.counters, sum(seq.fetched, Counter[Source]())
        peer = min(tokens, fetched[Source.PEER])
        disk = min(tokens - peer, fetched[Source.DISK])
        host = min(tokens - peer - disk, fetched[Source.HOST])
        counters.pending_logit_hits += pending
        # A request's other choices reuse its first one, which clients are not told is a hit.
        if seq.choice == 0 and not seq.out:
            counters.peer_hit_tokens += peer
            counters.disk_hit_tokens += disk
            counters.host_hit_tokens += host
            counters.device_hit_tokens += tokens - peer - disk - host

    def _checkpoints(
        self, seq: BatchSeq, match: PrefixMatch, waiting: Sequence[BatchSeq]
    ) -> set[int]:
        """Where the prompt ends and, as a recurrent state cannot be cut, where others leave it."""
        points = {seq.known}
        if self.recurrent:
            points.add(min(seq.request.resume_at or seq.known, seq.known))
            branches = {
                _reusable(other, shared_prefix(seq.hashes, other.hashes))
                for other in waiting[:_LOOKAHEAD]
            }
            previous = seq.pos
            for branch in sorted({match.branch_len, *branches}):
                if branch >= previous + WORTH_WAITING:
                    points.add(previous := branch)
        return {point for point in points if point > seq.pos}
