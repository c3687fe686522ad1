"""Chooses each step's work, and commits its results, with several steps in flight between the two.

A sequence keeps its row and its blocks until its last step has been committed, even if it ends
sooner. Tokens that are sampled after its end are dropped.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from itertools import count

from kvmesh.cluster.cache.hashing import PrefixHashes, root_hash, root_prefix
from kvmesh.cluster.cache.key import CacheScope
from kvmesh.cluster.protocol.messages import GroupState, Load
from kvmesh.cluster.protocol.request import Deadline, Delta, Finish, GenerateRequest
from kvmesh.worker.cache.blocks import BlockCache
from kvmesh.worker.cache.fetch import Fetcher
from kvmesh.worker.cache.meter import Meter
from kvmesh.worker.cache.work import Report, milestone
from kvmesh.worker.sampling.interface import Sampled, Sampler
from kvmesh.worker.scheduler import deadlines
from kvmesh.worker.scheduler.adapters import AdapterSlots
from kvmesh.worker.scheduler.admission import Admission
from kvmesh.worker.scheduler.backlog import backlog_of
from kvmesh.worker.scheduler.drafting import Drafting
from kvmesh.worker.scheduler.fairness import Fairness
from kvmesh.worker.scheduler.filling import Filling, Step
from kvmesh.worker.scheduler.limits import Limits
from kvmesh.worker.scheduler.outputs import add_pooled, count_drafts, extend, first_delta
from kvmesh.worker.scheduler.pausing import Pausing
from kvmesh.worker.scheduler.plan import (
    DecodeInput,
    NewRequest,
    NewSequence,
    StepPlan,
    StepResult,
)
from kvmesh.worker.scheduler.roster import Roster
from kvmesh.worker.scheduler.sequence import BatchSeq
from kvmesh.worker.scheduler.shares import share_of


class Scheduler:
    def __init__(
        self,
        cache: BlockCache,
        limits: Limits,
        new_samplers: Callable[[NewRequest], Sequence[Sampler]],
        drafting: Drafting | None = None,
        meter: Meter | None = None,
    ) -> None:
        self.cache = cache
        self.limits = limits
        self.meter = meter or Meter(cache.clock)
        self.fetcher = Fetcher(cache, self.meter)
        self.admission = Admission(cache, self.fetcher, self.meter, limits.step_tokens)
        self._new_samplers = new_samplers
        self._drafting = drafting or Drafting()
        self._pausing = pausing = Pausing(cache, self.meter)
        self._fairness = Fairness(cache, self.meter)
        self.adapters = AdapterSlots(limits.adapter_slots, cache.layout.ranks, cache.clock)
        self._roster = roster = Roster(
            cache, limits.max_seqs, pausing, self.adapters, self._fairness
        )
        self.running, self.waiting = roster.running, roster.waiting
        self._filling = Filling(
            cache, limits, self.meter, roster, self.admission, pausing, self._drafting
        )
        self._seq_ids = count()
        self._next = StepPlan(1, 0)  # gathers what the ranks have yet to hear
        self._in_flight: deque[Step] = deque()
        self._committed_at = -math.inf
        self._deltas: list[tuple[BatchSeq, Delta]] = []

    @property
    def milestone(self) -> int:
        """How far a rank must have got for every sealed block to be where the cache says it is."""
        if self.cache.work:
            return milestone(self._next.number, computed=False)
        return milestone(self._next.number - 1, computed=not self._in_flight)

    def add(
        self,
        request: GenerateRequest,
        outputs: dict[int, list[int]],
        deadline: Deadline | None = None,
    ) -> list[BatchSeq]:
        """Queue choices of a request, each with the tokens that it has already produced."""
        cache, sampling = self.cache, request.sampling
        choices = [NewSequence(next(self._seq_ids), *each) for each in sorted(outputs.items())]
        new = NewRequest(sampling, request.prompt, choices)
        self._next.added.append(new)
        root = root_hash(cache.layout.format.fingerprint, request.cache_key)
        prompt = PrefixHashes(root, request.prompt, cache.layout.block_size)
        now = cache.clock.monotonic()
        room = self.limits.max_model_len - len(request.prompt)
        max_tokens = min(sampling.max_tokens, room) if request.samples else 0
        stop_tokens = frozenset(sampling.stop_token_ids)
        seqs: list[BatchSeq] = []
        for each, sampler in zip(choices, self._new_samplers(new), strict=True):
            hashes = prompt.copy()
            hashes.extend(each.output)
            seq = BatchSeq(
                each.seq_id, request, each.choice, sampler, hashes, max_tokens, now, [*each.output]
            )
            seq.stop_tokens = stop_tokens
            seq.cleared = root.startswith(cache.clearing)
            if sampling.prompt_logprobs is not None and each.choice == 0 and not each.output:
                seq.prompt_scores = []
            seq.expected = len(prompt) if seqs else cache.match(hashes, seq.reuse_limit).matched_len
            deadlines.begin(seq, deadline, now, self.meter)
            if seqs:  # or a choice might start before the one that it is to share a prompt with
                seq.turn = seqs[0].turn
            self._fairness.arrive(seq, now)
            self._roster.queue(seq)
            seqs.append(seq)
        return seqs

    def end(self, seq: BatchSeq, finish: Finish) -> None:
        """Finish a sequence, wherever it is."""
        if seq.finish is not None:
            return
        seq.finish = finish
        self._drafting.ended(seq)
        self.admission.unpin(seq)
        self._roster.leave(seq, self.waiting if seq.table is None else self.running)
        if seq.in_flight:
            self._roster.ending += 1
        else:
            self._remove(seq)

    def hear(self, report: Report) -> None:
        """A rank's news of its background work."""
        self.fetcher.hear(report)
        if report.adapter and (failure := self.adapters.hear(report.adapter)):
            digest, error = failure[0], f"the adapter cannot be loaded: {failure[1]}"
            for seq in [seq for seq in self.waiting if seq.request.cache_key.adapter == digest]:
                delta = Delta(seq.request.request_id, seq.choice, [], Finish.ERROR, error=error)
                self._deltas.append((seq, delta))
                self.end(seq, Finish.ERROR)

    def clear(self, key: CacheScope) -> Iterator[int]:
        """As `BlockCache.clear`. The sequences concerned go on, and leave no blocks."""
        prefix = root_prefix(self.cache.layout.format.fingerprint, key)
        for seq in (*self._holders(), *self.waiting):
            if seq.hashes.root.startswith(prefix):
                seq.cleared = True
                if seq.table is not None:
                    seq.table.private = True
        self._drafting.clear(prefix)
        return self.cache.clear(prefix)

    def schedule(self) -> StepPlan | None:
        """The next step. None if enough are in flight, or the ranks have nothing more to do yet."""
        if len(self._in_flight) >= self.limits.depth:
            return None
        step = Step(plan := self._next, *share_of(self.limits, self.running, self.waiting))
        self._filling.fill(step, self._in_flight)
        plan.work, plan.decodes = self.cache.take_work(), len(step.decodes)
        plan.loads = self.adapters.take_loads()
        if not (step.inputs or plan.work or plan.added or plan.removed or plan.loads):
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
        counters, now = self.cache.counters, self.cache.clock.monotonic()
        for seq, given in step.inputs:
            self._fairness.charge(seq, len(given.input_ids))
            if seq.prefilling and seq.prompt_scores is not None:
                seq.prompt_scores += result.scores.get(seq.seq_id, ())
            if given.metadata.pool is not None:
                add_pooled(seq, result.pooled[seq.seq_id], seq.pos + len(given.input_ids))
            self._commit(seq, given, None if given.logits_policy is None else next(sampled), now)
        counters.steps += bool(step.inputs)
        counters.prefill_tokens += step.prefill
        # The device began this step only when it had done the one before.
        began = max(step.started, self._committed_at)
        self._committed_at = self.cache.clock.monotonic()
        if any(given.input_ids for _, given in step.inputs):
            self.meter.stepped(step.prefill, self._committed_at - began)
            self._drafting.stepped(step.plan, self._committed_at - began)

    def take_deltas(self) -> list[tuple[BatchSeq, Delta]]:
        deltas, self._deltas = self._deltas, []
        return deltas

    def load(self, state: GroupState) -> Load:
        cache, prefilling = self.cache, [seq for seq in self.running if seq.prefilling]
        adapters = self.adapters.load()
        free = bool(self._roster.rows), bool(adapters and adapters.idle_slots)
        return Load(
            state=state,
            running=len(self.running),
            waiting=len(self.waiting),
            queued_tokens=sum(seq.known - seq.pos for seq in prefilling)
            + sum(seq.known - seq.expected for seq in self.waiting),
            blocks=cache.counts(),
            host_blocks=cache.host_blocks(),
            disk_blocks=cache.disk.blocks,
            rates=self.meter.rates(),
            counters=copy(cache.counters),
            waiting_tokens=sum(seq.known - seq.scheduled for seq in prefilling)
            + sum(
                seq.known - seq.expected * bool(seq.pinned or seq.choice) for seq in self.waiting
            ),
            pause_tokens=self._pausing.room(),
            backlog=backlog_of(prefilling, self.waiting, cache, self.meter, *free),
            adapters=adapters,
        )

    def _holders(self) -> list[BatchSeq]:
        """The sequences that have blocks: those that run, and those that are ending."""
        ending = (seq for step in self._in_flight for seq, _ in step.inputs if seq.finish)
        return [*self.running, *ending]

    def _commit(
        self, seq: BatchSeq, given: DecodeInput, sampled: Sampled | None, now: float
    ) -> None:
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
            delta = (
                extend(seq, sampled)
                if sampled and seq.announced
                else first_delta(seq, sampled, now)
            )
            if sampled and drafts:
                count_drafts(given, sampled, delta, self.cache.counters)
            self._drafting.gained(seq, delta.tokens, drafts)
            self._deltas.append((seq, delta))
            self.cache.counters.generated_tokens += len(delta.tokens)
            if (finish := delta.finish) is not None:
                self.meter.replied(len(seq.out))
            elif seq.due is not None:
                deadlines.gained(seq, seq.due, len(delta.tokens), now)
        if drafts:  # those that were accepted are computed already
            accepted = max(0, seq.known - 1 - seq.pos)
            seq.pos = seq.scheduled = seq.pos + accepted
            seq.verifying = False
            table.settle_drafts(seq.pos, accepted)
        if seq.finish is not None:
            if not seq.in_flight:
                self._roster.ending -= 1
                self._remove(seq)
            return
        if checkpoint or seq.pos >= table.next_event:
            seq.hash_output()
            table.advance(seq.pos, checkpoint)
        if finish is not None:
            self.end(seq, finish)

    def _remove(self, seq: BatchSeq) -> None:
        self._next.removed.append(seq.seq_id)
        if seq.table is not None:
            self._roster.close(seq)


def _sure_tokens(given: DecodeInput) -> int:
    return len(given.input_ids) - given.metadata.drafts
