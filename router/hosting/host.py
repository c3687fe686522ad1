"""One deployment of one model, as a gateway serves it."""

import asyncio
import logging
from collections.abc import Coroutine, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.errors import StartupError
from kvmesh.cluster.model_files.adapter import Adapter
from kvmesh.cluster.model_files.adapter_store import AdapterStore, FindCopy, listed_adapters
from kvmesh.cluster.model_files.checkpoint import pinned
from kvmesh.cluster.model_files.model_text import ModelText
from kvmesh.cluster.model_files.watched import ModelFiles
from kvmesh.cluster.protocol.messages import GroupState
from kvmesh.cluster.state.directory import GroupListing, ModelListing
from kvmesh.router.fleet import Fleet
from kvmesh.router.fleet.clear_tracker import ClearTracker
from kvmesh.router.fleet.request_metrics import RequestMetrics
from kvmesh.router.hosting.adapters import Adapters
from kvmesh.router.hosting.versions import Versions, fetch_text
from kvmesh.router.pipeline.service import Service, ServiceLoader

log = logging.getLogger(__name__)

_LINK_SECONDS = 5.0
_RETRY_SECONDS = 10.0
_OF_THE_ENDPOINT = {"tenants", "gateways"}  # what a fleet needs of its settings


class ModelState(StrEnum):
    READY = "ready"
    RESTING = "scaled to zero"
    ASLEEP = "asleep"
    HELD = "held at zero groups"
    STARTING = "no group is ready"
    FAILED = "failed"


@dataclass(frozen=True)
class Shared:
    """What all of a gateway's models have in common."""

    endpoint: ServeConfig
    loader: ServiceLoader
    clears: ClearTracker
    scratch: Path
    find_copy: FindCopy


class ModelHost:
    """Implements `Offer`."""

    def __init__(
        self, listing: ModelListing, shared: Shared, metrics: RequestMetrics | None = None
    ) -> None:
        """`metrics` are those of the deployment before, so that its counts go on."""
        self.listing = listing
        config = listing.config.model_copy(
            update=shared.endpoint.model_dump(include=_OF_THE_ENDPOINT)
        )
        self.fleet = Fleet(config, listing.directory, clears=shared.clears, metrics=metrics)
        self._store = AdapterStore(shared.scratch, listing.config.download_dir, shared.find_copy)
        self.adapter_table = Adapters(self.fleet, self._store)
        self.settled = asyncio.Event()  # it serves, or has failed to
        self.clash: str | None = None  # with another model's name, in words
        self._shared = shared
        self._versions: Versions | None = None
        self._problem: str | None = None  # why it has no tokenizer
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def service(self) -> Service | None:
        return self._versions.current() if self._versions else None

    @property
    def names(self) -> tuple[str, ...]:
        return (self.service or self.listing.config).model_names

    @property
    def adapters(self) -> Mapping[str, Adapter]:
        return self.adapter_table.of(service) if (service := self.service) else {}

    @property
    def failure(self) -> str | None:
        """Also that of an update, beside which the version before goes on serving."""
        return self.clash or self._problem or self.fleet.registry.failure

    @property
    def state(self) -> ModelState:
        registry = self.fleet.registry
        if registry.ready() and self._versions and not self.clash:
            return ModelState.READY
        if self.failure:
            return ModelState.FAILED
        if any(member.state is GroupState.ASLEEP for member in registry.members.values()):
            return ModelState.ASLEEP
        if registry.held == 0:
            return ModelState.HELD
        may_rest = self.fleet.config.replica_bounds[0] == 0 and registry.held is None
        listed = registry.directory_up and registry.polled_at is not None
        return ModelState.RESTING if may_rest and listed and self._versions else ModelState.STARTING

    def load(self, groups: Sequence[GroupListing]) -> None:
        """Blocks while it reads the tokenizer, or else takes it from one of `groups`."""
        listing, shared = self.listing, self._shared

        def open_versions(text: ModelText, files: ModelFiles | None, own: bool = True) -> None:
            with files.naming_originals(text.unpack(shared.scratch)) if files else ExitStack():
                self._versions = Versions(
                    self.fleet, shared.loader, text, listing.deployment, shared.scratch, own
                )

        try:
            adapters = listed_adapters(listing.config, self._store, listing.agree)
            files = ModelFiles(pinned(listing.config, listing.agree), adapters)
            open_versions(files.text, files)
        except StartupError as error:
            for group in sorted(groups, key=lambda group: group.deployment != listing.deployment):
                # A lone model's broken update must fail, so that the gateways before it stay.
                own = group.deployment == listing.deployment
                if (own or listing.id) and group.state is GroupState.READY and group.info:
                    log.warning("taking the tokenizer from group %s, since %s", group.id, error)
                    return open_versions(fetch_text(group.info), None, own)
            raise

    def start(self) -> None:
        """On the loop that serves its requests. If it has not been loaded, it is meanwhile."""
        self._spawn(self.fleet.discovery.run())
        self._spawn(self._serve())

    @property
    def crashed(self) -> bool:
        return any(task.done() for task in self._tasks)

    async def stop(self) -> None:
        """Requests that are still running end with an error."""
        self.fleet.dispatcher.stop()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _serve(self) -> None:
        # The groups may serve another model than this gateway's files, under another name.
        await self.fleet.discovery.linked(_LINK_SECONDS)
        while self._versions is None:
            members = self.fleet.registry.members.values()
            try:
                await asyncio.to_thread(self.load, [member.listing for member in members])
            except Exception as error:  # whatever it is, the other models go on
                problem = str(error) if isinstance(error, StartupError) else repr(error)
                if problem != self._problem:
                    log.warning("the model %s cannot be served: %s", self.names[0], problem)
                self._problem = problem
                self.settled.set()
                await asyncio.sleep(_RETRY_SECONDS)
        self._problem = None
        await self._versions.catch_up()
        if self.fleet.config.adapter_slots:
            await self.adapter_table.catch_up()
            self._spawn(self.adapter_table.follow())
            self._spawn(self.adapter_table.keep_copies(lambda: self.adapters))
        self.settled.set()
        await self._versions.run()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.append(watched(work))


def watched(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """A task that should run until it is cancelled."""

    def log_crash(task: asyncio.Task[None]) -> None:
        if not task.cancelled():
            log.error("a task of the gateway has ended", exc_info=task.exception())

    task = asyncio.create_task(work)
    task.add_done_callback(log_crash)
    return task
