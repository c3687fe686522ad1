"""What a replay's clients saw, and whether that meets each measure's targets."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from statistics import fmean

from numpy import percentile

from kvmesh.router.routing.targets import BOUND
from kvmesh.simulate.scenario import Scenario


class Measure(Enum):
    FAIR_CAPACITY = "fair_capacity"
    CAPACITY = "capacity"


@dataclass(frozen=True)
class Work:
    """What the cluster counted."""

    handed_over: int  # requests that left a prefill group to decode
    rebound: int  # moves of sequences that were waiting
    migrated: int  # and of those that were decoding
    pauses: int
    hit_rate: float  # this and the next two: shares of all prompt tokens
    host_rate: float
    pull_rate: float


@dataclass(frozen=True)
class Outcome(Work):
    speed: float
    fair_attainment: float  # this and the next: the share of requests that met both targets
    attainment: float
    refused: int
    longest_wait: float  # for a first token, as a multiple of its target
    first_token_mean: float  # this and the rest: seconds
    first_token_p50: float
    first_token_p90: float
    first_token_p99: float
    token_p90: float  # of each request's mean
    token_gap_p50: float  # this and the next two: of all gaps between two tokens
    token_gap_p99: float
    token_gap_max: float
    latency_mean: float  # from arrival to the last token


@dataclass(slots=True)
class Client:
    arrival: float
    prompt: int
    output: int
    first_token: float = 0.0
    last_token: float = 0.0

    @property
    def wait(self) -> float:
        return self.first_token - self.arrival

    @property
    def token_seconds(self) -> float:
        return (self.last_token - self.first_token) / max(self.output - 1, 1)


class Tally:
    def __init__(self, scenario: Scenario, requests: int) -> None:
        self._scenario, self._requests = scenario, requests
        self.served: list[Client] = []
        self._missed = dict.fromkeys(Measure, 0)
        self._refused, self._longest_wait = 0, 0.0

    def refuse(self) -> None:
        self._refused += 1
        self._miss(True, True)

    def begin(self, client: Client, now: float) -> None:
        client.first_token = now
        times = client.wait / self._scenario.first_token_target(client.prompt)
        self._longest_wait = max(self._longest_wait, times)
        self._miss(*self._late(client))

    def finish(self, client: Client, now: float) -> None:
        client.last_token = now
        self.served.append(client)
        if client.token_seconds > self._scenario.token_seconds:
            self._miss(*(not late for late in self._late(client)))

    def has_failed(self, measure: Measure) -> bool:
        """Already, whatever becomes of the other requests."""
        scenario, best = self._scenario, 1 - self._missed[measure] / self._requests + 1e-9
        if measure is Measure.CAPACITY:
            return best < scenario.attainment
        return best < scenario.fair_attainment or self._refused > 0 or self._longest_wait >= BOUND

    def outcome(self, speed: float, work: Work, gaps: Counter[float]) -> Outcome:
        served = self.served
        first = [client.wait for client in served] or [0.0]
        return Outcome(
            **vars(work),
            speed=speed,
            fair_attainment=1 - self._missed[Measure.FAIR_CAPACITY] / self._requests,
            attainment=1 - self._missed[Measure.CAPACITY] / self._requests,
            refused=self._refused,
            longest_wait=self._longest_wait,
            first_token_mean=fmean(first),
            first_token_p50=_percentile(first, 50),
            first_token_p90=_percentile(first, 90),
            first_token_p99=_percentile(first, 99),
            token_p90=_percentile([client.token_seconds for client in served] or [0.0], 90),
            token_gap_p50=_quantile(gaps, 0.5),
            token_gap_p99=_quantile(gaps, 0.99),
            token_gap_max=_quantile(gaps, 1.0),
            latency_mean=fmean([each.last_token - each.arrival for each in served] or [0.0]),
        )

    def _late(self, client: Client) -> tuple[bool, bool]:
        scenario, wait = self._scenario, client.wait
        return wait > scenario.first_token_target(
            client.prompt
        ), wait > scenario.first_token_seconds

    def _miss(self, fair: bool, lax: bool) -> None:
        self._missed[Measure.FAIR_CAPACITY] += fair
        self._missed[Measure.CAPACITY] += lax


def _quantile(counts: Counter[float], share: float) -> float:
    left = share * counts.total()
    for value in sorted(+counts):
        if (left := left - counts[value]) <= 0:
            return value
    return 0.0


def _percentile(values: Sequence[float], percent: int) -> float:
    return float(percentile(values, percent))
