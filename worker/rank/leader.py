"""What only rank 0 has: the block cache, the scheduler, the loop and the gateways' streams."""

import secrets
import threading
from collections.abc import Sequence
from functools import partial

from kvmesh.cluster.protocol.messages import ListDisk, ToGroup
from kvmesh.worker.cache.blocks import BlockCache
from kvmesh.worker.cache.meter import Meter
from kvmesh.worker.cache.scans import Scans
from kvmesh.worker.distributed.placement import Peers, RankPlacement
from kvmesh.worker.engine.disk_feed import DiskFeed
from kvmesh.worker.engine.disk_view import DiskView
from kvmesh.worker.engine.gateways import Gateways
from kvmesh.worker.engine.handover import Handover
from kvmesh.worker.engine.lookups import Lookups
from kvmesh.worker.engine.loop import Engine
from kvmesh.worker.engine.messages import FromGateway
from kvmesh.worker.engine.stream import Connection, StreamServer
from kvmesh.worker.engine.validation import problem_with
from kvmesh.worker.executor.executor import Executor
from kvmesh.worker.executor.stages import Deferred
from kvmesh.worker.inbox import Inbox
from kvmesh.worker.rank.assembly import Assembly
from kvmesh.worker.rank.control import FollowerLinks
from kvmesh.worker.rank.expert_load import ExpertLoad
from kvmesh.worker.scheduler.scheduler import Scheduler
from kvmesh.worker.speculative.pace import Pace
from kvmesh.worker.speculative.speculator import Speculator, proposers_for
from kvmesh.worker.transfer.peers.borrowing import Borrowing
from kvmesh.worker.transfer.peers.handler import PeerHandler
from kvmesh.worker.transfer.peers.lending import Lending
from kvmesh.worker.transfer.tiers.disk.catalog import Catalog

_SAVE_BYTES_IN_FLIGHT = 2**26
_MOST_SAVES_IN_FLIGHT = 256


class Leader:
    def __init__(
        self,
        parts: Assembly,
        placement: RankPlacement,
        executor: Executor,
        followers: FollowerLinks,
        peers: Peers,
        inbox: Inbox,
        catalog: Catalog | None,
    ) -> None:
        saves = min(max(2, _SAVE_BYTES_IN_FLIGHT // parts.block_bytes), _MOST_SAVES_IN_FLIGHT)
        late, drafting = range(0), None
        if speculation := parts.speculation:
            proposers, pace = proposers_for(speculation.method), Pace(placement.device)
            drafting = Speculator(proposers, speculation.most_tokens, pace)
            if speculation.method == "draft_model":
                late = range(speculation.first_lane, len(parts.model.lanes))
        pools = parts.device_pool, parts.host_pool
        cache = BlockCache(parts.layout, *pools, saves * bool(catalog), late_lanes=late)
        meter = Meter(cache.clock, parts.warm_up)
        scheduler = Scheduler(cache, parts.limits, executor.add, drafting, meter)
        scans, lock = Scans(cache.clock), threading.RLock()
        borrowing, lending = Borrowing(cache, inbox, peers), Lending(scheduler, inbox, lock)
        handler = PeerHandler(scheduler, scans, borrowing)
        self.inbox = inbox
        self._disk, self._lock = DiskView(scheduler, scans), lock
        self._lookups = Lookups(catalog, cache, inbox) if catalog else None
        self._feed = DiskFeed(catalog, cache, inbox) if catalog else None
        check = partial(
            problem_with,
            context=parts.limits.max_model_len,
            vocab_size=parts.model.vocab_size,
            adapters=bool(parts.limits.adapter_slots),
        )
        self.gateways = Gateways(scheduler, scans, self._disk, handler, check)
        self.engine = Engine(
            scheduler,
            Deferred(executor) if parts.layout.cuts and placement.device == "cpu" else executor,
            followers.send,
            inbox,
            self.gateways,
            handler,
            self._disk,
            scans,
            lock,
        )
        self.handover = Handover(placement.group_id, cache, inbox, borrowing, lending, self._recall)
        self.secret = secrets.token_hex(32)
        self.experts = ExpertLoad()
        self.stream = StreamServer(
            placement.host, self.secret, parts.files.text, self._deliver, self.experts.latest
        )

    def close(self) -> None:
        for part in (self.stream, self._lookups, self._feed):
            if part is not None:
                part.close()

    def _deliver(self, connection: Connection, message: ToGroup | None) -> None:
        if self._feed is not None and isinstance(message, ListDisk):
            self._feed.answer(connection, message)
        else:
            (self._lookups or self.inbox).put(FromGateway(connection, message))

    def _recall(self, root: bytes, tokens: Sequence[int]) -> None:
        """For a peer's loan, which does not wait for the loop."""
        if self._lookups is not None:
            found = self._lookups.find(root, [tokens])
            with self._lock:
                self._disk.recall(found)
