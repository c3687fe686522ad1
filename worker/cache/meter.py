"""Measures how fast a group computes and fetches, for the router's predictions."""

from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple

from kvmesh.cluster.clock import Clock
from kvmesh.cluster.protocol.messages import UNMEASURED_HOST_RATIO, Rates

_MEMORY = 0.9  # the share of the past that each new measurement leaves standing
# Fewer tokens than these say more about a fixed cost than about a rate.
_LEAST_PREFILL = 16
_LEAST_FETCH = 256
# The router avoids a source that seems slow, so one bad measurement must not stand for ever.
_FETCH_MEMORY_SECONDS = 120.0
# Tokens a second, before any prefill is measured. It is low, so that no sound fetch is given up.
_UNMEASURED_PREFILL = 100.0
_REPLY_MEMORY = 0.98  # replies differ far more than steps do
# What a prefix may take to arrive, beyond the time that computing it would take.
PATIENCE_SECONDS = 5.0


class Source(Enum):
    """Where cached tokens came from, if they were not on the device."""

    HOST = "host"
    DISK = "disk"
    PEER = "peer"


class WarmUp(NamedTuple):
    """What a group measured before it served."""

    step_seconds: float
    prefill_tokens: int
    prefill_seconds: float


class _Ratio:
    """Recent amount over recent time, so that large jobs weigh more than small ones."""

    def __init__(self, memory: float = _MEMORY) -> None:
        self._memory = memory
        self._above = self._below = 0.0

    def add(self, above: float, below: float) -> None:
        self._above = self._above * self._memory + above
        self._below = self._below * self._memory + below

    @property
    def value(self) -> float:
        return self._above / self._below if self._below else 0.0


class Meter:
    def __init__(self, clock: Clock, warm_up: WarmUp | None = None) -> None:
        self._clock = clock
        self._step = _Ratio()
        self._prefill = _Ratio()
        self._reply = _Ratio(_REPLY_MEMORY)
        self._last_step = 0.0, 0.0  # when it ended, and how long it took
        self._sources: dict[Source, _Ratio] = {}
        self._measured_at: dict[Source, float] = {}
        if warm_up is not None:
            self._measure(0, warm_up.step_seconds)
            self._measure(warm_up.prefill_tokens, warm_up.prefill_seconds)

    def stepped(self, prefill_tokens: int, seconds: float) -> None:
        self._last_step = self._clock.monotonic(), seconds
        self._measure(prefill_tokens, seconds)

    def _measure(self, prefill_tokens: int, seconds: float) -> None:
        if not prefill_tokens:
            self._step.add(seconds, 1)
        elif prefill_tokens >= _LEAST_PREFILL:
            self._prefill.add(prefill_tokens, max(seconds - self._step.value, seconds / 2))

    def replied(self, tokens: int) -> None:
        self._reply.add(tokens, 1)

    @property
    def step_seconds(self) -> float:
        return self._step.value

    @property
    def prefill_rate(self) -> float:
        return self._prefill.value or _UNMEASURED_PREFILL

    @property
    def host_rate(self) -> float:
        return self._fetch_rate(Source.HOST) or UNMEASURED_HOST_RATIO * self.prefill_rate

    def seconds_to_resume(self, cached: int, computed: int) -> float:
        """For a sequence that has room, if its cached tokens are on the host by then."""
        return cached / self.host_rate + computed / self.prefill_rate + self.step_seconds

    def fetched(self, tokens: Mapping[Source, int], seconds: float) -> None:
        """A job that mixed tiers cannot tell their speeds apart, and is left out."""
        if len(tokens) == 1 and sum(tokens.values()) >= _LEAST_FETCH:
            ((source, count),) = tokens.items()
            # News of a job waits for the step under way, which would make a small one seem slow.
            ended, step = self._last_step
            if ended > self._clock.monotonic() - seconds:
                seconds = max(seconds - step / 2, seconds / 4)
            if not self._fetch_rate(source):
                self._sources[source] = _Ratio()
            self._sources[source].add(count, seconds)
            self._measured_at[source] = self._clock.monotonic()

    def patience(self, tokens: int) -> float:
        """The seconds for which it is worth waiting for that many cached tokens."""
        return PATIENCE_SECONDS + tokens / self.prefill_rate

    def rates(self) -> Rates:
        return Rates(
            step_seconds=self._step.value,
            prefill=self._prefill.value,
            host=self._fetch_rate(Source.HOST),
            disk=self._fetch_rate(Source.DISK),
            pull=self._fetch_rate(Source.PEER),
            reply_tokens=self._reply.value,
        )

    def _fetch_rate(self, source: Source) -> float:
        at = self._measured_at.get(source)
        fresh = at is not None and self._clock.monotonic() - at < _FETCH_MEMORY_SECONDS
        return self._sources[source].value if fresh else 0.0
