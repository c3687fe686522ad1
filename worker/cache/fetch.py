"""Brings blocks to the device from the host, the disk or a peer, while the steps go on."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count

from kvmesh.cluster.cache.identity import Tier
from kvmesh.cluster.cache.key import CacheScope
from kvmesh.worker.cache.blocks import Block, BlockCache
from kvmesh.worker.cache.meter import Meter, Source
from kvmesh.worker.cache.work import BlockRef, Fetch, Lender, Report, Sweep


@dataclass(eq=False)
class Transfer:
    """Work that every rank does in the background. `then` runs once all have reported."""

    number: int
    ranks_left: int
    then: Callable[["Transfer"], None]
    started: float
    blocks: list[Block] = field(default_factory=list)  # leased until `finish`
    targets: list[int] = field(default_factory=list)
    failed: set[int] = field(default_factory=set)
    tokens: Counter[Source] = field(default_factory=Counter)


class Fetcher:
    def __init__(self, cache: BlockCache, meter: Meter) -> None:
        self._cache = cache
        self._meter = meter
        self._numbers = count()
        self._jobs: dict[int, Transfer] = {}

    def promote(self, blocks: Sequence[Block]) -> Transfer:
        """Fetch blocks from this group's lower tiers. The caller has checked for room."""
        return self._start(blocks, [span.nearest(lane) for span, lane in blocks], None, self.finish)

    def pull(
        self,
        offered: Sequence[BlockRef],
        lender: Lender,
        spare: int,
        then: Callable[[Transfer], None],
    ) -> Transfer:
        """Fetch those of a peer's blocks that are missing here, leaving `spare` slots available.

        `then` must lead to `finish`.
        """
        cache = self._cache
        room = {pool: pool.available - spare * sum(pool.costs.values()) for pool in cache.device}
        blocks, sources = [], []
        for block in offered:
            known = cache.spans.get(block.span.hash)
            pool = cache.device[block.lane]
            here = known and (known.held | known.loading) >> block.lane & 1
            if here or room[pool] < pool.costs[block.lane]:
                continue
            room[pool] -= pool.costs[block.lane]
            blocks.append((cache.spans.obtain(block.span), block.lane))
            sources.append(block)
        return self._start(blocks, sources, lender, then)

    def purge_disk(self, key: CacheScope, then: Callable[[Transfer], None]) -> None:
        self._cache.work.sweeps.append(Sweep(self._new_job(then).number, key))

    def hear(self, report: Report) -> None:
        if report.job is None:
            return
        job = self._jobs[report.job]
        job.failed.update(report.failed)
        job.ranks_left -= 1
        if not job.ranks_left:
            del self._jobs[job.number]
            job.then(job)

    def finish(self, job: Transfer, valid: bool = True) -> None:
        """Seal the blocks that arrived whole on every rank, and free the slots of the others."""
        cache = self._cache
        for index, ((span, lane), slot) in enumerate(zip(job.blocks, job.targets, strict=True)):
            span.loading &= ~(1 << lane)
            if not valid or index in job.failed:
                cache.device[lane].give_back(lane, slot)
            elif cache.install(span, lane, slot) == slot and not cache.layout.lanes[lane].heads:
                cache.work.spreads.append((lane, slot))
        cache.release_all(job.blocks)
        if job.failed or not valid:
            job.tokens.clear()
            cache.counters.failed_transfers += 1
        elif job.blocks:
            cache.counters.transfers += 1
            self._meter.fetched(job.tokens, cache.clock.monotonic() - job.started)

    def _new_job(self, then: Callable[[Transfer], None]) -> Transfer:
        cache = self._cache
        job = Transfer(next(self._numbers), cache.layout.ranks, then, cache.clock.monotonic())
        self._jobs[job.number] = job
        return job

    def _start(
        self,
        blocks: Sequence[Block],
        sources: list[BlockRef],
        lender: Lender | None,
        then: Callable[[Transfer], None],
    ) -> Transfer:
        cache, job = self._cache, self._new_job(then)
        job.blocks = list(blocks)
        for (span, lane), source in zip(blocks, sources, strict=True):
            cache.lease(span, lane)
            span.loading |= 1 << lane
            if lane == 0:
                local = Source.HOST if source.tier is Tier.HOST else Source.DISK
                job.tokens[Source.PEER if lender else local] += source.span.length
        job.targets = [cache.allocate(lane) for _, lane in blocks]
        cache.work.fetches.append(Fetch(job.number, sources, job.targets, lender))
        return job
