"""A gateway's view of the cluster through Ray: one model's groups, and the list of models."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kvmesh.cluster.cache.key import CacheScope
from kvmesh.cluster.config.roles import Role
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.state.app_state import AppState, ModelRecord
from kvmesh.cluster.state.directory import AdapterChange, GroupListing, ModelListing
from kvmesh.serve.control import RayControl
from kvmesh.serve.statuses import Statuses
from kvmesh.worker.transfer.tiers.disk.purge import purge_idle

log = logging.getLogger(__name__)

T = TypeVar("T")

_REPORT_LIFE_SECONDS = 60.0


class RayDirectory:
    """Implements `Directory`."""

    def __init__(
        self,
        config: ServeConfig,
        app_state: AppState,
        listed: Sequence[ModelRecord] = (),
        thread: Executor | None = None,
    ) -> None:
        """`listed` are the models in the gateway's own application, if there are several."""
        self._config = config
        self._app_state = app_state
        self._listed = listed
        self.responses = app_state.responses
        # Its own thread: while Ray's head is away these calls hang, and must not block tokenising.
        self._thread = thread or ThreadPoolExecutor(1, "kvmesh-directory")
        self._waking: dict[Role, asyncio.Future[None]] = {}
        self._renewed: dict[str, tuple[bytes, float]] = {}  # each report, and when it last changed
        self._adapters: tuple[bytes | None, Mapping[str, AdapterChange]] = None, {}
        self._models: dict[ModelRecord, ModelListing] = {}
        self._statuses = Statuses()

    async def models(self) -> list[ModelListing]:
        return await self._call(self._list_models)

    def _list_models(self) -> list[ModelListing]:
        attached = sorted(self._app_state.attached(), key=lambda record: record.since)
        self._statuses.renew([*self._listed, *attached])
        for record in attached:
            if self._statuses.is_gone(record):
                self._app_state.detach(record)
        records = [*self._listed, *(r for r in attached if not self._statuses.is_gone(r))]
        self._models = {r: self._models.get(r) or self._listing(r) for r in records}
        return [
            replace(listing, failure=r.state().broken(r.deployment) or self._statuses.failure(r))
            for r, listing in self._models.items()
        ]

    def _listing(self, record: ModelRecord) -> ModelListing:
        config, state = ServeConfig.model_validate_json(record.settings), record.state()
        directory = RayDirectory(config, state, thread=self._thread)
        agree = partial(state.agree, record.deployment)
        return ModelListing(record.id, config, record.deployment, directory, agree)

    async def adapter_changes(self) -> Mapping[str, AdapterChange]:
        return await self._call(self._adapter_changes)

    def _adapter_changes(self) -> Mapping[str, AdapterChange]:
        if (stamp := self._app_state.adapters_stamp()) != self._adapters[0]:
            self._adapters = stamp, self._app_state.adapter_changes()
        return self._adapters[1]

    async def change_adapter(self, name: str, change: AdapterChange | None) -> None:
        await self._call(self._app_state.change_adapter, name, change)

    def control(self, deployment: str) -> RayControl:
        return RayControl(self._app_state, deployment)

    async def keep_tenants(self, deployment: str, tenants: bytes) -> None:
        await self._call(self._app_state.keep_tenants, deployment, tenants)

    async def groups(self) -> list[GroupListing]:
        return [record.listing for record in await self._call(self._app_state.groups)]

    async def wake(self, role: Role = Role.BOTH) -> None:
        if role not in self._waking or self._waking[role].done():
            self._waking[role] = self._call(self._app_state.wake, role)

    async def hold(self, replicas: int | None, role: Role = Role.BOTH) -> None:
        await self._call(self._app_state.hold, self._config.roles[role], replicas, role)

    async def held(self, role: Role = Role.BOTH) -> int | None:
        return await self._call(self._app_state.held, self._config.roles[role], role)

    async def purge_disks(self, key: CacheScope, but: Collection[str]) -> list[str]:
        purges = await self._call(self._start_purges, key, but)
        results = await asyncio.gather(*purges.values(), return_exceptions=True)
        failed = {node: error for node, error in zip(purges, results, strict=True) if error}
        for node, error in failed.items():
            log.warning("the disk cache of node %s could not be cleared: %s", node, error)
        return list(failed)

    def _start_purges(self, key: CacheScope, but: Collection[str]) -> dict[str, Any]:
        done = {node for r in self._app_state.groups() if r.listing.id in but for node in r.nodes}
        task: Any = ray.remote(num_cpus=0)(purge_idle)
        return {
            node[-8:]: task.options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)
            ).remote(self._config.disk_cache, key)
            for node in {node["NodeID"] for node in ray.nodes() if node["Alive"]} - done
        }

    async def exchange(self, gateway: str, report: bytes) -> dict[str, bytes]:
        return await self._call(self._exchange, gateway, report)

    def _exchange(self, gateway: str, report: bytes) -> dict[str, bytes]:
        # The stamp makes each renewal differ, so readers can age reports by their own clock.
        self._app_state.share_report(gateway, time.time_ns().to_bytes(8) + report)
        now, renewed = time.monotonic(), {}
        for other, stamped in self._app_state.reports().items():
            before, since = self._renewed.get(other, (b"", now))
            if stamped != before:
                renewed[other] = stamped, now
            elif now - since < _REPORT_LIFE_SECONDS:
                renewed[other] = stamped, since
            else:
                self._app_state.drop_report(other)
        self._renewed = renewed
        return {other: stamped[8:] for other, (stamped, _) in renewed.items() if other != gateway}

    def _call(self, function: Callable[..., T], *args: Any) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._thread, function, *args)
