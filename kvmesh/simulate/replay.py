"""One replay of a trace at one speed: a gateway's index and router before simulated groups."""

import math
from collections import Counter, deque
from copy import deepcopy
from dataclasses import dataclass, replace
from statistics import fmean

from numpy import percentile

from kvmesh.cluster.cache.format import CacheFormat
from kvmesh.cluster.cache.identity import CacheRepresentation
from kvmesh.cluster.cache.layout import HIDDEN_LANE, CacheLayout, Lane, LaneKind
from kvmesh.cluster.index import BlockIndex, CopyAdvice
from kvmesh.cluster.protocol.messages import Update
from kvmesh.router.routing import Decision, Flight, Policy, Router
from kvmesh.simulate.cache import LruOrder, TieredCache
from kvmesh.simulate.request import Sequence, TracePrompt
from kvmesh.simulate.scenario import Scenario
from kvmesh.simulate.simulated_group import SimulatedGroup
from kvmesh.simulate.trace import Trace, TraceRequest
from kvmesh.worker.cache.eviction import EvictionOrder

_GAP_DIGITS = 4
_LANE = Lane(LaneKind.PAGED, CacheRepresentation.KEY_VALUE, (0,), 1)


@dataclass(frozen=True)
class Setup:
    """A way to run the cluster."""

    name: str
    policy: Policy
    lru: bool  # plain LRU eviction, in place of kvmesh's


@dataclass(frozen=True)
class Outcome:
    speed: float
    attainment: float  # the share of requests that met both targets
    refused: int
    set_aside: int  # requests that triage sent to the longest queue
    handed_over: int  # requests that left a prefill group to decode
    hit_rate: float  # this and the next two: shares of all prompt tokens
    host_rate: float
    pull_rate: float
    first_token_mean: float  # this and the rest: seconds
    first_token_p50: float
    first_token_p90: float
    first_token_p99: float
    token_p90: float  # of each request's mean
    token_gap_p50: float  # this and the next: of all gaps between two tokens
    token_gap_p99: float
    latency_mean: float  # from arrival to the last token


