"""Fills one step's budget of tokens: decodes first, then prompts in turn, and last drafts.

A turn is a deadline, or else a time of arrival. When blocks run out a stream pauses, or the latest
sequence is preempted: what it computed stays cached, and it resumes from there.
"""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from functools import partial

from kvmesh.worker.cache.blocks import BlockCache
from kvmesh.worker.cache.meter import Meter
from kvmesh.worker.scheduler import deadlines
from kvmesh.worker.scheduler.admission import Admission, Verdict
from kvmesh.worker.scheduler.drafting import Drafting
from kvmesh.worker.scheduler.inputs import add_drafts, decode_input, prefill_input
from kvmesh.worker.scheduler.limits import Limits
from kvmesh.worker.scheduler.pausing import Pausing
from kvmesh.worker.scheduler.plan import (
    DRAFTED,
    DecodeInput,
    StepPlan,
)
from kvmesh.worker.scheduler.roster import Roster
from kvmesh.worker.scheduler.sequence import BatchSeq

# So many sequences that lack room can be passed by smaller ones, while they have time to spare.
_MOST_PASSED = 8
_NEVER = math.inf, math.inf


@dataclass
class Step:
    plan: StepPlan
    budget: int  # tokens that it still has room for
    most_decodes: int
    inputs: list[tuple[BatchSeq, DecodeInput]] = field(default_factory=list)
    decodes: list[tuple[BatchSeq, DecodeInput]] = field(default_factory=list)  # among those
    started: float = 0.0
    prefill: int = 0  # its prompt tokens


