"""Chooses each step's work, and commits its results, with several steps in flight between the two.

One token budget is filled with decodes first, then prefill chunks, then new sequences, and last
drafts. When blocks run out the latest sequence is preempted: what it computed stays cached, and it
resumes from there.

A sequence keeps its row and its blocks until its last step has been committed, even if it ends
sooner. Tokens that are sampled after its end are dropped.
"""

import math
from bisect import insort
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter

from kvmesh.cluster.cache.hashing import PrefixHashes, root_hash
from kvmesh.cluster.cache.key import CacheKey
from kvmesh.cluster.protocol.messages import GroupState, Load
from kvmesh.cluster.protocol.request import Delta, Finish, GenerateRequest, Task
from kvmesh.worker.cache.blocks import BlockCache
from kvmesh.worker.cache.fetch import Fetcher
from kvmesh.worker.cache.meter import Meter
from kvmesh.worker.cache.work import milestone
from kvmesh.worker.sampling.interface import Sampled, Sampler
from kvmesh.worker.scheduler.admission import Admission, Verdict
from kvmesh.worker.scheduler.drafting import Drafting
from kvmesh.worker.scheduler.inputs import add_drafts, decode_input, prefill_input
from kvmesh.worker.scheduler.limits import Limits
from kvmesh.worker.scheduler.outputs import count_drafts, extend, first_delta
from kvmesh.worker.scheduler.plan import (
    DRAFTED,
    DecodeInput,
    NewRequest,
    NewSequence,
    StepPlan,
    StepResult,
)
from kvmesh.worker.scheduler.sequence import BatchSeq
from kvmesh.worker.scheduler.shares import share_of

# Priority moves a request at most this many seconds ahead or behind, so none starves.
_MOST_HEAD_START = 60.0

_by_turn = attrgetter("turn")


@dataclass
class _Step:
    plan: StepPlan
    budget: int  # tokens that it still has room for
    most_decodes: int
    inputs: list[tuple[BatchSeq, DecodeInput]] = field(default_factory=list)
    decodes: list[tuple[BatchSeq, DecodeInput]] = field(default_factory=list)  # among those
    started: float = 0.0


