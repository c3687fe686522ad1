"""Joins all gateways' reports and the groups' counters into one picture of the cluster.

Once a second it swaps reports with the other gateways, if there are any, and adds a point to the
charts. So /metrics and the page show the same whichever gateway answers.
"""

import asyncio
import logging
from collections import deque
from dataclasses import dataclass

from msgspec import Struct, msgpack

from kvmesh.cluster.protocol.messages import Counters
from kvmesh.router.admin.gateway_clears import ClearNews, GatewayClears
from kvmesh.router.admin.hints import hints
from kvmesh.router.admin.metrics import (
    MetricFamily,
    expert_exposition,
    exposition,
    gateway_families,
    group_families,
)
from kvmesh.router.admin.views import ClusterView, cluster_view
from kvmesh.router.fleet import Fleet
from kvmesh.router.fleet.discovery import DIRECTORY_TIMEOUT
from kvmesh.router.fleet.journal import RECENT, ClusterEvent, EventKind, HotPrefix, Routing

log = logging.getLogger(__name__)

_PERIOD_SECONDS = 1.0
_POINTS = 180
_RATE_POINTS = 3  # token rates are means over this many points
_WINDOW_POINTS = 10  # and hit rate and first-token time over this many
_HOT_PREFIXES = 8


class GatewayReport(Struct):
    """What only one gateway knows."""

    families: list[MetricFamily]
    routings: list[Routing]
    failovers: list[ClusterEvent]
    prefixes: list[HotPrefix]
    first_tokens: list[tuple[float, float]]
    clears: ClearNews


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


class Overview(Struct):
    time: float
    cluster: ClusterView
    gateways: int
    hints: list[str]
    history: list[Point]
    prefixes: list[PrefixView]
    routings: list[Routing]  # this and the events: newest first
    events: list[ClusterEvent]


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


class Monitor:
    def __init__(self, fleet: Fleet, clears: GatewayClears) -> None:
        self._fleet = fleet
        self._clock = fleet.clock
        self._clears = clears
        self._others: list[GatewayReport] = []
        self._history: deque[Point] = deque(maxlen=_POINTS)
        self._work: deque[_Work] = deque(maxlen=_WINDOW_POINTS)
        self._counters: dict[str, Counters] = {}

    async def run(self) -> None:
        """Watch until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            if self._fleet.config.gateways > 1:
                tasks.create_task(self._exchange_reports())
            while True:
                began = self._clock.monotonic()
                await asyncio.sleep(_PERIOD_SECONDS)
                self._add_point(self._clock.monotonic() - began)

    def metrics(self) -> bytes:
        families = gateway_families(self._fleet)
        families += (family for report in self._others for family in report.families)
        families += group_families(cluster_view(self._fleet).groups)
        return exposition(families) + expert_exposition(self._fleet)

    def overview(self) -> Overview:
        routings, events = list(self._fleet.journal.routings), list(self._fleet.journal.events)
        for report in self._others:
            routings += report.routings
            events += report.failovers  # the other kinds are seen by every gateway
        cluster = cluster_view(self._fleet)
        return Overview(
            time=self._clock.time(),
            cluster=cluster,
            gateways=1 + len(self._others),
            hints=hints(
                self._fleet.config,
                cluster,
                preemptions=sum(work.preemptions for work in self._work),
                evictions=sum(work.evictions for work in self._work),
                hit_rate=self._history[-1].hit_rate if self._history else None,
            ),
            history=list(self._history),
            prefixes=self._prefixes(),
            routings=sorted(routings, key=lambda routing: -routing.time)[:RECENT],
            events=sorted(events, key=lambda event: -event.time)[:RECENT],
        )

    def _prefixes(self) -> list[PrefixView]:
        now = self._clock.time()
        views: dict[bytes, PrefixView] = {}
        heat: dict[bytes, float] = {}
        theirs = [prefix for report in self._others for prefix in report.prefixes]
        for prefix in self._fleet.journal.hottest(2 * _HOT_PREFIXES) + theirs:
            span = prefix.hash
            if span not in views:
                tiers = self._fleet.registry.index.holders(span)
                holders = {group: tier.name.lower() for group, tier in tiers.items()}
                views[span] = PrefixView(span[:4].hex(), prefix.tokens, 0, holders)
            views[span].hits += prefix.hits
            heat[span] = heat.get(span, 0.0) + prefix.heat_at(now)
        return [views[span] for span in sorted(heat, key=lambda s: -heat[s])[:_HOT_PREFIXES]]

    async def _exchange_reports(self) -> None:
        fleet, journal = self._fleet, self._fleet.journal
        failing = False
        while True:
            report = GatewayReport(
                families=gateway_families(fleet),
                routings=list(journal.routings),
                failovers=[event for event in journal.events if event.kind is EventKind.FAILOVER],
                prefixes=journal.hottest(2 * _HOT_PREFIXES),
                first_tokens=list(journal.first_tokens),
                clears=self._clears.news(),
            )
            try:
                async with asyncio.timeout(DIRECTORY_TIMEOUT):
                    others = await fleet.directory.exchange(
                        fleet.gateway_id, msgpack.encode(report)
                    )
                self._others = [
                    msgpack.decode(other, type=GatewayReport) for other in others.values()
                ]
                self._clears.hear(report.clears, [other.clears for other in self._others])
                failing = False
            except Exception as error:  # Ray's errors, or the report of another version
                if not failing:
                    log.warning("cannot read the other gateways' metrics: %r", error)
                self._others, failing = [], True
            await self._clears.pause(_PERIOD_SECONDS)

    def _add_point(self, seconds: float) -> None:
        work = _Work(seconds)
        members = self._fleet.registry.members
        counters = {group: m.load.counters for group, m in members.items() if m.load.counters}
        for group in counters.keys() & self._counters.keys():
            work.add(counters[group], 1)
            work.add(self._counters[group], -1)
        self._counters = counters
        self._work.append(work)

        recent = list(self._work)[-_RATE_POINTS:]
        elapsed = sum(part.seconds for part in recent)
        reused = sum(part.reused for part in self._work)
        prompted = reused + sum(part.prefill for part in self._work)
        now = self._clock.time()
        since = now - _WINDOW_POINTS * _PERIOD_SECONDS
        sources = [self._fleet.journal.first_tokens, *(r.first_tokens for r in self._others)]
        waits = sorted(wait for source in sources for when, wait in source if when > since)
        self._history.append(
            Point(
                time=now,
                output_rate=sum(part.output for part in recent) / elapsed,
                prefill_rate=sum(part.prefill for part in recent) / elapsed,
                hit_rate=reused / prompted if prompted else None,
                first_token_p50=waits[len(waits) // 2] if waits else None,
                first_token_p90=waits[len(waits) * 9 // 10] if waits else None,
            )
        )
