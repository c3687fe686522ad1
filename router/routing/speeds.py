"""The speeds that the router reckons with, pooled from what the groups have measured."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median

from kvmesh.cluster.index import Match
from kvmesh.cluster.protocol.messages import (
    UNMEASURED_HOST_RATIO,
    UNMEASURED_REPLY,
    Rates,
)

# Guesses that stand until the first measurement. Only their ratios affect a choice. They make
# every transfer look cheaper than a prefill, since one that is never tried is never measured.
_PREFILL = 10_000.0
_STEP_TOKENS = 100
_DISK_RATIO = 4.0
_PULL_RATIO = 4.0


@dataclass(frozen=True, slots=True)
class Speeds:
    """Medians over the groups, so that one bad measurement cannot starve a group of work."""

    step_seconds: float
    prefill: float  # this and the rest: tokens a second
    host: float
    disk: float
    pull: float
    reply_tokens: float

    @classmethod
    def pooled(cls, rates: list[Rates]) -> "Speeds":
        prefill = _measured(r.prefill for r in rates) or _PREFILL
        return cls(
            step_seconds=_measured(r.step_seconds for r in rates) or _STEP_TOKENS / prefill,
            prefill=prefill,
            host=_measured(r.host for r in rates) or UNMEASURED_HOST_RATIO * prefill,
            disk=_measured(r.disk for r in rates) or _DISK_RATIO * prefill,
            pull=_measured(r.pull for r in rates) or _PULL_RATIO * prefill,
            reply_tokens=_measured(r.reply_tokens for r in rates) or UNMEASURED_REPLY,
        )

    def promotion_seconds(self, match: Match) -> float:
        return match.host / self.host + match.disk / self.disk


def _measured(values: Iterable[float]) -> float:
    known = [value for value in values if value > 0]
    return median(known) if known else 0.0