class Scheduler:
    def __init__(
        self,
        cache: BlockCache,
        limits: Limits,
        new_samplers: Callable[[NewRequest], Sequence[Sampler]],
        drafting: Drafting | None = None,
    ) -> None:
        self.cache = cache
        self.limits = limits
        self.meter = Meter(cache.clock)
        self.fetcher = Fetcher(cache, self.meter)
        self.admission = Admission(cache, self.fetcher, self.meter, limits.step_tokens)
        self.running: list[BatchSeq] = []  # both in the order of their turns
        self.waiting: list[BatchSeq] = []
        self._new_samplers = new_samplers
        self._drafting = drafting or Drafting()
        # A recurrent state cannot be taken back. So it runs only one step ahead, which feeds it a
        # token that will be committed whatever it is.
        # In a pipeline the first stage needs the token, so steps in flight have other sequences.
        self._lookahead = 1 if self.admission.recurrent else limits.depth
        self._lookahead *= limits.stages == 1
        self._seq_ids = count()
        self._rows = list(reversed(range(limits.max_seqs)))
        self._next = StepPlan(1, 0)  # gathers what the ranks have yet to hear
        self._in_flight: deque[_Step] = deque()
        self._ending = 0  # sequences that have ended, and still have steps in flight
        self._committed_at = -math.inf
        self._deltas: list[tuple[BatchSeq, Delta]] = []

    @property
    def milestone(self) -> int:
        """How far a rank must have got for every sealed block to be where the cache says it is."""
        if self.cache.work:
            return milestone(self._next.number, computed=False)
        return milestone(self._next.number - 1, computed=not self._in_flight)

    def add(self, request: GenerateRequest, outputs: dict[int, list[int]]) -> list[BatchSeq]:
        """Queue choices of a request, each with the tokens that it has already produced."""
        cache, sampling = self.cache, request.sampling
        choices = [NewSequence(next(self._seq_ids), *each) for each in sorted(outputs.items())]
        new = NewRequest(sampling, request.prompt, choices)
        self._next.added.append(new)
        root = root_hash(cache.layout.format.fingerprint, request.cache_key)
        prompt = PrefixHashes(root, request.prompt, cache.layout.block_size)
        head_start = _MOST_HEAD_START * request.priority / (abs(request.priority) + 5)
        turn = cache.clock.monotonic() + head_start
        room = self.limits.max_model_len - len(request.prompt)
        max_tokens = 0 if request.task is Task.SCORE else min(sampling.max_tokens, room)
        stop_tokens = frozenset(sampling.stop_token_ids)
        seqs: list[BatchSeq] = []
        for each, sampler in zip(choices, self._new_samplers(new), strict=True):
            hashes = prompt.copy()
            hashes.extend(each.output)
            seq = BatchSeq(
                each.seq_id, request, each.choice, sampler, hashes, max_tokens, turn, [*each.output]
            )
            seq.stop_tokens = stop_tokens
            seq.cleared = any(cleared in (None, root) for cleared in cache.clearing)
            if sampling.prompt_logprobs is not None and each.choice == 0 and not each.output:
                seq.prompt_scores = []
            seq.expected = len(prompt) if seqs else cache.match(hashes, seq.reuse_limit).matched_len
            insort(self.waiting, seq, key=_by_turn)
            seqs.append(seq)
        return seqs

    def end(self, seq: BatchSeq, finish: Finish) -> None:
        """Finish a sequence, wherever it is."""
        if seq.finish is not None:
            return
        seq.finish = finish
        self._drafting.ended(seq)
        if seq.table is None:
            self.admission.unpin(seq)
            self.waiting.remove(seq)
        else:
            self.running.remove(seq)
        if seq.in_flight:
            self._ending += 1
        else:
            self._remove(seq)

    def clear(self, key: CacheKey | None) -> Iterator[int]:
        """As `BlockCache.clear`. The sequences concerned go on, and leave no blocks."""
        root = root_hash(self.cache.layout.format.fingerprint, key) if key else None
        for seq in (*self._holders(), *self.waiting):
            if root in (None, seq.hashes.root):
                seq.cleared = True
                if seq.table is not None:
                    seq.table.private = True
        self._drafting.clear(root)
        return self.cache.clear(root)

    def schedule(self) -> StepPlan | None:
        """The next step. None if enough are in flight, or the ranks have nothing more to do yet."""
        if len(self._in_flight) >= self.limits.depth:
            return None
        step = _Step(plan := self._next, *share_of(self.limits, self.running, self.waiting))
        if self._schedule_running(step) or not (step.inputs or self._in_flight):
            self._schedule_waiting(step)
            self.admission.promote_early(self.waiting, len(self.running))
        self._add_drafts(step)
        plan.work, plan.decodes = self.cache.take_work(), len(step.decodes)
        if not (step.inputs or plan.work or plan.added or plan.removed):
            return None
        if plan.decodes < len(step.inputs):
            step.inputs.sort(key=lambda entry: _sure_tokens(entry[1]) or math.inf)
        plan.inputs, logits = [given for _, given in step.inputs], 0
        for seq, given in step.inputs:
            seq.in_flight += 1
            seq.scheduled += len(given.input_ids)
            if given.logits_policy is not None:
                seq.logits_idx, logits = logits, logits + 1 + given.metadata.drafts
        # A draft model may yet read the table of one that sits out, whose sealing changed it.
        for seq in self._holders() if plan.work.catch_ups else (seq for seq, _ in step.inputs):
            if seq.table and seq.table.changed:
                plan.table_writes += seq.table.writes()
        plan.committed = plan.number - 1 - len(self._in_flight)
        step.started = self.cache.clock.monotonic()
        self._in_flight.append(step)
        self._next = StepPlan(plan.number + 1, 0)
        return plan

    def commit(self, result: StepResult) -> None:
        """Take in the result of the oldest step in flight."""
        step, sampled = self._in_flight.popleft(), iter(result.sampled)
        counters, prefilled = self.cache.counters, 0
        for seq, given in step.inputs:
            prefilled += seq.prefilling * len(given.input_ids)
            if seq.prefilling and seq.prompt_scores is not None:
                seq.prompt_scores += result.scores.get(seq.seq_id, ())
            self._commit(seq, given, None if given.logits_policy is None else next(sampled))
        counters.steps += bool(step.inputs)
        counters.prefill_tokens += prefilled
        # The device began this step only when it had done the one before.
        began = max(step.started, self._committed_at)
        self._committed_at = self.cache.clock.monotonic()
        if any(given.input_ids for _, given in step.inputs):
            self.meter.stepped(prefilled, self._committed_at - began)
            self._drafting.stepped(step.plan, self._committed_at - began)

    def take_deltas(self) -> list[tuple[BatchSeq, Delta]]:
        deltas, self._deltas = self._deltas, []
        return deltas

    def load(self, state: GroupState) -> Load:
        cache = self.cache
        return Load(
            state=state,
            running=len(self.running),
            waiting=len(self.waiting),
            queued_tokens=sum(seq.known - seq.pos for seq in self.running if seq.prefilling)
            + sum(seq.known - seq.expected for seq in self.waiting),
            blocks=cache.counts(),
            host_blocks=cache.host_blocks(),
            disk_blocks=cache.disk.blocks,
            rates=self.meter.rates(),
            counters=copy(cache.counters),
        )

    def _holders(self) -> list[BatchSeq]:
        """The sequences that have blocks: those that run, and those that are ending."""
        ending = (seq for step in self._in_flight for seq, _ in step.inputs if seq.finish)
        return [*self.running, *ending]

    def _commit(self, seq: BatchSeq, given: DecodeInput, sampled: Sampled | None) -> None:
        table, drafts, checkpoint, finish = seq.table, given.metadata.drafts, False, None
        assert table is not None
        seq.in_flight -= 1
        seq.pos += _sure_tokens(given)
        if not seq.in_flight:
            seq.logits_idx = -1
        if seq.prefilling:
            checkpoint = seq.pos in seq.checkpoints
            seq.checkpoints.discard(seq.pos)
            seq.prefilling = seq.pos < seq.known
        if seq.finish is None and not seq.prefilling:
            delta = extend(seq, sampled) if sampled and seq.announced else first_delta(seq, sampled)
            if sampled and drafts:
                count_drafts(given, sampled, delta, self.cache.counters)
            self._drafting.gained(seq, delta.tokens, drafts)
            self._deltas.append((seq, delta))
            self.cache.counters.generated_tokens += len(delta.tokens)
            finish = delta.finish
        if drafts:  # those that were accepted are computed already
            accepted = max(0, seq.known - 1 - seq.pos)
            seq.pos = seq.scheduled = seq.pos + accepted
            seq.verifying = False
            table.settle_drafts(seq.pos, accepted)
        if seq.finish is not None:
            if not seq.in_flight:
                self._ending -= 1
                self._remove(seq)
            return
        if checkpoint or seq.pos >= table.next_event:
            seq.hash_output()
            table.advance(seq.pos, checkpoint)
        if finish is not None:
            self.end(seq, finish)

    def _schedule_running(self, step: _Step) -> bool:
        """False if blocks are short, so that no new sequence should start."""
        unserved, enough, lookahead = dict.fromkeys(self.running), True, self._lookahead
        waiting = self._drafting.waiting(self.running) if self._in_flight and lookahead else ()
        for seq in sorted(self.running, key=attrgetter("prefilling")):
            if not seq.prefilling and (
                seq.verifying or seq in waiting or len(step.decodes) == step.most_decodes
            ):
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
                if ahead or self._ending or any(other.verifying for other in self.running):
                    return False  # a commit may free what it needs
                if not (self._unpin_waiting() or self._give_up_next_turns()):
                    if (latest := unserved.popitem()[0]).in_flight:
                        return False  # it gets no more steps, and is preempted when it has none
                    self._preempt(latest)
                    enough = False
        return enough

    def _schedule_waiting(self, step: _Step) -> None:
        if not (self.waiting and step.budget and self._rows):
            return
        prefilling = [seq for seq in self.running if seq.prefilling]
        for seq in list(self.waiting):
            if not seq.sampler.ready:
                continue
            verdict = self.admission.try_start(seq, self._rows[-1], prefilling, self.waiting)
            for make_room in (self._unpin_waiting, self._give_up_next_turns):
                if verdict is Verdict.NO_ROOM and not self._ending and make_room():
                    seq.lacks = None
                    verdict = self.admission.try_start(
                        seq, self._rows[-1], prefilling, self.waiting
                    )
            if verdict is Verdict.NO_ROOM:
                return
            if verdict is Verdict.STARTED:
                step.plan.started.append((seq.seq_id, self._rows.pop()))
                self.waiting.remove(seq)
                insort(self.running, seq, key=_by_turn)
                reserved = self._reserve(seq, step)
                assert reserved, "admission checked for room"
                if seq.prefilling:
                    prefilling.append(seq)
                if not (step.budget and self._rows):
                    return

    def _add_drafts(self, step: _Step) -> None:
        """They take only what is left, of the step's budget and of the blocks."""
        rows = min(step.budget, self.limits.decode_rows - len(step.inputs))
        if self.limits.drafts and rows > 0:
            # A drafter is in the last stage. The first would idle until that came to this step.
            behind = self.limits.stages > 1 and bool(self._in_flight)
            ready = {seq: given for seq, given in step.decodes if not seq.in_flight}
            for seq, drafts in self._drafting.propose([*ready], len(step.decodes), rows):
                if not (behind and drafts[0] == DRAFTED):
                    add_drafts(seq, ready[seq], drafts)

    def _unpin_waiting(self) -> bool:
        """Or sequences that wait could hold the room of those ahead of them for ever."""
        holders = [seq for seq in self.waiting if seq.pinned]
        for seq in holders:
            self.admission.unpin(seq)
        return bool(holders)

    def _give_up_next_turns(self) -> bool:
        """Blocks that are held for a next turn must not cost a present one its place."""
        return sum(seq.table.give_up_next_turn() for seq in self.running if seq.table) > 0

    def _reserve(self, seq: BatchSeq, step: _Step) -> bool:
        """Put the sequence's next tokens in the step, if there are blocks for them."""
        if seq.prefilling or not (seq.in_flight or seq.pos < seq.known):
            given = prefill_input(seq, step.budget)
        elif (given := decode_input(seq)) is not None:
            step.decodes.append((seq, given))
        if given is None:
            return False
        step.inputs.append((seq, given))
        step.budget -= len(given.input_ids)
        return True

    def _preempt(self, seq: BatchSeq) -> None:
        self._close(seq)
        self.running.remove(seq)
        seq.expected, seq.pos = seq.pos, 0
        insort(self.waiting, seq, key=_by_turn)
        self.cache.counters.preemptions += 1

    def _remove(self, seq: BatchSeq) -> None:
        self._next.removed.append(seq.seq_id)
        if seq.table is not None:
            self._close(seq)

    def _close(self, seq: BatchSeq) -> None:
        assert seq.table is not None
        written, seq.pos = seq.pos, min(seq.pos, seq.known)
        seq.hash_output()
        seq.table.close(seq.pos, written)
        self._rows.append(seq.table.row)
        seq.table, seq.prefilling = None, False


def _sure_tokens(given: DecodeInput) -> int:
    return len(given.input_ids) - given.metadata.drafts
