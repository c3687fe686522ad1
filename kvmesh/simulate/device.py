"""All that is modelled of a group: the time that its steps and its transfers take.

Transfers run beside the steps, one at a time from the host and one from peers.

Two short cuts keep a replay quick. Steps that only decode are alike, so a *run* of them is one turn
of the loop. And a stream that is far ahead of its deadline sits out of the plans for a while,
although the device goes on decoding it; the scheduler then gets its tokens as accepted drafts.
"""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field

from kvmesh.cluster.clock import Clock
from kvmesh.simulate.scenario import Scenario
from kvmesh.worker.cache.meter import Meter, WarmUp
from kvmesh.worker.cache.work import Fetch
from kvmesh.worker.sampling.interface import LogitsReturnPolicy, Sampled, Stage
from kvmesh.worker.scheduler.drafting import Drafting
from kvmesh.worker.scheduler.inputs import add_drafts
from kvmesh.worker.scheduler.plan import NewRequest, StepPlan, StepResult
from kvmesh.worker.scheduler.scheduler import Scheduler
from kvmesh.worker.scheduler.sequence import BatchSeq

# A trace does not say what was generated, so this is a token that no prompt has.
_OUTPUT_TOKEN = 2**32 - 1
_METERED_STEPS = 4  # of a run
_SLACK_SITTING_OUT = 1 / 3  # of a stream's slack, for which the scheduler does not hear of it


@dataclass(frozen=True)
class _Sampler:
    chain: Sequence[Stage] = ()
    policy: LogitsReturnPolicy = LogitsReturnPolicy.ONE_CANDIDATE
    ready: bool = True

    def forced(self) -> list[int]:
        return []


def samplers(new: NewRequest) -> list[_Sampler]:
    return [_Sampler()] * len(new.seqs)


class RunMeter(Meter):
    """It measures a run as its single steps, and begins as a warm-up would leave it."""

    def __init__(self, clock: Clock, scenario: Scenario) -> None:
        step, tokens = scenario.step_seconds, scenario.max_num_batched_tokens
        super().__init__(clock, WarmUp(step, tokens, step + tokens / scenario.prefill_rate))
        self.steps = 1

    def stepped(self, prefill_tokens: int, seconds: float) -> None:
        for _ in range(min(self.steps, _METERED_STEPS)):
            super().stepped(prefill_tokens, seconds / self.steps)


@dataclass
class Decoded:
    """What all of a cluster's devices have made. A stream is known by its request's own id."""

    gaps: Counter[float] = field(default_factory=Counter)  # between two tokens of a stream
    stopped: dict[str, tuple[int, float]] = field(default_factory=dict)  # tokens, the last's time


@dataclass(slots=True)
class _Stream:
    """Its reply has `steps - zero` tokens, when its device has made that many steps."""

    zero: int
    unseen_until: float = 0.0  # it sits out until then


