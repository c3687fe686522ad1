"""The group's side of its talk with the gateways: requests in, tokens and block events out."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from msgspec import Raw, msgpack, structs

from kvmesh.cluster.protocol.messages import (
    Cancel,
    Clear,
    Cleared,
    Copies,
    Expect,
    GroupState,
    Hello,
    Load,
    Parting,
    Recall,
    Sealed,
    Snapshot,
    SpanRecord,
    Submit,
    ToGroup,
    Update,
    WantSnapshot,
)
from kvmesh.cluster.protocol.request import Delta, Finish, GenerateRequest, Task
from kvmesh.worker.cache.fetch import Transfer
from kvmesh.worker.cache.scans import Scans
from kvmesh.worker.engine.disk_view import DiskView
from kvmesh.worker.engine.prefills import Prefills
from kvmesh.worker.engine.stream import Connection
from kvmesh.worker.scheduler.scheduler import Scheduler
from kvmesh.worker.scheduler.sequence import BatchSeq
from kvmesh.worker.transfer.peers.handler import PeerHandler
from kvmesh.worker.transfer.peers.intakes import Intake

# A gateway with no tokens or events to get hears of a busy group's load this often.
_LOAD_SECONDS = 0.05


@dataclass(eq=False)
class _Account:
    """What one gateway has asked for, and what it has yet to hear."""

    connection: Connection
    prefills: Prefills
    expected: dict[str, Intake] = field(default_factory=dict)  # by request id
    requests: dict[str, dict[int, BatchSeq]] = field(default_factory=dict)  # by id and choice
    deltas: list[Delta] = field(default_factory=list)
    submits: int = 0
    told: tuple[int, Load | None] = (0, None)
    told_at: float = 0.0
    parted: bool = False
    joined: bool = False  # it has had a snapshot, so updates make sense to it
    snapshot: dict[bytes, Any] | None = None  # encoded records by hash, while one is being made

    def note(self, records: list[SpanRecord]) -> None:
        assert self.snapshot is not None
        for record in records:
            if record.places:
                self.snapshot[record.hash] = Raw(msgpack.encode(record))
            else:
                self.snapshot.pop(record.hash, None)


class Gateways:
    """Its methods run on the loop. Any thread may read `load`."""

    def __init__(
        self,
        scheduler: Scheduler,
        scans: Scans,
        disk: DiskView,
        peers: PeerHandler,
        problem_with: Callable[[GenerateRequest, dict[int, list[int]]], str | None],
    ) -> None:
        self._scheduler = scheduler
        self._cache = scheduler.cache
        self._scans = scans
        self._disk = disk
        self._peers = peers
        self._intakes = peers.intakes
        self._problem_with = problem_with
        self._accounts: dict[Connection, _Account] = {}
        self._owners: dict[BatchSeq, _Account] = {}
        self._state = GroupState.READY
        # A draining group still takes what was on its way, since it may be its version's last.
        self._accepting = True
        self.load = scheduler.load(self._state)

    def handle(self, connection: Connection, message: ToGroup | None) -> None:
        if (gateway := self._accounts.get(connection)) is None:
            gateway = self._accounts[connection] = _Account(connection, Prefills(self._cache))
        match message:
            case Submit():
                self._submit(gateway, message)
            case Expect():
                gateway.submits += 1
                if self._accepting and message.request_id not in gateway.expected:
                    gateway.expected[message.request_id] = self._intakes.begin(message)
                    if message.adapter is not None:
                        self._scheduler.adapters.prefetch(message.adapter, self._scheduler.waiting)
            case Sealed() if message.request_id in gateway.expected:
                self._intakes.advance(gateway.expected[message.request_id], message.tokens)
            case Cancel():
                self._cancel(gateway, message.request_id, message.choice)
            case Recall():
                for seq in list(gateway.requests.get(message.request_id, {}).values()):
                    self._give_back(seq, Finish.RECALLED)
            case Parting():
                gateway.parted = True
            case Copies():
                self._cache.mark_spare(message.spare, True)
                self._cache.mark_spare(message.sole, False)
            case Hello() | WantSnapshot() if gateway.snapshot is None:
                gateway.snapshot = {}
                self._scans.start(self._send_snapshot(gateway))
            case Clear():
                purged = self._disk.begin_purge(message.key)
                self._intakes.clear(message.key)
                dropping = self._scheduler.clear(message.key)
                self._scans.start(self._clear(connection, message, dropping, purged))
            case None:
                del self._accounts[connection]
                for request_id in [*gateway.requests, *gateway.expected]:
                    self._cancel(gateway, request_id, None)
                gateway.prefills.release_all()

    def publish(self, busy: bool) -> None:
        """Send each gateway one message with all that is new to it."""
        for seq, delta in self._scheduler.take_deltas():
            self._owners[seq].deltas.append(delta)
            if delta.finish is not None:
                if seq.request.task is Task.PREFILL:
                    self._owners[seq].prefills.ended(seq, delta)
                self._disown(seq)
        self._intakes.tend()
        load = self._scheduler.load(self._state)
        if expected := self._intakes.expected:
            load = structs.replace(load, waiting=load.waiting + expected, expected=expected)
        self.load = load
        first_event, now = self._cache.spans.next_event, self._cache.clock.monotonic()
        events = self._cache.spans.take_events()
        for gateway in self._accounts.values():
            if gateway.snapshot is not None:
                gateway.note(events)
            recent = busy and now - gateway.told_at < _LOAD_SECONDS
            news = (
                events or gateway.deltas or not (recent or gateway.told == (gateway.submits, load))
            )
            if gateway.joined and news:
                update = Update(first_event, events, gateway.deltas, load, gateway.submits)
                gateway.connection.send(update)
                gateway.deltas, gateway.told, gateway.told_at = [], (gateway.submits, load), now

    @property
    def unneeded(self) -> bool:
        return not any(
            each.requests or each.expected or each.prefills for each in self._accounts.values()
        )

    @property
    def parted(self) -> bool:
        return all(each.parted for each in self._accounts.values())

    def begin_drain(self) -> None:
        self._state = GroupState.DRAINING
        self.publish(busy=False)

    def give_back(self) -> None:
        """End every sequence here, for its gateway to continue on another group."""
        self._accepting = False
        for seq in list(self._owners):
            self._give_back(seq, Finish.MOVED)

    def _give_back(self, seq: BatchSeq, finish: Finish) -> None:
        self._scheduler.end(seq, finish)
        self._owners[seq].deltas.append(Delta(seq.request.request_id, seq.choice, [], finish))
        self._disown(seq)

    def _submit(self, gateway: _Account, submit: Submit) -> None:
        gateway.submits, gateway.parted = gateway.submits + 1, False
        request = submit.request
        outputs = submit.resume or {choice: [] for choice in range(request.n)}
        problem = self._problem_with(request, outputs)
        if not outputs.keys().isdisjoint(gateway.requests.get(request.request_id, ())):
            problem = "this request is already running"
        intake = gateway.expected.pop(request.request_id, None)
        if problem or not self._accepting:
            if intake is not None:
                self._intakes.drop(intake)
            finish = Finish.ERROR if problem else Finish.MOVED
            for choice in outputs:
                gateway.deltas.append(Delta(request.request_id, choice, [], finish, error=problem))
            return
        seqs = self._scheduler.add(request, outputs, submit.deadline)
        for seq in seqs:
            seq.cleared |= submit.cleared
            self._owners[seq] = gateway
            gateway.requests.setdefault(request.request_id, {})[seq.choice] = seq
        if request.task is Task.PREFILL:
            gateway.prefills.begin(seqs)
        if intake is not None:
            self._intakes.complete(intake, seqs)
        elif submit.pull_from and seqs:
            self._peers.pull_prefix(seqs[0], submit.pull_from)

    def _cancel(self, gateway: _Account, request_id: str, choice: int | None) -> None:
        for seq in list(gateway.requests.get(request_id, {}).values()):
            if choice in (None, seq.choice):
                self._scheduler.end(seq, Finish.CANCELLED)
                self._disown(seq)
        if choice is None:
            gateway.prefills.release(request_id)
            if intake := gateway.expected.pop(request_id, None):
                self._intakes.drop(intake)

    def _disown(self, seq: BatchSeq) -> None:
        requests = self._owners.pop(seq).requests
        del requests[seq.request.request_id][seq.choice]
        if not requests[seq.request.request_id]:
            del requests[seq.request.request_id]

    def _send_snapshot(self, gateway: _Account) -> Iterator[None]:
        """A scan. The events that are published meanwhile keep its records up to date."""
        for spans in self._cache.spans.slices():
            gateway.note([span.record() for span in spans])
            yield
        self.publish(busy=True)
        assert gateway.snapshot is not None
        records = [*gateway.snapshot.values()]
        gateway.connection.send(Snapshot(self._cache.spans.next_event, records, self.load))
        gateway.snapshot, gateway.joined = None, True

    def _clear(
        self,
        connection: Connection,
        clear: Clear,
        dropping: Iterator[int],
        purged: Callable[[], None],
    ) -> Iterator[None]:
        spans = 0
        for dropped in dropping:
            spans += dropped
            yield

        def answer(sweep: Transfer) -> None:
            purged()
            self.publish(busy=True)
            connection.send(Cleared(clear.call_id, spans, whole=not sweep.failed))

        self._scheduler.fetcher.purge_disk(clear.key, answer)
