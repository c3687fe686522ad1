"""Joins all gateways' reports and the groups' counters into one picture of the cluster.

Once a second it swaps reports with the other gateways, if there are any, and adds a point to the
charts. So /metrics and the page show the same whichever gateway answers.
"""

import asyncio
import logging
import time

from msgspec import Struct, msgpack

from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.state.directory import Directory
from kvmesh.router.admin.charts import (
    POINT_SECONDS,
    Charts,
    ModelReport,
    Point,
    PrefixView,
    hot_prefixes,
)
from kvmesh.router.admin.gateway_metrics import GatewayMetrics
from kvmesh.router.admin.hints import hints
from kvmesh.router.admin.metrics import (
    MetricFamily,
    expert_exposition,
    exposition,
    gateway_families,
    model_families,
)
from kvmesh.router.admin.notices import News, Notices
from kvmesh.router.admin.usage import UsageView, usage_view
from kvmesh.router.admin.views import ClusterView, cluster_view
from kvmesh.router.fleet.discovery import DIRECTORY_TIMEOUT
from kvmesh.router.fleet.journal import RECENT, ClusterEvent, Routing
from kvmesh.router.hosting.host import ModelHost
from kvmesh.router.hosting.hosts import Hosts
from kvmesh.router.http.tenants import Statements, Tenants

log = logging.getLogger(__name__)


class GatewayReport(Struct):
    """What only one gateway knows."""

    families: list[MetricFamily]
    models: dict[str, ModelReport]  # by their listings' ids
    news: News
    statements: Statements


class Overview(Struct):
    """The lists are those of one model."""

    time: float
    cluster: ClusterView
    gateways: int
    usage: UsageView | None  # None without a tenants' file
    hints: list[str] = []
    history: list[Point] = []
    prefixes: list[PrefixView] = []
    routings: list[Routing] = []  # this and the events: newest first
    events: list[ClusterEvent] = []


class Monitor:
    def __init__(
        self,
        gateway: str,
        config: ServeConfig,
        directory: Directory,
        hosts: Hosts,
        counted: GatewayMetrics,
        notices: Notices,
        tenants: Tenants,
    ) -> None:
        self._tenants, self._shows_usage = tenants, config.tenants is not None
        self._gateway = gateway
        self._alone = config.gateways == 1
        self._directory = directory
        self._hosts = hosts
        self._counted = counted
        self._notices = notices
        self._others: list[GatewayReport] = []
        self._charts: dict[str, Charts] = {}

    async def run(self) -> None:
        """Watch until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            if not self._alone:
                tasks.create_task(self._exchange_reports())
            while True:
                began = time.monotonic()
                await asyncio.sleep(POINT_SECONDS)
                self._add_points(time.monotonic() - began)

    def cluster(self, only: ModelHost | None = None) -> ClusterView:
        return cluster_view(self._gateway, self._hosts.current(), only)

    def metrics(self) -> bytes:
        hosts = self._hosts.current()
        return exposition([*self._all_families(), *model_families(hosts)]) + expert_exposition(
            hosts
        )

    def usage(self) -> UsageView:
        return usage_view(self._tenants, self._all_families())

    def overview(self, host: ModelHost | None) -> Overview:
        usage = self.usage() if self._shows_usage else None
        overview = Overview(time.time(), self.cluster(host), 1 + len(self._others), usage)
        if problem := self._tenants.problem:
            overview.hints.append(f"The last good list of tenants is in use: {problem}.")
        if host is None:
            return overview
        fleet, others = host.fleet, self._reports_on(host)
        routings = [*fleet.journal.routings, *(r for other in others for r in other.routings)]
        events = [*fleet.journal.events, *(event for other in others for event in other.events)]
        charts = self._charts.get(host.listing.id) or Charts()
        overview.hints += hints(
            fleet.config,
            overview.cluster,
            preemptions=sum(work.preemptions for work in charts.work),
            evictions=sum(work.evictions for work in charts.work),
            hit_rate=charts.history[-1].hit_rate if charts.history else None,
        )
        overview.history, overview.prefixes = list(charts.history), hot_prefixes(fleet, others)
        overview.routings = sorted(routings, key=lambda routing: -routing.time)[:RECENT]
        overview.events = sorted(events, key=lambda event: -event.time)[:RECENT]
        return overview

    def _families(self) -> list[MetricFamily]:
        broken = self._tenants.problem is not None
        return gateway_families(self._gateway, self._counted, self._hosts.current(), broken)

    def _all_families(self) -> list[MetricFamily]:
        return [*self._families(), *(each for report in self._others for each in report.families)]

    def _reports_on(self, host: ModelHost) -> list[ModelReport]:
        return [found for other in self._others if (found := other.models.get(host.listing.id))]

    def _add_points(self, seconds: float) -> None:
        hosts = self._hosts.current()
        self._charts = {h.listing.id: self._charts.get(h.listing.id) or Charts() for h in hosts}
        for host in hosts:
            self._charts[host.listing.id].add_point(host.fleet, self._reports_on(host), seconds)
        self._counted.keep_only({(host.names[0], name) for host in hosts for name in host.adapters})

    async def _exchange_reports(self) -> None:
        failing = False
        while True:
            models = {host.listing.id: ModelReport.of(host.fleet) for host in self._hosts.current()}
            report = GatewayReport(
                self._families(), models, self._notices.news(), self._tenants.statements()
            )
            try:
                async with asyncio.timeout(DIRECTORY_TIMEOUT):
                    others = await self._directory.exchange(self._gateway, msgpack.encode(report))
                self._others = [
                    msgpack.decode(other, type=GatewayReport) for other in others.values()
                ]
                statements = (other.statements for other in self._others)
                self._tenants.hear(dict(zip(others, statements, strict=True)))
                await self._notices.hear(report.news, [other.news for other in self._others])
                failing = False
            except Exception as error:  # Ray's errors, or the report of another version
                if not failing:
                    log.warning("cannot read the other gateways' metrics: %r", error)
                self._others, failing = [], True
            await self._notices.pause(POINT_SECONDS)