class Device(Drafting):
    """A `StepRunner` with one step in flight, which is then also its ticket."""

    scheduler: Scheduler

    def __init__(
        self,
        scenario: Scenario,
        clock: Clock,
        decoded: Decoded,
        fetched_at: Callable[[float, Fetch], None],
    ) -> None:
        self.meter = RunMeter(clock, scenario)
        self.ends_at = 0.0  # of the step or run under way
        self._scenario, self._clock, self._decoded = scenario, clock, decoded
        self._fetched_at = fetched_at
        self._host_free_at = self._peers_free_at = 0.0
        self._streams: dict[BatchSeq, _Stream] = {}
        self._resumed: list[float] = []  # when each stream that joins this step had its last token
        self._steps, self._stepped_at = 0, 0.0
        self._began, self._context = 0.0, 0  # without the steps that the streams have made
        self._next_end = 0  # the first step in which a reply ends

    def waiting(self, running: Sequence[BatchSeq]) -> Container[BatchSeq]:
        """The next to end never sits out, so there is a plan as long as any stream decodes."""
        now, first = self._clock.monotonic(), self._next_end
        if first <= self._steps or any(seq.table is None for seq in self._streams):
            first = self._find_next_end()
        return {
            seq
            for seq, stream in self._streams.items()
            if now < stream.unseen_until and stream.zero + seq.max_tokens > first
        }

    def forward(self, plan: StepPlan) -> StepPlan:
        scenario, seconds = self._scenario, 0.0
        self._began, self.meter.steps = self._clock.monotonic(), 1
        for fetch in plan.work.fetches:
            self._fetch(fetch)
        self._follow()
        for given in plan.inputs:
            if (tokens := len(given.input_ids)) == 1:
                continue
            before = given.kv_cache.length
            attention = (before + tokens / 2) * scenario.attention_seconds
            seconds += tokens * (1 / scenario.prefill_rate + attention)
        self.ends_at = self._began + (seconds + self._decode_seconds(1) if plan.inputs else 0.0)
        return plan

    def sample(self, ticket: StepPlan) -> None:
        pass

    def collect(self, ticket: StepPlan) -> StepResult:
        if not ticket.inputs:
            return StepResult()
        now, steps, gaps = self._clock.monotonic(), self.meter.steps, self._decoded.gaps
        self._steps, self._stepped_at, gap = self._steps + steps, now, (now - self._began) / steps
        gaps[round(gap, 4)] += steps * len(self._streams) - len(self._resumed)
        gaps.update(round(self._began + gap - last, 4) for last in self._resumed)
        self._resumed.clear()
        running, sampled = {seq.seq_id: seq for seq in self.scheduler.running}, []
        for given in ticket.inputs:
            if given.logits_policy is None:
                continue
            seq = running[given.metadata.seq_id]
            if (stream := self._streams.get(seq)) is None:
                self._first_token(seq, now)
            else:
                made = min(self._steps - stream.zero, seq.max_tokens)
                if (unseen := made - len(seq.out) - 1) > 0:
                    seq.scheduled -= 1  # as it was when the step was planned
                    add_drafts(seq, given, [_OUTPUT_TOKEN] * unseen)
                    seq.scheduled += 1
                slack = seq.due.at - now if seq.due else math.inf
                stream.unseen_until = now + min(_SLACK_SITTING_OUT * slack, self._scenario.lag)
            sampled.append(Sampled([_OUTPUT_TOKEN] * (1 + given.metadata.drafts)))
        return StepResult(sampled)

    def progress(self) -> int:
        return self._steps

    def run_on(self, plan: StepPlan, until: float) -> None:
        """Repeat the step, if it only decodes, as long as the next plan would be the same."""
        running = self.scheduler.running
        if not plan.decodes == len(plan.inputs) > 0 or len(running) > len(self._streams):
            return
        if not any(seq.yielding for seq in running):
            self.meter.steps = max(1, self._next_end - self._steps)
            self.stop_by(min(until, self._began + self._scenario.lag))

    def stop_by(self, moment: float) -> None:
        """End a run with the step that is under way at `moment`."""
        if (steps := self.meter.steps) > 1:
            steps = bisect_left(range(steps), moment - self._began, lo=1, key=self._decode_seconds)
            self.meter.steps, self.ends_at = steps, self._began + self._decode_seconds(steps)

    def _first_token(self, seq: BatchSeq, now: float) -> None:
        """Of its stay here."""
        made, last = self._decoded.stopped.get(_name(seq), (0, now))
        if made:
            self._decoded.gaps[round(now - last, 4)] += 1
        self._decoded.stopped[_name(seq)] = min(made + 1, seq.max_tokens), now

    def _follow(self) -> None:
        """Take note of the streams that have begun or stopped decoding."""
        streams, stopped, changed = self._streams, self._decoded.stopped, False
        for seq in [seq for seq in streams if seq.table is None or seq.prefilling]:
            stream, changed = streams.pop(seq), True
            self._context -= len(seq.request.prompt) - stream.zero
            stopped[_name(seq)] = self._steps - stream.zero, self._stepped_at
        if len(streams) < len(self.scheduler.running):
            for seq in self.scheduler.running:
                if seq.out and not (seq.prefilling or seq in streams):
                    made, last = stopped.pop(_name(seq), (0, self._began))
                    made = min(max(made, len(seq.out)), seq.max_tokens - 1)
                    streams[seq], changed = _Stream(self._steps - made), True
                    self._context += len(seq.request.prompt) - streams[seq].zero
                    self._resumed.append(last)
        if changed:
            self._find_next_end()

    def _find_next_end(self) -> int:
        ends = (stream.zero + seq.max_tokens for seq, stream in self._streams.items() if seq.table)
        self._next_end = min(ends, default=0)
        return self._next_end

    def _decode_seconds(self, steps: int) -> float:
        """Each step lengthens every stream by one token."""
        grown = len(self._streams) * (self._steps + (steps - 1) / 2)
        scenario = self._scenario
        return steps * (scenario.step_seconds + (self._context + grown) * scenario.context_seconds)

    def _fetch(self, fetch: Fetch) -> None:
        tokens = sum(block.span.length for block in fetch.blocks if block.lane == 0)
        if fetch.lender is None:
            start = max(self._began, self._host_free_at)
            done = self._host_free_at = start + tokens / self._scenario.promotion_rate
        else:
            start = max(self._began, self._peers_free_at)
            done = self._peers_free_at = start + tokens / self._scenario.pull_rate
        self._fetched_at(done, fetch)


def _name(seq: BatchSeq) -> str:
    return seq.request.request_id.partition(".")[0]
