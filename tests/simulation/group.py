"""A group's real loop, scheduler, cache, loans and hand-offs, over symbols in place of tensors."""

from concurrent.futures import Future
from contextlib import nullcontext
from functools import partial

from msgspec.structs import replace

from kvmesh.cluster.cache.identity import Tier
from kvmesh.cluster.model_files.served_model import ServedModel
from kvmesh.cluster.protocol.messages import (
    HEARTBEAT_SECONDS,
    GroupInfo,
    Heartbeat,
    Hello,
    RankInfo,
)
from kvmesh.worker.cache.scans import Scans
from kvmesh.worker.cache.work import Report, milestone
from kvmesh.worker.engine.disk_view import DiskView
from kvmesh.worker.engine.gateways import Gateways
from kvmesh.worker.engine.handover import Handover
from kvmesh.worker.engine.loop import Engine
from kvmesh.worker.engine.messages import FromGateway, FromRank
from kvmesh.worker.engine.validation import problem_with
from kvmesh.worker.transfer.peers.borrowing import Borrowing
from kvmesh.worker.transfer.peers.handler import PeerHandler
from kvmesh.worker.transfer.peers.lending import Lending
from kvmesh.worker.transfer.peers.protocol import decode_request
from tests.simulation.processes import Inbox, Process, sleep, wait
from tests.support.symbolic import SymbolicGroup

_MODEL = ServedModel("simulated", "weights")
_VOCABULARY = 2**20


class Group(Process):
    """To its loop it is the executor, and to its pulls `Peers`."""

    def __init__(self, name, network, chance, step_seconds, **shape):
        super().__init__()
        self.id, self._network, self._chance, self._seconds = name, network, chance, step_seconds
        self.core = core = SymbolicGroup(seed=chance.random(), **shape)
        self.device, core.device.pull = core.device, self._pull
        scheduler, cache, self._inbox = core.scheduler, core.cache, Inbox()
        scans, borrowing = Scans(cache.clock), Borrowing(cache, self._inbox, self)
        disk, self._peers = DiskView(scheduler, scans), PeerHandler(scheduler, scans, borrowing)
        limits, lock = scheduler.limits, nullcontext()
        check = partial(
            problem_with, context=limits.max_model_len, vocab_size=_VOCABULARY, adapters=True
        )
        self._gateways = gateways = Gateways(scheduler, scans, disk, self._peers, check)
        lending = Lending(scheduler, self._inbox, lock)
        self.handover = Handover(name, cache, self._inbox, borrowing, lending, lambda *_: None)
        parts = self._inbox, gateways, self._peers, disk, scans, lock
        self._reached, self._busy_until, self._connections = -1, 0.0, []
        self.info = GroupInfo(
            *(name, name, 0, "", _MODEL, core.layout, (RankInfo(0, 0, "", ()),), _VOCABULARY),
            *(limits.max_model_len, limits.max_model_len, 0, limits.max_seqs, "", "", ""),
            adapter_slots=limits.adapter_slots,
            adapter_rank=1,
        )
        network.groups[name] = self
        self.spawn(Engine(scheduler, self, lambda plan: None, *parts).run)
        self._beat()

    def kill(self):
        self.alive = False
        for connection in self._network.connections:
            if connection.group is self:
                connection.reset()

    def deliver(self, connection, message):
        if isinstance(message, Hello):
            self._connections.append(connection)
        if connection in self._connections:
            self._inbox.put(FromGateway(connection, message))
            if message is None:
                self._connections.remove(connection)

    @staticmethod
    def without_events(update):
        return replace(update, first_event=update.first_event + len(update.events), events=[])

    def audit(self):
        """Raises unless nothing is in use, or kept for anybody."""
        assert self._gateways.unneeded and not self._peers.intakes.expected
        assert not self.core.scheduler.admission.pulls
        self.core.audit_at_rest()

    def forward(self, plan):
        result, _ = self.device.run_plan(plan)
        self._reached = milestone(plan.number, computed=True)
        for action in self.device.take_background():
            self.later(self._chance.uniform(0.001, 0.1), self._finish, action)
        tokens = sum(len(step.input_ids) for step in plan.inputs)
        self._busy_until = max(self._busy_until, self.loop.time()) + self._seconds(tokens)
        return result, self._busy_until

    def sample(self, ticket):
        pass

    def collect(self, ticket):
        sleep(max(0.0, ticket[1] - self.loop.time()))
        return ticket[0]

    def call(self, peer, request, timeout):
        network, other, answer = self._network, self._network.groups[peer], Future()

        def serve():
            reply = other.handover.answer(decode_request(request))
            if not network.happens(0.03):
                self.later(network.delay(peer, self.id), answer.set_result, reply)

        if not other.alive:
            raise ConnectionError
        if not network.happens(0.03):
            other.spawn(serve, delay=network.delay(self.id, peer))
        if not wait(answer, timeout):
            raise TimeoutError
        return answer.result()

    def _finish(self, action):
        if (report := action()) is not None:
            self._inbox.put(FromRank(0, report))

    def _pull(self, fetch):
        self.spawn(self._read, fetch, self.loop.time() + fetch.lender.timeout)

    def _read(self, fetch, deadline):
        """It takes whatever the peer's slots hold by then, as a transport does."""
        network, other = self._network, self._network.groups[fetch.lender.group]
        slow = network.happens(0.1) * self._chance.uniform(0, 1.2 * fetch.lender.timeout)
        sleep(min(network.delay(self.id, other.id) + slow, max(0, deadline - self.loop.time())))
        while (
            other.alive and other._reached < fetch.lender.milestone and self.loop.time() < deadline
        ):
            sleep(0.05)
        report, whole = Report(job=fetch.job), other.alive and self.loop.time() < deadline
        for index, (block, target) in enumerate(zip(fetch.blocks, fetch.targets, strict=True)):
            if whole and not network.happens(0.02):
                held = other.device.memory[block.tier].get((block.lane, block.slot), {})
                self.device.memory[Tier.DEVICE][block.lane, target] = dict(held)
            else:
                report.failed.append(index)
        self._inbox.put(FromRank(0, report))

    def _beat(self):
        for connection in self._connections:
            connection.send(Heartbeat(self.loop.time()))
        self.later(HEARTBEAT_SECONDS, self._beat)