class Filling:
    def __init__(
        self,
        cache: BlockCache,
        limits: Limits,
        meter: Meter,
        roster: Roster,
        admission: Admission,
        pausing: Pausing,
        drafting: Drafting,
    ) -> None:
        self._cache, self._limits, self._meter = cache, limits, meter
        self._roster, self._running, self._waiting = roster, roster.running, roster.waiting
        self._fairness = roster.fairness
        self._admission, self._pausing, self._drafting = admission, pausing, drafting
        # A recurrent state cannot be taken back. So it runs only one step ahead, which feeds it a
        # token that will be committed whatever it is.
        # In a pipeline the first stage needs the token, so steps in flight have other sequences.
        self._lookahead = 1 if admission.recurrent else limits.depth
        self._lookahead *= limits.stages == 1

    def fill(self, step: Step, earlier: Sequence[Step]) -> None:
        """`earlier` are the steps in flight."""
        self._add_sequences(step, [each.prefill for each in earlier])
        self._add_drafts(step, behind=bool(earlier))

    def _add_sequences(self, step: Step, earlier: Sequence[int]) -> None:
        now = self._cache.clock.monotonic()
        self._roster.give_way(self._roster.adapters.overdue_holders(now), None)
        for seq in [seq for seq in self._roster.yielding if not seq.in_flight]:
            self._roster.preempt(seq)
        self._fairness.review(self._running, self._waiting, now)
        self._fairness.note_leases(self._running)
        self._roster.put_last_resorts_first(now)
        if self._limits.adapter_slots:
            self._roster.adapters.provide(self._waiting)
        unserved = dict.fromkeys(self._running)
        prefills = [seq for seq in self._running if seq.prefilling]
        decodes = [seq for seq in self._running if not seq.prefilling] if prefills else [*unserved]
        enough = self._schedule_running(step, decodes, unserved)
        if prefills or self._waiting:
            most = self._limits.step_tokens
            paced = deadlines.prefill_budget(self._running, earlier, most, now, self._meter)
            step.budget = min(step.budget, paced, self._fairness.prefill_budget(most))
        if prefills and enough is not None:
            if enough:
                self._schedule_waiting(step, now, before=self._fairness.place(prefills[0]))
            enough = self._schedule_running(step, prefills, unserved) and enough
        if self._waiting and (enough or not (step.inputs or earlier)):
            self._schedule_waiting(step, now)
            self._admission.promote_early(self._waiting, self._running)

    def _schedule_running(
        self, step: Step, seqs: Sequence[BatchSeq], unserved: dict[BatchSeq, None]
    ) -> bool | None:
        """False if blocks are short, so that no new sequence should start.

        None if they are so short that nothing more should be scheduled until a commit.
        """
        enough, lookahead = True, self._lookahead
        waiting = self._drafting.waiting(self._running) if lookahead else ()
        for seq in seqs:
            if not seq.prefilling and (
                seq in waiting
                or seq.verifying
                or seq.yielding
                or len(step.decodes) == step.most_decodes
            ):
                continue
            if seq.prefilling and (seq.yielding or self._sits_out(seq, step)):
                continue
            if (ahead := seq.in_flight) and (
                seq.scheduled in seq.checkpoints  # which must be sealed before it is written past
                if seq.prefilling
                else ahead > lookahead or len(seq.out) + ahead >= seq.max_tokens
            ):
                continue
            while step.budget and seq in unserved:
                if self._reserve(seq, step):
                    del unserved[seq]
                    break
                if ahead or self._roster.ending or any(other.verifying for other in self._running):
                    return None  # a commit may free what it needs
                if not (self._unpin_waiting() or self._give_up_next_turns()):
                    if (victim := self._victim(unserved)).in_flight:
                        return None  # it gets no more steps, and is preempted when it has none
                    del unserved[victim]
                    self._roster.preempt(victim)
                    enough = False
        return enough

    def _victim(self, unserved: dict[BatchSeq, None]) -> BatchSeq:
        if not any(seq in unserved for seq in self._roster.yielding):
            self._roster.give_way(self._pausing.choose(unserved, 1), -math.inf)
        return next(
            (seq for seq in self._roster.yielding if seq in unserved), next(reversed(unserved))
        )

    def _schedule_waiting(
        self, step: Step, now: float, before: tuple[float, float] = _NEVER
    ) -> None:
        place = self._fairness.place
        if not (step.budget and self._waiting and place(self._waiting[0]) < before):
            return
        if not self._roster.rows:
            first = next((seq for seq in self._waiting if not seq.lacks_adapter), None)
            if first is not None and not self._roster.yielding:
                self._make_room(first, 0, now)
            return
        prefilling = [seq for seq in self._running if seq.prefilling]
        under_way, passed = [*prefilling], 0  # and those ahead whose prefixes are on their way
        claims: dict[BatchSeq, int] = {}
        promised = 0

        def owed() -> int:
            claims.update({seq: self._admission.claim(seq) for seq in under_way[len(claims) :]})
            return promised + sum(claims.values()) + self._fairness.kept_for_others(seq)

        for seq in list(self._waiting):
            if place(seq) >= before or self._sits_out(seq, step):
                return
            if seq.lacks_adapter or not seq.sampler.ready:
                continue
            verdict = self._admission.try_start(
                seq, self._roster.rows[-1], prefilling, self._waiting, owed
            )
            patient = seq.due is not None and now < seq.due.urgent_at
            patient &= not self._fairness.is_owed(seq)
            for make_room in (partial(self._unpin_waiting, under_way), self._give_up_next_turns):
                if (
                    verdict is Verdict.NO_ROOM
                    and not (patient or self._roster.ending)
                    and make_room()
                ):
                    seq.lacks = None
                    verdict = self._admission.try_start(
                        seq, self._roster.rows[-1], prefilling, self._waiting, owed
                    )
            if verdict is Verdict.LATER:
                under_way.append(seq)
            elif verdict is Verdict.NO_ROOM:
                if not patient:
                    assert seq.lacks is not None
                    freed = sum(
                        each.table.own_pages() for each in self._roster.yielding if each.table
                    )
                    pages = self._cache.lacking(seq.lacks.need, owed() - freed)
                    if (pages and not self._make_room(seq, pages, now)) or seq.due is None:
                        return
                    promised += seq.lacks.need[self._cache.device[0]]
                elif (passed := passed + 1) == _MOST_PASSED or not (seq.due and seq.due.lets_pass):
                    return
            else:
                self._start(seq, step)
                if seq.prefilling:
                    prefilling.append(seq)
                    under_way.append(seq)
                if not (step.budget and self._roster.rows):
                    return

    def _start(self, seq: BatchSeq, step: Step) -> None:
        step.plan.started.append((seq.seq_id, row := self._roster.start(seq)))
        if seq.slot is not None:
            step.plan.adapted[row] = seq.slot
        reserved = self._reserve(seq, step)
        assert reserved, "admission checked for room"

    def _make_room(self, seq: BatchSeq, pages: int, now: float) -> bool:
        """For an urgent sequence that lacks that many pages, or with 0 a row."""
        if self._roster.ending:
            return False
        pausing, running = self._pausing, self._fairness.not_behind(seq, self._running)
        if seq.due and pages and (streams := pausing.choose(running, pages, seq)):
            self._roster.give_way(streams, seq.turn)
            return True
        streams = self._fairness.beyond_share(seq, self._running, pages)
        if not streams and seq.due and seq.due.last_resort <= now:
            streams = pausing.at_any_cost(running, pages)
        self._roster.give_way(streams, None)
        return bool(streams)

    def _sits_out(self, seq: BatchSeq, step: Step) -> bool:
        """A tenant that is ahead does not lengthen the step that ends another's wait."""
        lead = self._fairness.lead(seq)
        return lead > 0 and any(
            other.prefilling and self._fairness.lead(other) < lead for other, _ in step.inputs
        )

    def _add_drafts(self, step: Step, behind: bool) -> None:
        """They take only what is left, of the step's budget and of the blocks."""
        rows = min(step.budget, self._limits.decode_rows - len(step.inputs))
        if self._limits.drafts and rows > 0:
            # A drafter is in the last stage. The first would idle until that came to this step.
            behind = behind and self._limits.stages > 1
            ready = {seq: given for seq, given in step.decodes if not seq.in_flight}
            for seq, drafts in self._drafting.propose([*ready], len(step.decodes), rows):
                if not (behind and drafts[0] == DRAFTED):
                    add_drafts(seq, ready[seq], drafts)

    def _unpin_waiting(self, but: Container[BatchSeq] = ()) -> bool:
        """Or sequences that wait could hold the room of those ahead of them for ever."""
        holders = [seq for seq in self._waiting if seq.pinned and seq not in but]
        for seq in holders:
            self._admission.unpin(seq)
        return bool(holders)

    def _give_up_next_turns(self) -> bool:
        """Blocks that are held for a next turn must not cost a present one its place."""
        return sum(seq.table.give_up_next_turn() for seq in self._running if seq.table) > 0

    def _reserve(self, seq: BatchSeq, step: Step) -> bool:
        """Put the sequence's next tokens in the step, if there are blocks for them."""
        if seq.prefilling or not (seq.in_flight or seq.pos < seq.known):
            given = prefill_input(seq, step.budget)
        elif (given := decode_input(seq)) is not None:
            step.decodes.append((seq, given))
        if given is None:
            return False
        step.inputs.append((seq, given))
        step.budget -= len(given.input_ids)
        step.prefill += seq.prefilling * len(given.input_ids)
        return True