class Replay:
    def __init__(self, trace: Trace, scenario: Scenario, setup: Setup, speed: float) -> None:
        self._trace, self._scenario, self._speed = trace, scenario, speed
        self._advice = None if setup.lru else CopyAdvice()
        self._index = BlockIndex(self._advice)
        self._router = Router(self._index, deepcopy(setup.policy), seed=0)
        self._groups: dict[str, SimulatedGroup] = {}
        self._updates: deque[tuple[float, str, Update]] = deque()  # on their way to the gateway
        self._deltas: deque[tuple[float, Flight, bool]] = deque()  # likewise; True is the last
        self._flights: dict[Sequence, Flight] = {}
        self._handovers: dict[Sequence, tuple[Sequence, Decision]] = {}  # by their prefills
        self._gaps: Counter[float] = Counter()
        self._served: list[Sequence] = []
        self._missed = self._refused = self._set_aside = 0

        size = trace.block_size
        layout = CacheLayout(CacheFormat("simulated", size), (_LANE, HIDDEN_LANE), 1)
        order = LruOrder if setup.lru else EvictionOrder
        self._decoders = [str(number) for number in range(scenario.groups)]
        self._prefillers = [f"prefill {number}" for number in range(scenario.prefill_groups)]
        self._pool_tokens: dict[str, int] = {}
        for name in self._decoders + self._prefillers:
            own = scenario.for_prefill_groups() if name in self._prefillers else scenario
            self._pool_tokens[name] = own.device_tokens // size * size
            cache = TieredCache(own.device_tokens // size, own.host_tokens // size, order)
            self._groups[name] = SimulatedGroup(own, size, cache, self._groups, self)
            self._index.add_group(name, layout)
            self._router.add_group(name, layout, self._pool_tokens[name], own.max_num_seqs)

    def run(self, give_up: bool = False) -> Outcome | None:
        """With `give_up`, return None as soon as too many requests have missed the targets."""
        requests = self._trace.requests
        allowed = len(requests) * (1 - self._scenario.attainment) + 1e-9 if give_up else math.inf
        for number, request in enumerate(requests):
            arrival = request.arrival / self._speed
            self._run_until(arrival)
            if self._missed > allowed:
                return None
            self._arrive(number, request, arrival)
        self._run_until(math.inf)
        return None if self._missed > allowed else self._outcome()

    def prefilled(self, sequence: Sequence) -> None:
        due = sequence.first_token + self._scenario.event_delay
        self._deltas.append((due, self._flights[sequence], False))
        if first := sequence.prefill:
            self.decoded(1, sequence.first_token - first.first_token)
            sequence.first_token = first.first_token
        else:
            self._missed += self._late(sequence)

    def decoded(self, tokens: int, gap: float) -> None:
        self._gaps[round(gap, _GAP_DIGITS)] += tokens

    def finished(self, sequence: Sequence) -> None:
        due = sequence.finish + self._scenario.event_delay
        self._deltas.append((due, self._flights.pop(sequence), True))
        if handover := self._handovers.pop(sequence, None):
            self._hand_over(*handover, sequence.finish)
            return
        slow = _token_seconds(sequence) > self._scenario.token_seconds
        self._missed += slow and not self._late(sequence)
        self._served.append(sequence)

    def _late(self, sequence: Sequence) -> bool:
        return sequence.first_token - sequence.arrival > self._scenario.first_token_seconds

    def _run_until(self, moment: float) -> None:
        groups = self._groups
        while True:
            name = min(groups, key=lambda name: groups[name].wake_at)
            now = groups[name].wake_at
            self._deliver(min(now, moment))
            if now >= moment:
                return
            self._updates.append((now + self._scenario.event_delay, name, groups[name].advance()))

    def _deliver(self, now: float) -> None:
        while self._updates and self._updates[0][0] <= now:
            _, name, update = self._updates.popleft()
            self._index.apply(name, update)
            self._router.observe(name, update.load, update.submits)
        while self._deltas and self._deltas[0][0] <= now:
            _, flight, last = self._deltas.popleft()
            (self._router.finished if last else self._router.prefilled)(flight)
        if self._advice:
            for name, copies in self._advice.take().items():
                self._groups[name].cache.advise(copies)

    def _arrive(self, number: int, request: TraceRequest, now: float) -> None:
        router, output = self._router, request.output_length
        among = self._with_room(self._decoders, request.input_length + output)
        if not among:
            self._refused += 1
            self._missed += 1
            return
        prompt = TracePrompt(request, self._trace.block_size)
        prefillers = self._with_room(self._prefillers, len(prompt) + 1)
        split = router.split(prompt, among, prefillers)  # a router cannot know the output's length
        decision = split.prefill or split.decode
        sequence = Sequence(number, now, prompt.chain, len(prompt), output, decision.pull_from)
        if split.prefill and output > 1:
            first = replace(sequence, output_length=1)
            sequence.lender, sequence.prefill = decision.group, first
            self._flights[sequence] = router.sent(split.decode)
            self._groups[split.decode.group].expect()
            self._handovers[first] = sequence, split.decode
            sequence = first
        self._set_aside += split.decode.chosen.set_aside
        self._flights[sequence] = router.sent(decision)
        self._groups[decision.group].submit(sequence, now)

    def _with_room(self, names: list[str], tokens: int) -> list[str]:
        most, waiting = self._scenario.max_waiting, self._router.waiting
        return [
            name for name in names if waiting(name) < most and tokens <= self._pool_tokens[name]
        ]

    def _hand_over(self, sequence: Sequence, decision: Decision, now: float) -> None:
        self._router.finished(self._flights[sequence])
        self._flights[sequence] = self._router.sent(decision)
        self._groups[decision.group].submit(sequence, now)

    def _outcome(self) -> Outcome:
        served, tokens = self._served, self._trace.input_tokens
        first = [sequence.first_token - sequence.arrival for sequence in served] or [0.0]
        prompts = [sequence.prefill or sequence for sequence in served]
        return Outcome(
            speed=self._speed,
            attainment=1 - self._missed / len(self._trace.requests),
            refused=self._refused,
            set_aside=self._set_aside,
            handed_over=sum(sequence.prefill is not None for sequence in served),
            hit_rate=sum(sequence.cached_tokens for sequence in prompts) / tokens,
            host_rate=sum(sequence.host_tokens for sequence in prompts) / tokens,
            pull_rate=sum(sequence.pulled_tokens for sequence in prompts) / tokens,
            first_token_mean=fmean(first),
            first_token_p50=float(percentile(first, 50)),
            first_token_p90=float(percentile(first, 90)),
            first_token_p99=float(percentile(first, 99)),
            token_p90=float(percentile(list(map(_token_seconds, served)) or [0.0], 90)),
            token_gap_p50=_quantile(self._gaps, 0.5),
            token_gap_p99=_quantile(self._gaps, 0.99),
            latency_mean=fmean([each.finish - each.arrival for each in served] or [0.0]),
        )


def _quantile(counts: Counter[float], share: float) -> float:
    left = share * counts.total()
    for value in sorted(counts):
        if (left := left - counts[value]) <= 0:
            return value
    return 0.0


def _token_seconds(sequence: Sequence) -> float:
    return (sequence.finish - sequence.first_token) / max(sequence.output_length - 1, 1)
