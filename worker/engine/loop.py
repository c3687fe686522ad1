"""Rank 0's loop: take what has arrived, schedule, forward, sample, collect, commit, publish.

The scheduler and the cache belong to this one thread. Other threads send it messages, except to
lease blocks for a peer, which cannot wait for a step to end and is done under `cache_lock`.
"""

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager

from kvmesh.worker.cache.scans import Scans
from kvmesh.worker.engine.disk_view import DiskView
from kvmesh.worker.engine.gateways import Gateways
from kvmesh.worker.engine.messages import (
    BeginDrain,
    DiskChanged,
    FromGateway,
    FromRank,
    GiveBackStreams,
    IsIdle,
    IsSaved,
)
from kvmesh.worker.executor.executor import Executor, Ticket
from kvmesh.worker.executor.stages import Deferred
from kvmesh.worker.inbox import Inbox
from kvmesh.worker.scheduler.plan import StepPlan
from kvmesh.worker.scheduler.scheduler import Scheduler
from kvmesh.worker.transfer.peers.handler import PeerHandler

# No message says that a waiting sequence's grammar is built, or that its prefix is late.
_WAITING_POLL_SECONDS = 0.005


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor | Deferred,
        broadcast: Callable[[StepPlan], None],
        inbox: Inbox,
        gateways: Gateways,
        peers: PeerHandler,
        disk: DiskView,
        scans: Scans,
        cache_lock: AbstractContextManager[object],
    ) -> None:
        """`broadcast` sends a plan to the other ranks. `cache_lock` is reentrant."""
        self._scheduler = scheduler
        self._executor = executor
        self._broadcast = broadcast
        self._inbox = inbox
        self._gateways = gateways
        self._peers = peers
        self._disk = disk
        self._scans = scans
        self._cache_lock = cache_lock
        self._in_flight: deque[Ticket] = deque()
        self._turns = 0
        self._asleep = True

    def run(self) -> None:
        """Until the inbox is closed."""
        scheduler, executor, busy = self._scheduler, self._executor, False
        while not self._inbox.closed:
            messages = self._receive(busy)
            with self._cache_lock:
                for message in messages:
                    self._handle(message)
                self._disk.trim()
                self._scans.advance()
                plan = scheduler.schedule()
                busy = bool(plan or self._in_flight or self._scans)
                # A prefill takes long, and the router should know of it meanwhile.
                if plan is None or plan.decodes < len(plan.inputs):
                    self._gateways.publish(busy)
            if plan is not None:
                self._broadcast(plan)
                ticket = executor.forward(plan)
                executor.sample(ticket)
                self._in_flight.append(ticket)
            if self._in_flight and (not plan or len(self._in_flight) == scheduler.limits.depth):
                self._commit()

    def progress(self) -> int | None:
        """A count that rises while the loop gets on, or None while it sleeps. For any thread."""
        return None if self._asleep else self._turns + self._executor.progress()

    def _commit(self) -> None:
        result = self._executor.collect(self._in_flight.popleft())
        with self._cache_lock:
            self._scheduler.commit(result)
            self._gateways.publish(busy=True)

    def _receive(self, busy: bool) -> list[object]:
        self._turns += 1
        if busy:
            return self._inbox.take(0)
        self._asleep = True
        messages = self._inbox.take(_WAITING_POLL_SECONDS if self._scheduler.waiting else None)
        self._asleep = False
        return messages

    def _handle(self, message: object) -> None:
        scheduler = self._scheduler
        match message:
            case FromGateway():
                if message.found is not None:
                    self._disk.recall(message.found)
                self._gateways.handle(message.connection, message.message)
            case FromRank():
                self._disk.hear(message.rank, message.report)
                scheduler.fetcher.hear(message.report)
            case DiskChanged():
                self._disk.follow(message)
            case BeginDrain():
                self._gateways.begin_drain()
                message.reply.set_result(None)
            case GiveBackStreams():
                while self._in_flight:  # or a recurrent state would be past where they resume
                    self._commit()
                self._gateways.give_back()
                message.reply.set_result(None)
            case IsIdle():
                message.reply.set_result(not (scheduler.running or scheduler.waiting))
            case IsSaved():
                message.reply.set_result(scheduler.cache.disk.settled and not self._in_flight)
            case _:
                self._peers.handle(message)
