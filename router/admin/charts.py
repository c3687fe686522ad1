"""One model's recent work, from its groups' counters and all gateways' journals."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import Struct

from kvmesh.cluster.protocol.messages import Counters
from kvmesh.router.fleet import Fleet
from kvmesh.router.fleet.journal import ClusterEvent, EventKind, HotPrefix, Routing

POINT_SECONDS = 1.0
_POINTS = 180
_RATE_POINTS = 3  # token rates are means over this many points
_WINDOW_POINTS = 10  # and hit rate and first-token time over this many
_HOT_PREFIXES = 8
_OWN_EVENTS = EventKind.FAILOVER, EventKind.ADAPTER  # the other kinds are seen by every gateway


class ModelReport(Struct):
    """What only one gateway knows of a model."""

    routings: list[Routing]
    events: list[ClusterEvent]
    prefixes: list[HotPrefix]
    first_tokens: list[tuple[float, float]]

    @classmethod
    def of(cls, fleet: Fleet) -> "ModelReport":
        journal = fleet.journal
        return cls(
            routings=list(journal.routings),
            events=[event for event in journal.events if event.kind in _OWN_EVENTS],
            prefixes=journal.hottest(2 * _HOT_PREFIXES),
            first_tokens=list(journal.first_tokens),
        )


class Point(Struct):
    time: float
    output_rate: float  # tokens a second
    prefill_rate: float
    hit_rate: float | None  # None, like the next two, while no prompt arrives
    first_token_p50: float | None
    first_token_p90: float | None


class PrefixView(Struct):
    id: str
    tokens: int
    hits: int
    holders: dict[str, str]  # each group's fastest tier


@dataclass
class _Work:
    """What all groups did between two points."""

    seconds: float = 0.0
    output: int = 0
    prefill: int = 0
    reused: int = 0
    preemptions: int = 0
    evictions: int = 0

    def add(self, counters: Counters, sign: int) -> None:
        self.output += sign * counters.generated_tokens
        self.prefill += sign * counters.prefill_tokens
        self.preemptions += sign * counters.preemptions
        self.evictions += sign * counters.evictions
        self.reused += sign * sum(counters.hit_tokens.values())


class Charts:
    def __init__(self) -> None:
        self.history: deque[Point] = deque(maxlen=_POINTS)
        self.work: deque[_Work] = deque(maxlen=_WINDOW_POINTS)
        self._counters: dict[str, Counters] = {}

    def add_point(self, fleet: Fleet, others: Sequence[ModelReport], seconds: float) -> None:
        work = _Work(seconds)
        members = fleet.registry.members
        counters = {group: m.load.counters for group, m in members.items() if m.load.counters}
        for group in counters.keys() & self._counters.keys():
            work.add(counters[group], 1)
            if counters[group].steps >= self._counters[group].steps:  # else it has loaded anew
                work.add(self._counters[group], -1)
        self._counters = counters
        self.work.append(work)

        recent = list(self.work)[-_RATE_POINTS:]
        elapsed = sum(part.seconds for part in recent)
        reused = sum(part.reused for part in self.work)
        prompted = reused + sum(part.prefill for part in self.work)
        now = fleet.clock.time()
        since = now - _WINDOW_POINTS * POINT_SECONDS
        sources = [fleet.journal.first_tokens, *(r.first_tokens for r in others)]
        waits = sorted(wait for source in sources for when, wait in source if when > since)
        self.history.append(
            Point(
                time=now,
                output_rate=sum(part.output for part in recent) / elapsed,
                prefill_rate=sum(part.prefill for part in recent) / elapsed,
                hit_rate=reused / prompted if prompted else None,
                first_token_p50=waits[len(waits) // 2] if waits else None,
                first_token_p90=waits[len(waits) * 9 // 10] if waits else None,
            )
        )


def hot_prefixes(fleet: Fleet, others: Sequence[ModelReport]) -> list[PrefixView]:
    now = fleet.clock.time()
    views: dict[bytes, PrefixView] = {}
    heat: dict[bytes, float] = {}
    theirs = [prefix for report in others for prefix in report.prefixes]
    for prefix in fleet.journal.hottest(2 * _HOT_PREFIXES) + theirs:
        span = prefix.hash
        if span not in views:
            tiers = fleet.registry.index.holders(span)
            holders = {group: tier.name.lower() for group, tier in tiers.items()}
            views[span] = PrefixView(span[:4].hex(), prefix.tokens, 0, holders)
        views[span].hits += prefix.hits
        heat[span] = heat.get(span, 0.0) + prefix.heat_at(now)
    return [views[span] for span in sorted(heat, key=lambda s: -heat[s])[:_HOT_PREFIXES]]
