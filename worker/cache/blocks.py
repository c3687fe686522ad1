"""The group's block cache: hands out device slots, and keeps sealed spans for as long as it can.

A block that leaves the device moves to the host, and a hit moves it back, so the two tiers add up.
The disk is written in the background beside them. The ranks do the copying that `work` lists.
"""

from collections.abc import Iterable, Iterator, Sequence

from kvmesh.cluster.cache.layout import CacheLayout
from kvmesh.cluster.clock import SYSTEM_CLOCK, Clock
from kvmesh.cluster.protocol.messages import BlockCounts, Counters
from kvmesh.worker.cache.match import Matcher
from kvmesh.worker.cache.pool import SlotPool, pools_by_lane
from kvmesh.worker.cache.sizing import PoolSize
from kvmesh.worker.cache.spans import Span, SpanTable
from kvmesh.worker.cache.tenancy import Tenancy
from kvmesh.worker.cache.victims import Block as Block
from kvmesh.worker.cache.work import CacheWork, Demote, Remap
from kvmesh.worker.cache.writeback import WriteBack

Need = dict[SlotPool, int]  # pages

_TAIL_SHARE = 1 / 8  # of the prefix before it


class BlockCache:
    def __init__(
        self,
        layout: CacheLayout,
        device: PoolSize,
        host: PoolSize,
        saves_in_flight: int = 0,
        clock: Clock = SYSTEM_CLOCK,
        late_lanes: range = range(0),
    ) -> None:
        """With `saves_in_flight` 0 nothing is written to disk. `late_lanes` are a draft model's."""
        self.layout = layout
        self.late_lanes = late_lanes
        self.clock = clock
        self.spare_pages = 0  # that hold the states after drafts in flight
        self.counters = Counters()
        self.clears = 0  # rises when a clear begins, and when it ends
        self.clearing: tuple[bytes, ...] = ()  # the prefixes of the clears under way
        self.work = CacheWork()
        self.spans = SpanTable(len(layout.lanes))
        self.match = Matcher(layout, self.spans).match
        self._sizes = device, host
        resumes_anywhere = not any(rule.forgets for rule in layout.lanes)
        self.tenancy = Tenancy()
        self.device = pools_by_lane(device, resumes_anywhere, self.tenancy)
        self.host = pools_by_lane(host, resumes_anywhere, self.tenancy)
        self.disk = WriteBack(layout, self.spans, saves_in_flight)

    def take_work(self) -> CacheWork:
        work, self.work = self.work, CacheWork()
        work.exports += self.disk.next_saves()
        return work

    def counts(self) -> BlockCounts:
        """Each is its share of the pool's pages, in blocks."""
        pool, total = self.device[0], self._sizes[0].blocks
        free, available = (pages * total // pool.total for pages in (pool.free, pool.available))
        return BlockCounts(total, free, available - free, total - available)

    @property
    def host_tokens(self) -> int:
        return self._sizes[1].blocks * self.layout.block_size

    def tokens_in(self, pages: int) -> int:
        """About how many tokens that much of the device pool holds."""
        return pages * self._sizes[0].blocks * self.layout.block_size // self.device[0].total

    def host_blocks(self) -> int:
        pool, total = self.host[0], self._sizes[1].blocks
        return total - pool.free * total // pool.total if total else 0

    def lease(self, span: Span, lane: int) -> None:
        if not span.leases[lane]:
            for pool in self._pools_of(span, lane):
                pool.cached.discard(span, lane)
        span.leases[lane] += 1

    def lease_all(self, blocks: Iterable[Block]) -> None:
        for span, lane in blocks:
            self.lease(span, lane)

    def release(self, span: Span, lane: int) -> None:
        assert span.leases[lane] > 0
        span.leases[lane] -= 1
        if span.leases[lane]:
            return
        if not span.listed:
            self._free(span, lane)
            return
        if span.device[lane] and span.host[lane]:
            self.host[lane].give_back(lane, span.host[lane])
            span.host[lane] = 0
            self.spans.changed(span)
        for pool in self._pools_of(span, lane):
            pool.cached.add(span, lane)
        self.spans.forget_if_empty(span)

    def release_all(self, blocks: Sequence[Block]) -> None:
        """Later spans first, since they should be evicted first."""
        for span, lane in reversed(blocks):
            self.release(span, lane)

    def need(self, blocks: Iterable[Block], extra: Sequence[int]) -> Need:
        """What the device must have available to lease these blocks, and `extra` slots by lane."""
        slots = list(extra)
        for span, lane in blocks:
            slots[lane] += not (span.device[lane] and span.leases[lane])
        need = dict.fromkeys(self.device, 0)
        for lane, pool in enumerate(self.device):
            need[pool] += slots[lane] * pool.costs[lane]
        return need

    def lacking(self, need: Need, owed: int) -> int:
        """The pages that are missing for `need`, when others are `owed` some of the main pool's."""
        main = self.device[0]
        return max(0, *(n + owed * (pool is main) - pool.available for pool, n in need.items()))

    def allocate(self, lane: int) -> int:
        """A device slot for the caller alone. The caller has checked that one is available."""
        pool = self.device[lane]
        while not pool.has_free(lane):
            for victim in pool.cached.pop():
                self._evict(*victim)
        slot, remapped = pool.take(lane)
        if remapped and len(pool.costs) > 1:  # a lane that is alone has its pages in order
            self.work.copies.append(Remap(lane, slot, pool.pages[lane][slot]))
        return slot

    def install(self, span: Span, lane: int, slot: int) -> int:
        """Give a leased span a written slot, or free it if the span has one. Returns the span's."""
        assert span.leases[lane]
        if span.device[lane]:
            self.device[lane].give_back(lane, slot)
        else:
            span.device[lane] = slot
            self.spans.changed(span)
        self.disk.want(span, lane)
        return span.device[lane]

    def mark_spare(self, hashes: Iterable[bytes], spare: bool) -> None:
        """A conversation that has moved leaves a short tail here, which must not keep the rest."""
        spans = [*filter(None, map(self.spans.get, hashes))]
        for span in spans:
            span.copied = spare
            self._rank_anew(span)
        parents = {span.parent for span in spans}
        for end in [span for span in spans if spare and span.hash not in parents]:
            for span in self.spans.short_tails(end, int(_TAIL_SHARE * end.end)):
                if not any(span.leases):
                    span.left_after = span.last_used
                    self._rank_anew(span)

    def mark_awaited(self, span: Span, awaited: bool) -> None:
        """A span is never evicted before one that continues it, so this keeps a whole prefix."""
        span.awaited += 1 if awaited else -1
        self._rank_anew(span)

    def _rank_anew(self, span: Span) -> None:
        for lane, leases in enumerate(span.leases):
            for pool in () if leases else self._pools_of(span, lane):
                pool.cached.add(span, lane)

    def mark_passed(self, span: Span, lane: int, passed: bool) -> None:
        if bool(span.passed >> lane & 1) != passed:
            span.passed ^= 1 << lane
            for pool in () if span.leases[lane] else self._pools_of(span, lane):
                pool.cached.discard(span, lane)
                pool.cached.add(span, lane)

    def clear(self, prefix: bytes) -> Iterator[int]:
        """Drop the spans whose roots begin so. A scan, which yields how many each slice dropped.

        Until it ends, the caller adds no span under those roots. A leased one goes with its lease.
        """
        self.clears += 1
        self.clearing += (prefix,)
        return self._clear(prefix)

    def _clear(self, prefix: bytes) -> Iterator[int]:
        for spans in self.spans.slices():
            doomed = [span for span in spans if span.root.startswith(prefix)]
            for span in doomed:
                self._drop(span)
            yield len(doomed)
        place = self.clearing.index(prefix)
        self.clearing = self.clearing[:place] + self.clearing[place + 1 :]
        self.clears += 1

    def _drop(self, span: Span) -> None:
        self.disk.forget(span)
        self.spans.unlist(span)
        for lane, leases in enumerate(span.leases):
            if not leases:
                for pool in self._pools_of(span, lane):
                    pool.cached.discard(span, lane)
                self._free(span, lane)

    def _free(self, span: Span, lane: int) -> None:
        for pools, slots in ((self.device, span.device), (self.host, span.host)):
            if slots[lane]:
                pools[lane].give_back(lane, slots[lane])
                slots[lane] = 0

    def _pools_of(self, span: Span, lane: int) -> tuple[SlotPool, ...]:
        """The pool that may evict this block when it is not leased; none if it is only on disk."""
        if span.device[lane]:
            return (self.device[lane],)
        return (self.host[lane],) if span.host[lane] else ()

    def _evict(self, span: Span, lane: int) -> None:
        host = self.host[lane]
        if host.has_available(lane):
            while not host.has_free(lane):
                for victim in host.cached.pop():
                    self._leave_memory(*victim)
            slot = span.host[lane] = host.take(lane)[0]
            pages = host.pages[lane][slot]
            self.work.exports.append(Demote(lane, span.device[lane], slot, span.hash, pages))
            self.device[lane].give_back(lane, span.device[lane])
            span.device[lane] = 0
            host.cached.add(span, lane)
            self.spans.changed(span)
        else:
            self._leave_memory(span, lane)
        self.counters.evictions += lane == 0

    def _leave_memory(self, span: Span, lane: int) -> None:
        self.work.exports += self.disk.last_chance(span, lane)
        pools, slots = (self.device, span.device) if span.device[lane] else (self.host, span.host)
        pools[lane].give_back(lane, slots[lane])
        slots[lane] = 0
        self.spans.changed(span)
