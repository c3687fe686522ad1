"""One replay of a trace at one speed, against a simulated cluster."""

import math
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from kvmesh.cluster.errors import RequestError
from kvmesh.cluster.protocol.request import Delta, GenerateRequest, SamplingParams
from kvmesh.router.fleet.generation import LiveGeneration
from kvmesh.router.routing import Policy
from kvmesh.simulate.cluster import SimulatedCluster
from kvmesh.simulate.outcome import Client, Measure, Outcome, Tally, Work
from kvmesh.simulate.scenario import Scenario
from kvmesh.simulate.timeline import Timeline
from kvmesh.simulate.trace import Trace, TraceRequest

# A replay's time goes into the cache's work for each block. With no more than these to the mean
# prompt, it stays short. Reuse is exact to the token, whatever their size.
_MOST_BLOCKS = 48
_LEAST_POOL_BLOCKS = 128
_REPORTS = 100  # of a replay's progress
_START = 1.0  # of the trace, on the virtual clock; the groups have joined by then


@dataclass(frozen=True)
class Setup:
    """A way to run the cluster."""

    name: str
    policy: Policy

    @property
    def settings(self) -> dict[str, float | None]:
        """The policy's thresholds and switches; None for one that is turned off."""
        values = {k: v for k, v in vars(self.policy).items() if not k.startswith("_")}
        return {name: None if value == math.inf else value for name, value in values.items()}


def block_size_for(trace: Trace, scenario: Scenario) -> int:
    if scenario.block_size:
        return scenario.block_size
    size, mean = trace.block_size, trace.input_tokens / len(trace.requests)
    while mean > _MOST_BLOCKS * size and scenario.device_tokens >= 2 * size * _LEAST_POOL_BLOCKS:
        size *= 2
    return size


class Replay:
    def __init__(self, trace: Trace, scenario: Scenario, setup: Setup, speed: float) -> None:
        self._trace, self._scenario, self._speed = trace, scenario, speed
        self._timeline = Timeline()
        self._tally = Tally(scenario, len(trace.requests))
        self._open: dict[str, tuple[Client, LiveGeneration]] = {}
        self._cached_tokens = 0
        self._start = _START + scenario.event_delay
        self.arrived = 0.0  # the share of the requests
        size = block_size_for(trace, scenario)
        self._context = scenario.device_tokens // size * size
        self._cluster = SimulatedCluster(scenario, size, setup.policy, self._timeline, self._heard)

    def run(
        self, measure: Measure | None = None, report: Callable[[float], None] | None = None
    ) -> Outcome | None:
        """With a `measure`, return None as soon as the replay has failed by that."""
        timeline, requests = self._timeline, self._trace.requests
        for number, request in enumerate(requests):
            if report and number % (len(requests) // _REPORTS + 1) == 0:
                report(self.arrived)
            arrival = self._start + request.arrival / self._speed
            timeline.run_until(arrival)
            if measure and self._tally.has_failed(measure):
                return None
            timeline.now = arrival
            self._arrive(str(number), request)
            self.arrived = (number + 1) / len(requests)
        timeline.run_until(math.inf)
        assert not self._open, "the cluster has lost a request"
        if measure and self._tally.has_failed(measure):
            return None
        return self._tally.outcome(self._speed, self._work(), self._cluster.decoded.gaps)

    def waits(self) -> list[tuple[float, float]]:
        """For each request that was served: when the trace has it, and its wait over its target."""
        target = self._scenario.first_token_target
        return [
            ((client.arrival - self._start) * self._speed, client.wait / target(client.prompt))
            for client in self._tally.served
        ]

    def _arrive(self, name: str, request: TraceRequest) -> None:
        if request.input_length + request.output_length > self._context:
            self._tally.refuse()
            return
        sampling = SamplingParams(request.output_length)
        try:
            generation = self._cluster.dispatcher.start(
                GenerateRequest(name, self._prompt(request), sampling)
            )
        except RequestError:
            self._tally.refuse()
            return
        client = Client(self._timeline.now, request.input_length, request.output_length)
        self._open[name] = client, generation

    def _prompt(self, request: TraceRequest) -> list[int]:
        """Each block's number stands for all its tokens. A list of them would take too long."""
        tokens, size = array("I"), self._trace.block_size
        tokens.frombytes(b"".join([array("I", (n,)).tobytes() * size for n in request.blocks]))
        del tokens[request.input_length :]
        return cast(list[int], tokens)

    def _heard(self, deltas: list[Delta]) -> None:
        """Times are those at which the group made the tokens."""
        now = self._timeline.now - self._scenario.event_delay
        for delta in deltas:
            if delta.cached_tokens is None and delta.finish is None:
                continue
            if (entry := self._open.get(delta.request_id)) is None:
                continue
            client, generation = entry
            if generation.first_token_at is not None and not client.first_token:
                self._tally.begin(client, now)
            if not generation.unfinished:
                self._cached_tokens += generation.cached_tokens
                self._tally.finish(client, now)
                del self._open[delta.request_id]

    def _work(self) -> Work:
        counters = [group.cache.counters for group in self._cluster.groups.values()]
        tokens, registry = self._trace.input_tokens, self._cluster.metrics.registry

        def count(name: str, **labels: str) -> int:
            return int(registry.get_sample_value(f"kvmesh_{name}_total", labels) or 0)

        return Work(
            handed_over=count("handovers"),
            rebound=count("moves", state="waiting"),
            migrated=count("moves", state="decoding"),
            pauses=sum(each.pauses for each in counters),
            hit_rate=self._cached_tokens / tokens,
            host_rate=sum(each.host_hit_tokens for each in counters) / tokens,
            pull_rate=sum(each.peer_hit_tokens for each in counters) / tokens,
        )
