"""Assembles a gateway: the HTTP dialects and the operator's routes, over its models' fleets."""

import asyncio
import secrets
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import cast

from fastapi import FastAPI

from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.errors import StartupError
from kvmesh.cluster.model_files.adapter_store import FindCopy, no_copy
from kvmesh.cluster.model_files.agreement import Agree, alone
from kvmesh.cluster.protocol.messages import GroupInfo
from kvmesh.cluster.state.directory import Directory, GroupListing, ModelListing
from kvmesh.cluster.state.response_store import SharedResponses
from kvmesh.cluster.version import VERSION
from kvmesh.router.admin.adapter_routes import AdapterRoutes
from kvmesh.router.admin.gateway_metrics import GatewayMetrics
from kvmesh.router.admin.monitor import Monitor
from kvmesh.router.admin.notices import AdaptersChanged, Notice, Notices
from kvmesh.router.admin.routes import AdminRoutes
from kvmesh.router.admin.weight_routes import WeightRoutes
from kvmesh.router.backend import Backend
from kvmesh.router.endpoints import add_routes
from kvmesh.router.fleet.clear_tracker import ClearTracker
from kvmesh.router.hosting.host import ModelHost, Shared, watched
from kvmesh.router.hosting.hosts import Hosts
from kvmesh.router.hosting.versions import fetch_text, reading_from
from kvmesh.router.http.access import guard
from kvmesh.router.http.tenants import Tenants
from kvmesh.router.page import add_page
from kvmesh.router.pipeline.catalog import Catalog
from kvmesh.router.pipeline.service import ServiceLoader
from kvmesh.router.spans import Spans
from kvmesh.router.tracing import OpenTrails, Tracing

_NO_BACKEND = cast(Backend, None)  # for a service that gets no request


@dataclass(frozen=True)
class StartContext:
    """The deployment that a gateway starts in. The defaults suit one that has no Ray around it."""

    deployment: str = ""
    scratch: Path | None = None  # for copies of files; None is a folder of the gateway's own
    groups: Sequence[GroupListing] = ()
    agree: Agree = alone
    find_copy: FindCopy = no_copy
    tenants: bytes | None = None  # as `Directory.keep_tenants` last got them


class Gateway:
    """Holds nothing that the cluster cannot tell it again, so any number may come and go."""

    def __init__(
        self, config: ServeConfig, directory: Directory, context: StartContext | None = None
    ) -> None:
        """Blocks while it fetches and loads a lone model's tokenizer."""
        context, name = context or StartContext(), secrets.token_hex(4)
        self._clears, metrics = ClearTracker(), GatewayMetrics()
        self._responses = SharedResponses(
            directory.responses, config.response_store_size, config.response_store_age
        )
        tenants, trails = Tenants(config, context.tenants), OpenTrails()
        self._spans = Spans.configured(VERSION)
        self._tasks: list[asyncio.Task[None]] = []
        with ExitStack() as resources:
            scratch = context.scratch or Path(
                resources.enter_context(tempfile.TemporaryDirectory(prefix="kvmesh-"))
            )
            loader, lone = ServiceLoader(metrics.registry), None
            shared = Shared(config, loader, self._clears, scratch, context.find_copy)
            if config.models is None:
                listing = ModelListing("", config, context.deployment, directory, context.agree)
                lone = ModelHost(listing, shared)
                lone.load(context.groups)
            self._resources = resources.pop_all()
        self.hosts = hosts = Hosts(directory, shared, lone)
        catalog = Catalog(hosts.current)
        notices = Notices(self._follow, alone=config.gateways == 1)
        self._monitor = Monitor(name, config, directory, hosts, metrics, notices, tenants)
        # The version is the API's. FastAPI's documentation pages load scripts from other hosts.
        self.app = FastAPI(title="kvmesh", version="1", docs_url=None, redoc_url=None)
        add_routes(self.app, catalog, self._responses if config.response_store_size else None)
        AdminRoutes(config, catalog, self._monitor, self._responses, notices).add_to(self.app)
        AdapterRoutes(catalog, notices).add_to(self.app)
        WeightRoutes(catalog).add_to(self.app)
        public = add_page(self.app) | {"/health"}
        self.app.add_middleware(Tracing, metrics, self._clears, trails, self._spans)
        guard(self.app, config, tenants, public)
        self._work = [hosts.run, self._monitor.run, self._responses.run, trails.run]
        if config.tenants is not None:
            keep = partial(directory.keep_tenants, context.deployment)
            self._work.append(partial(tenants.follow, keep))

    async def start(self) -> None:
        """Begin to follow the groups. Call it on the event loop that serves `app`."""
        await self.hosts.start()
        self._tasks = [watched(work()) for work in self._work]

    def check(self) -> None:
        """Raises if the gateway has stopped following the groups, and so must be replaced."""
        if any(task.done() for task in self._tasks) or any(h.crashed for h in self.hosts.every()):
            raise RuntimeError("a task of the gateway has ended; the log has the cause")

    async def stop(self) -> None:
        """Requests that are still running end with an error."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(self.hosts.stop(), *self._tasks, return_exceptions=True)
        self._resources.close()
        if self._spans is not None:
            await asyncio.to_thread(self._spans.close)

    async def _follow(self, notice: Notice) -> None:
        if isinstance(notice, AdaptersChanged):
            await asyncio.gather(*(host.adapter_table.catch_up() for host in self.hosts.every()))
            return
        self._clears.clear(notice.scope)
        for host in self.hosts.every():
            if host.service is not None:
                host.service.prompts.clear(notice.scope)
                host.service.retrieval.prompts.clear(notice.scope)


def check_servable(config: ServeConfig, group: GroupInfo, scratch: Path) -> None:
    """Raises `StartupError` if gateways could not load this group's tokenizer and template."""
    folder = fetch_text(group).unpack(scratch)
    try:
        ServiceLoader().load(folder, _NO_BACKEND, reading_from(folder, config))
    except StartupError as error:
        raise StartupError(str(error).replace(str(folder), config.model)) from None
