"""The gateway as a Serve deployment, and its view of the cluster through Ray."""

import asyncio
import gc
import logging
import os
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from ray.serve.schema import ApplicationStatus
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kvmesh.cluster.cache.key import CacheKey
from kvmesh.cluster.config.roles import Role
from kvmesh.cluster.config.serve import GroupSettings, ServeConfig
from kvmesh.cluster.errors import StartupError
from kvmesh.cluster.logs import configure_logging
from kvmesh.cluster.protocol.messages import GroupInfo
from kvmesh.cluster.ray_internals import serve_http_address
from kvmesh.cluster.state.app_state import AppState, scratch_folder
from kvmesh.cluster.state.directory import GroupListing
from kvmesh.serve import shared_port
from kvmesh.serve.direct_http import DirectHttp
from kvmesh.serve.no_delay import NoDelay
from kvmesh.worker.transfer.tiers.disk.purge import purge_idle

log = logging.getLogger(__name__)

T = TypeVar("T")

_REPORT_LIFE_SECONDS = 60.0
_LAST_WORDS_SECONDS = 10.0  # a drain outlasts the groups', so that their last tokens get out


class RayDirectory:
    def __init__(self, config: ServeConfig, app_state: AppState) -> None:
        self._config = config
        self._app_state = app_state
        self.responses = app_state.responses
        # Its own thread: while Ray's head is away these calls hang, and must not block tokenising.
        self._thread = ThreadPoolExecutor(1, "kvmesh-directory")
        self._waking: dict[Role, asyncio.Future[None]] = {}
        self._renewed: dict[str, tuple[bytes, float]] = {}  # each report, and when it last changed

    async def groups(self) -> list[GroupListing]:
        return [record.listing for record in await self._call(self._app_state.groups)]

    async def wake(self, role: Role = Role.BOTH) -> None:
        if role not in self._waking or self._waking[role].done():
            self._waking[role] = self._call(self._app_state.wake, role)

    async def hold(self, replicas: int | None, role: Role = Role.BOTH) -> None:
        await self._call(self._app_state.hold, self._config.roles[role], replicas, role)

    async def held(self, role: Role = Role.BOTH) -> int | None:
        return await self._call(self._app_state.held, self._config.roles[role], role)

    async def purge_disks(self, key: CacheKey | None, but: Collection[str]) -> list[str]:
        purges = await self._call(self._start_purges, key, but)
        results = await asyncio.gather(*purges.values(), return_exceptions=True)
        failed = {node: error for node, error in zip(purges, results, strict=True) if error}
        for node, error in failed.items():
            log.warning("the disk cache of node %s could not be cleared: %s", node, error)
        return list(failed)

    def _start_purges(self, key: CacheKey | None, but: Collection[str]) -> dict[str, Any]:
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


def with_serve_address(config: ServeConfig) -> ServeConfig:
    """Where Serve really listens, which decides whether /admin may be open without a key."""
    host, port = serve_http_address()
    return config.model_copy(update={"host": host or config.host, "port": port})


def check_text(settings: GroupSettings, group: GroupInfo) -> None:
    from kvmesh.router.gateway import check_servable

    check_servable(ServeConfig(**dict(settings)), group, scratch_folder())


class GatewayReplica:
    async def __init__(  # type: ignore[misc]
        self,
        config: ServeConfig,
        environment: Mapping[str, str],
        deployment: str,
        port_at: Path | None,
        *groups: DeploymentHandle,
    ) -> None:
        """`port_at` is where a `SharedPort` is offered; without one, Serve brings the requests.

        `groups` only makes them part of the application: requests take a stream of our own.
        """
        self._http: DirectHttp | None = None
        for name, value in environment.items():
            os.environ.setdefault(name, value)
        configure_logging(config)
        # The hub's library reads its settings on import.
        from kvmesh.router.gateway import StartContext, create_gateway

        self._app = serve.get_replica_context().app_name
        app_state = AppState(self._app)
        if port_at is None:
            config = await asyncio.to_thread(with_serve_address, config)
        directory = RayDirectory(config, app_state)
        try:
            agree = partial(app_state.agree, deployment)
            context = StartContext(deployment, scratch_folder(), await directory.groups(), agree)
            self._gateway = await asyncio.to_thread(create_gateway, config, directory, context)
            listener = await asyncio.to_thread(shared_port.take, port_at) if port_at else None
        except Exception as error:
            await asyncio.to_thread(app_state.report_start_failure, "a gateway", error)
            if isinstance(error, StartupError):
                raise StartupError(str(error)) from None
            raise
        if listener is None:
            self._gateway.app.add_middleware(NoDelay)
        await self._gateway.start()
        if listener is not None:
            self._http = DirectHttp(
                self._gateway.app, listener, config.drain_timeout + _LAST_WORDS_SECONDS
            )
        gc.freeze()  # or each full collection would pause every stream to walk Ray's modules

    def __serve_build_asgi_app__(self) -> Any:
        return self._gateway.app

    async def check_health(self) -> None:
        self._gateway.check()
        if self._http is not None:
            self._http.check()

    async def __del__(self) -> None:
        """Serve calls this when its own requests have ended, or after a failed start."""
        if self._http is not None:
            await self._http.drain()
        if hasattr(self, "_gateway"):
            await self._gateway.stop()
            if self._http is None:  # a private cluster takes its store with it
                await asyncio.to_thread(_forget_if_deleted, self._app)


def _forget_if_deleted(app: str) -> None:
    """Ray's store outlives an application, and would keep its clients' prompts and its hold."""
    try:
        status = serve.status().applications.get(app)
        if status is None or status.status is ApplicationStatus.DELETING:
            app_state = AppState(app)
            app_state.responses.delete_all()
            app_state.forget()
    except (RayError, RayServeException, ConnectionError) as error:
        log.warning("stored responses may be left in Ray's store: %r", error)
