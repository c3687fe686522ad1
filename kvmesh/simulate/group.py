"""A simulated group: the product's loop, scheduler and block cache, around a modelled device."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from functools import partial
from typing import cast

from kvmesh.cluster.cache.hashing import PrefixHashes
from kvmesh.cluster.cache.layout import CacheLayout
from kvmesh.cluster.protocol.messages import Copies, Hello, ToGateway, ToGroup
from kvmesh.simulate.device import Decoded, Device, samplers
from kvmesh.simulate.scenario import Scenario
from kvmesh.simulate.timeline import Timeline
from kvmesh.worker.cache.blocks import BlockCache
from kvmesh.worker.cache.fetch import Transfer
from kvmesh.worker.cache.meter import Source
from kvmesh.worker.cache.scans import Scans
from kvmesh.worker.cache.sizing import PoolSize
from kvmesh.worker.cache.work import Fetch, Lender, Report
from kvmesh.worker.engine.disk_view import DiskView
from kvmesh.worker.engine.gateways import Gateways
from kvmesh.worker.engine.loop import Engine
from kvmesh.worker.engine.messages import FromGateway, FromRank
from kvmesh.worker.engine.stream import Connection
from kvmesh.worker.inbox import Inbox
from kvmesh.worker.scheduler.limits import Limits
from kvmesh.worker.scheduler.scheduler import Scheduler
from kvmesh.worker.transfer.peers.handler import PeerHandler
from kvmesh.worker.transfer.peers.lending import lendable
from kvmesh.worker.transfer.peers.messages import BeginPull, FinishPull, Release
from kvmesh.worker.transfer.peers.protocol import Borrow

_POLL_SECONDS = 1.0  # of a group that has nothing to do but wait


class _ToGateway:
    def __init__(self, send: Callable[[ToGateway], None]) -> None:
        self.send = send


class SimulatedGroup:
    """To the gateway it is a `Link`, and to its own loop a `Puller`."""

    silence = 0.0

    def __init__(
        self,
        scenario: Scenario,
        layout: CacheLayout,
        timeline: Timeline,
        decoded: Decoded,
        peers: Mapping[str, "SimulatedGroup"],
        tell: Callable[[ToGateway], None],
    ) -> None:
        size = layout.block_size
        blocks, host = (n // size for n in (scenario.device_tokens, scenario.host_tokens))
        pools = PoolSize((1,), blocks, blocks), PoolSize((1,), host, host)
        self.cache = cache = BlockCache(layout, *pools, clock=timeline)
        self.limits = Limits(blocks * size, scenario.max_num_seqs, scenario.max_num_batched_tokens)
        self._device = device = Device(scenario, timeline, decoded, self._fetched_at)
        scheduler = Scheduler(cache, self.limits, samplers, device, device.meter)
        self._scheduler = device.scheduler = scheduler
        scans = Scans(timeline)
        disk, handler = DiskView(scheduler, scans), PeerHandler(scheduler, scans, self)
        gateways = Gateways(scheduler, scans, disk, handler, lambda request, outputs: None)
        self._engine = Engine(
            scheduler, self._device, _ignore, Inbox(), gateways, handler, disk, scans, nullcontext()
        )
        self._timeline, self._peers = timeline, peers
        self._connection = cast(Connection, _ToGateway(tell))
        self._messages: list[object] = []
        self._stepping = False
        self._wake_at = math.inf
        self.send(Hello("", 0))

    def send(self, message: ToGroup) -> None:
        self._put(FromGateway(self._connection, message), wake=not isinstance(message, Copies))

    def begin_pull(
        self, peer: str, borrow: Borrow, gained: list[Counter[Source]], afterwards: Sequence[object]
    ) -> None:
        lender = self._peers[peer]
        prompt = PrefixHashes(borrow.root, borrow.tokens, self.cache.layout.block_size)
        blocks = lendable(lender.cache, borrow, prompt)
        lender.cache.lease_all(blocks)

        def arrived(reply: Future[Transfer]) -> None:
            lender._put(Release(blocks), wake=bool(lender._scheduler.waiting))
            for message in (FinishPull(reply.result(), True, gained), *afterwards):
                self._put(message)

        places = [span.nearest(lane) for span, lane in blocks]
        source = Lender(peer, 1, 0, math.inf)
        begin = BeginPull(places, source, self.cache.clears, bool(borrow.tokens))
        begin.reply.add_done_callback(arrived)
        self._put(begin)

    def _fetched_at(self, moment: float, fetch: Fetch) -> None:
        self._timeline.at(moment, partial(self._put, FromRank(0, Report(fetch.job))))

    def _put(self, message: object, wake: bool = True) -> None:
        self._messages.append(message)
        if wake and self._stepping:
            self._device.stop_by(self._timeline.now)
            self._wake(self._device.ends_at)
        elif wake:
            self._wake(self._timeline.now)

    def _wake(self, moment: float) -> None:
        if moment < self._wake_at:
            self._wake_at = moment
            self._timeline.at(moment, self._turn)

    def _turn(self) -> None:
        now = self._timeline.now
        if now != self._wake_at:
            return  # it was woken sooner
        self._wake_at = math.inf
        if self._stepping:
            self._stepping = False
            self._engine.commit()
        plan = self._engine.launch(self._take())
        until = now if self._messages else self._next_timer(now)
        if plan is not None:
            self._device.run_on(plan, until)
            self._stepping, self._wake_at = True, math.inf
            self._wake(self._device.ends_at)
        elif self._messages or self._scheduler.waiting:
            self._wake(min(until, now + _POLL_SECONDS))

    def _take(self) -> Iterator[object]:
        """With those that come of handling them, which another thread would send meanwhile."""
        while self._messages:
            messages, self._messages = self._messages, []
            yield from messages

    def _next_timer(self, now: float) -> float:
        """When time alone changes what the scheduler would do."""
        dues = filter(None, (seq.due for seq in self._scheduler.waiting))
        moments = (moment for due in dues for moment in (due.urgent_at, due.last_resort))
        return min((moment for moment in moments if moment > now), default=math.inf)


def _ignore(plan: object) -> None:
    pass
