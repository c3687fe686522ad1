"""What rank 0's loop knows of the disk cache: the spans that are in use, not all that it holds.

A span that is only on disk enters the span table when a prompt's lookup finds it, or when it leaves
memory. It is forgotten again once enough others have followed, unless a sequence may need it.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from msgspec import structs

from kvmesh.cluster.cache.hashing import root_prefix
from kvmesh.cluster.cache.key import CacheScope
from kvmesh.worker.cache.scans import Scans
from kvmesh.worker.cache.work import Report
from kvmesh.worker.engine.messages import DiskChanged, FoundOnDisk
from kvmesh.worker.scheduler.scheduler import Scheduler

_KEPT_SPANS = 8192
_SLICE = 64
_LONGEST_DELAY = 600.0  # seconds from a look at the disk until the loop hears of it


@dataclass(eq=False)
class _Purge:
    prefix: bytes  # of roots
    ended_at: float = math.inf


class DiskView:
    def __init__(self, scheduler: Scheduler, scans: Scans) -> None:
        self._scheduler = scheduler
        self._cache = scheduler.cache
        self._scans = scans
        self._purges: list[_Purge] = []
        self._forgetting = False
        self._leased = self._needed = 0  # spans that could not be forgotten the last time

    def begin_purge(self, key: CacheScope) -> Callable[[], None]:
        """What is seen of that key's blocks is ignored, until the result is called."""
        cache, now = self._cache, self._cache.clock.monotonic
        purge = _Purge(root_prefix(cache.layout.format.fingerprint, key))
        self._purges = [old for old in self._purges if old.ended_at > now() - _LONGEST_DELAY]
        self._purges.append(purge)

        def end() -> None:
            purge.ended_at = now()

        return end

    def hear(self, rank: int, report: Report) -> None:
        if report.found and (purged := self._purged_since(math.inf)):
            found = [each for each in report.found if not each[0].root.startswith(purged)]
            report = structs.replace(report, found=found)
        self._cache.disk.hear(rank, report)

    def recall(self, found: FoundOnDisk) -> None:
        spans, purged = self._cache.spans, self._purged_since(found.asked_at)
        for info, lanes in found.spans:
            if lanes and not info.root.startswith(purged):
                span = spans.obtain(info)
                self._cache.disk.mark(span, span.disk | lanes)

    def follow(self, changed: DiskChanged) -> None:
        cache, purged = self._cache, self._purged_since(changed.asked_at)
        cache.disk.blocks = changed.spans
        for spans in cache.spans.slices() if changed.anew else ():
            for span in spans:
                cache.disk.mark(span, 0)
        for span_hash, lanes in changed.lanes.items():
            if (known := cache.spans.get(span_hash)) and not known.root.startswith(purged):
                cache.disk.mark(known, lanes)

    def trim(self) -> None:
        """Begin to forget the spans that have been only on disk for longest, if there are many."""
        busy = self._scheduler.waiting or self._scheduler.running
        most = _KEPT_SPANS + self._leased + (self._needed if busy else 0)
        if len(self._cache.spans.resting) > most and not self._forgetting:
            self._forgetting, self._leased, self._needed = True, 0, 0
            self._scans.start(self._forget())

    def _forget(self) -> Iterator[None]:
        spans, scheduler = self._cache.spans, self._scheduler
        oldest = list(spans.resting.values())[: -_KEPT_SPANS * 3 // 4]
        needed: set[bytes] = set()
        seen: set[int] = set()
        for first in range(0, len(oldest), _SLICE):
            seqs = (*scheduler.waiting, *scheduler.running)
            while seq := next((seq for seq in seqs if seq.seq_id not in seen), None):
                seen.add(seq.seq_id)
                needed.update(seq.hashes.blocks)
                if seq.table is None:  # its match may end in a span that is not one of its blocks
                    last = self._cache.match(seq.hashes, seq.reuse_limit).kv_caches[-1:]
                    needed.update(each.span.hash for each in last if each.span)
                yield
                seqs = (*scheduler.waiting, *scheduler.running)
            for span in oldest[first : first + _SLICE]:
                if span.hash in needed:
                    self._needed += 1
                elif any(span.leases):
                    self._leased += 1
                elif spans.resting.get(span.hash) is span:
                    self._cache.disk.mark(span, 0)
            yield
        self._forgetting = False

    def _purged_since(self, time: float) -> tuple[bytes, ...]:
        return tuple(purge.prefix for purge in self._purges if purge.ended_at >= time)
