"""Measures how fast a group computes and fetches, for the router's predictions."""

from collections.abc import Mapping
from enum import Enum

from cluster.messages import Rates

_MEMORY = 0.9  # the share of the past that each new measurement leaves standing
_LEAST_PREFILL = 16  # tokens; fewer say more about a step's fixed cost than about the rate


class Source(Enum):
    """Where cached tokens came from, if they were not on the device."""

    HOST = "host"
    DISK = "disk"
    PEER = "peer"


class _Ratio:
    """Recent amount over recent time, so that large jobs weigh more than small ones."""

    def __init__(self) -> None:
        self._above = self._below = 0.0

    def add(self, above: float, below: float) -> None:
        self._above = self._above * _MEMORY + above
        self._below = self._below * _MEMORY + below

    @property
    def value(self) -> float:
        return self._above / self._below if self._below else 0.0


class Meter:
    def __init__(self) -> None:
        self._step = _Ratio()
        self._prefill = _Ratio()
        self._sources = {source: _Ratio() for source in Source}

    def stepped(self, prefill_tokens: int, seconds: float) -> None:
        if not prefill_tokens:
            self._step.add(seconds, 1)
        elif prefill_tokens >= _LEAST_PREFILL:
            self._prefill.add(prefill_tokens, max(seconds - self._step.value, seconds / 2))

    def fetched(self, tokens: Mapping[Source, int], seconds: float) -> None:
        """A job that mixed tiers cannot tell their speeds apart, and is left out."""
        if len(tokens) == 1:
            ((source, count),) = tokens.items()
            self._sources[source].add(count, seconds)

    def rates(self) -> Rates:
        return Rates(
            step_seconds=self._step.value,
            prefill=self._prefill.value,
            host=self._sources[Source.HOST].value,
            disk=self._sources[Source.DISK].value,
            pull=self._sources[Source.PEER].value,
        )
