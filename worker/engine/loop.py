"""Rank 0's loop: take what has arrived, schedule, forward, sample, collect, commit, publish.

The scheduler and the cache belong to this one thread. Other threads send it messages, except to
lease blocks for a peer, which cannot wait for a step to end and is done under `cache_lock`.
"""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from kvmesh.cluster.protocol.messages import Recall
from kvmesh.worker.cache.scans import Scans
from kvmesh.worker.engine.disk_view import DiskView
from kvmesh.worker.engine.gateways import Gateways
from kvmesh.worker.engine.messages import (
    BeginDrain,
    DiskChanged,
    FromGateway,
    FromRank,
    GiveBackStreams,
    HaveParted,
    IsIdle,
    IsSaved,
    IsUnneeded,
)
from kvmesh.worker.inbox import Inbox
from kvmesh.worker.scheduler.plan import StepPlan, StepResult
from kvmesh.worker.scheduler.scheduler import Scheduler
from kvmesh.worker.transfer.peers.handler import PeerHandler

# No message says that a waiting sequence's grammar is built, or that its prefix is late.
_WAITING_POLL_SECONDS = 0.005


class StepRunner(Protocol):
    """An executor, or the simulator's model of one. Its tickets mean nothing to the loop."""

    def forward(self, plan: StepPlan) -> Any: ...

    def sample(self, ticket: Any) -> None: ...

    def collect(self, ticket: Any) -> StepResult: ...

    def progress(self) -> int: ...


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        executor: StepRunner,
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
        self._in_flight: deque[object] = deque()
        self._turns = 0
        self._asleep = True

    def run(self) -> None:
        """Until the inbox is closed."""
        depth, busy = self._scheduler.limits.depth, False
        while not self._inbox.closed:
            plan = self.launch(self._receive(busy))
            busy = bool(self._in_flight or self._scans)
            if self._in_flight and (not plan or len(self._in_flight) == depth):
                self.commit()

    def launch(self, messages: Iterable[object]) -> StepPlan | None:
        """The first half of a turn. It returns the step that it has begun, if any."""
        with self._cache_lock:
            for message in messages:
                self._handle(message)
            self._disk.trim()
            self._scans.advance()
            plan = self._scheduler.schedule()
            # A prefill takes long, and the router should know of it meanwhile.
            if plan is None or plan.decodes < len(plan.inputs):
                self._gateways.publish(busy=bool(plan or self._in_flight or self._scans))
        if plan is not None:
            self._broadcast(plan)
            ticket = self._executor.forward(plan)
            self._executor.sample(ticket)
            self._in_flight.append(ticket)
        return plan

    def commit(self) -> None:
        """The second half, for the oldest step in flight."""
        result = self._executor.collect(self._in_flight.popleft())
        with self._cache_lock:
            self._scheduler.commit(result)
            self._gateways.publish(busy=True)

    def progress(self) -> int | None:
        """A count that rises while the loop gets on, or None while it sleeps. For any thread."""
        return None if self._asleep else self._turns + self._executor.progress()

    def _commit_all(self) -> None:
        """Before streams are given back, or a recurrent state would be past where they resume."""
        while self._in_flight:
            self.commit()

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
                if isinstance(message.message, Recall):
                    self._commit_all()
                if message.found is not None:
                    self._disk.recall(message.found)
                self._gateways.handle(message.connection, message.message)
            case FromRank():
                self._disk.hear(message.rank, message.report)
                scheduler.hear(message.report)
                if message.report.adapter:  # a sequence may have ended, and must not be given back
                    self._gateways.publish(busy=True)
            case DiskChanged():
                self._disk.follow(message)
            case BeginDrain():
                self._gateways.begin_drain()
                message.reply.set_result(None)
            case GiveBackStreams():
                self._commit_all()
                self._gateways.give_back()
                message.reply.set_result(None)
            case IsIdle():
                message.reply.set_result(not (scheduler.running or scheduler.waiting))
            case IsUnneeded():
                message.reply.set_result(self._gateways.unneeded and not self._in_flight)
            case HaveParted():
                message.reply.set_result(self._gateways.parted)
            case IsSaved():
                message.reply.set_result(scheduler.cache.disk.settled and not self._in_flight)
            case _:
                self._peers.handle(message)
