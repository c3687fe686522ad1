"""Pulls the prompts that prefill groups are computing for this group, as their blocks are sealed.

Only what decoding will need is asked for, and only if it is missing here: so no window that the
prompt leaves behind, and no recurrent state but the last. What has come is leased, until some
sequence lacks room. The prefill group keeps it all, so the last pull makes up for any loss.

The text of a stream that is about to migrate here comes the same way.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from kvmesh.cluster.cache.hashing import PrefixHashes, root_hash, root_prefix
from kvmesh.cluster.cache.key import CacheScope
from kvmesh.cluster.cache.layout import LaneKind
from kvmesh.cluster.protocol.messages import Expect
from kvmesh.worker.cache.blocks import Block
from kvmesh.worker.cache.meter import Source
from kvmesh.worker.scheduler.scheduler import Scheduler
from kvmesh.worker.scheduler.sequence import BatchSeq
from kvmesh.worker.transfer.peers.borrowing import Puller
from kvmesh.worker.transfer.peers.protocol import Borrow


@dataclass(eq=False)
class Intake:
    """One prompt, from the news that it will come until its sequences have started."""

    source: str
    prompt: PrefixHashes
    choices: int
    sealed: int  # tokens that the source has
    cleared: bool
    migrating: bool
    asked: int = 0  # `sealed` when its latest pull began
    leased: list[Block] = field(default_factory=list)
    seqs: Sequence[BatchSeq] = ()  # once the request has come
    awaited: bool = False  # they wait for its last pull


@dataclass
class IntakePulled:
    intake: Intake
    gained: list[Counter[Source]]
    early: bool  # it began before the prompt's first token


class Intakes:
    """Its methods run on the loop."""

    def __init__(self, scheduler: Scheduler, borrowing: Puller) -> None:
        self._scheduler = scheduler
        self._cache = scheduler.cache
        self._borrowing = borrowing
        self._intakes: list[Intake] = []
        # One pull at a time from each source, or a prompt might skip blocks that its twin has
        # asked for, and start before they are here.
        self._pulling: dict[str, Intake] = {}

    @property
    def expected(self) -> int:
        """The sequences that are still to come."""
        return sum(intake.choices for intake in self._intakes if not intake.seqs)

    def begin(self, expect: Expect) -> Intake:
        layout = self._cache.layout
        root = root_hash(layout.format.fingerprint, expect.cache_key)
        prompt = PrefixHashes(root, expect.prompt, layout.block_size)
        cleared = root.startswith(self._cache.clearing)
        intake = Intake(expect.source, prompt, expect.choices, 0, cleared, expect.migrating)
        self._intakes.append(intake)
        self._lease(intake)
        self.advance(intake, expect.sealed)
        return intake

    def advance(self, intake: Intake, sealed: int) -> None:
        """The source has sealed that many tokens. The prompt's last span waits for `complete`."""
        size = intake.prompt.block_size
        intake.sealed = min(sealed, len(intake.prompt) - 1) // size * size
        self._pull_next(intake.source)

    def complete(self, intake: Intake, seqs: Sequence[BatchSeq]) -> None:
        """The source has done the prompt, and `seqs` wait for the rest of it."""
        if intake.cleared or seqs[0].cleared:
            self.drop(intake)
            return
        intake.seqs, intake.sealed, intake.awaited = seqs, len(intake.prompt), True
        self._scheduler.admission.pulls.append(intake.prompt)
        for seq in seqs:
            seq.expected, seq.pulled_at = len(intake.prompt), self._cache.clock.monotonic()
        self._pull_next(intake.source)

    def drop(self, intake: Intake) -> None:
        """What has come stays cached."""
        self._intakes.remove(intake)
        self._stop_waiting(intake)
        self._release(intake)

    def clear(self, key: CacheScope) -> None:
        prefix = root_prefix(self._cache.layout.format.fingerprint, key)
        for intake in self._intakes:
            if intake.prompt.root.startswith(prefix):
                intake.cleared = True
                self._stop_waiting(intake)
                self._release(intake)

    def pulled(self, message: IntakePulled) -> None:
        intake, counters = message.intake, self._cache.counters
        tokens = 0 if intake.migrating else sum(gained.total() for gained in message.gained)
        counters.handover_tokens += tokens
        counters.early_handover_tokens += tokens * message.early
        del self._pulling[intake.source]
        if intake in self._intakes:
            self._lease(intake)
            if not message.early:
                self._stop_waiting(intake)
        self._pull_next(intake.source)

    def tend(self) -> None:
        """Let go of what sequences hold by now, and of all that keeps one from starting."""
        short = bool(self._intakes) and self._room_is_short()
        for intake in list(self._intakes):
            if intake.seqs and all(seq.table or seq.finish for seq in intake.seqs):
                self.drop(intake)
            elif short and not intake.awaited:
                self._release(intake)

    def _room_is_short(self) -> bool:
        return any(seq.lacks and not seq.lacks.early for seq in self._scheduler.waiting)

    def _pull_next(self, source: str) -> None:
        if source in self._pulling:
            return
        short = self._room_is_short()
        due = [
            intake
            for intake in self._intakes
            if intake.source == source and intake.asked < intake.sealed and not intake.cleared
        ]
        for intake in sorted(due, key=lambda intake: not intake.awaited):
            if short and not intake.awaited:
                return
            intake.asked = intake.sealed
            if missing := list(self._missing(intake)):
                self._pull(intake, missing)
                return
            self._stop_waiting(intake)

    def _pull(self, intake: Intake, spans: list[tuple[bytes, int]]) -> None:
        cache = self._cache
        self._lease(intake)  # or room for the rest of the prompt might be made of its start
        self._pulling[intake.source] = intake
        seconds = self._scheduler.meter.patience(len(spans) * cache.layout.block_size)
        borrow = Borrow(cache.layout.format, seconds, spans=spans)
        done = IntakePulled(intake, [], early=not intake.awaited)
        self._borrowing.begin_pull(intake.source, borrow, done.gained, [done])

    def _needed(self, prompt: PrefixHashes, until: int) -> Iterator[tuple[bytes, int]]:
        """The hash of each span before `until`, with the lanes of it that decoding starts from."""
        length, size = len(prompt), prompt.block_size
        for start in range(0, until, size):
            end = min(start + size, length)
            lanes = sum(
                1 << lane
                for lane, rule in enumerate(self._cache.layout.lanes)
                if end == length
                or (rule.kind is LaneKind.PAGED and end > rule.first_needed(length))
            )
            yield prompt.ending_at(end), lanes

    def _missing(self, intake: Intake) -> Iterator[tuple[bytes, int]]:
        for span_hash, lanes in self._needed(intake.prompt, intake.sealed):
            span = self._cache.spans.get(span_hash)
            if missing := lanes & ~span.held if span else lanes:
                yield span_hash, missing

    def _lease(self, intake: Intake) -> None:
        if intake.cleared:
            return
        cache, before = self._cache, intake.leased
        intake.leased = [
            (span, lane)
            for span_hash, lanes in self._needed(intake.prompt, len(intake.prompt))
            if (span := cache.spans.get(span_hash))
            for lane, slot in enumerate(span.device)
            if slot and lanes >> lane & 1
        ]
        cache.lease_all(intake.leased)
        cache.release_all(before)

    def _release(self, intake: Intake) -> None:
        self._cache.release_all(intake.leased)
        intake.leased = []

    def _stop_waiting(self, intake: Intake) -> None:
        if intake.awaited:
            intake.awaited = False
            self._scheduler.admission.pulls.remove(intake.prompt)
