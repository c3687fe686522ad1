"""The gateway as a Serve deployment."""

import asyncio
import gc
import logging
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from kvmesh.cluster.config.group import GroupSettings
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.errors import StartupError
from kvmesh.cluster.logs import configure_logging
from kvmesh.cluster.protocol.messages import GroupInfo
from kvmesh.cluster.ray_internals import serve_http_address
from kvmesh.cluster.state.app_state import AppState, ModelRecord, scratch_folder
from kvmesh.serve import shared_port
from kvmesh.serve.direct_http import DirectHttp
from kvmesh.serve.directory import RayDirectory
from kvmesh.serve.handle import HandleMethods
from kvmesh.serve.no_delay import NoDelay
from kvmesh.serve.statuses import is_deleted

log = logging.getLogger(__name__)


def with_serve_address(config: ServeConfig) -> ServeConfig:
    """Where Serve really listens, which decides whether /admin may be open without a key."""
    host, port = serve_http_address()
    return config.model_copy(update={"host": host or config.host, "port": port})


def check_text(settings: GroupSettings, group: GroupInfo) -> None:
    from kvmesh.router.gateway import check_servable

    check_servable(ServeConfig(**dict(settings)), group, scratch_folder())


class GatewayReplica(HandleMethods):
    async def __init__(  # type: ignore[misc]
        self,
        config: ServeConfig,
        environment: Mapping[str, str],
        deployment: str,
        port_at: Path | None,
        models: Mapping[str, str],
        *groups: DeploymentHandle,
    ) -> None:
        """`port_at` is where a `SharedPort` is offered; without one, Serve brings the requests.

        `models` has the settings of several by their parts.
        `groups` only makes them part of the application: requests take a stream of our own.
        """
        self._http: DirectHttp | None = None
        for name, value in environment.items():
            os.environ.setdefault(name, value)
        replica = serve.get_replica_context()
        name = f"kvmesh_{replica.app_name}_gateway_{replica.replica_id.unique_id}.log"
        configure_logging(config, scratch_folder().parent / "logs" / "serve" / quote(name, ""))
        # The hub's library reads its settings on import.
        from kvmesh.cluster.state.adapter_copies import find_copy
        from kvmesh.router.gateway import Gateway, StartContext

        self._app = replica.app_name
        app_state = AppState(self._app)
        if port_at is None:
            config = await asyncio.to_thread(with_serve_address, config)
        self._listed = [ModelRecord(self._app, n, deployment, each) for n, each in models.items()]
        directory = RayDirectory(config, app_state, self._listed)
        try:
            agree = partial(app_state.agree, deployment)
            found = await directory.groups()
            tenants = await asyncio.to_thread(app_state.tenants, deployment)
            context = StartContext(deployment, scratch_folder(), found, agree, find_copy, tenants)
            self._gateway = await asyncio.to_thread(Gateway, config, directory, context)
            listener = await asyncio.to_thread(shared_port.take, port_at) if port_at else None
        except Exception as error:
            await asyncio.to_thread(app_state.report_start_failure, "a gateway", error)
            if isinstance(error, StartupError):
                raise StartupError(str(error)) from None
            raise
        if listener is None:
            self._gateway.app.add_middleware(NoDelay)
        self._asgi = self._gateway.app
        await self._gateway.start()
        if listener is not None:
            self._http = DirectHttp(self._gateway.app, listener, config.drain_timeout)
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
                await asyncio.to_thread(_forget_if_deleted, self._app, self._listed)


def _forget_if_deleted(app: str, models: list[ModelRecord]) -> None:
    """Ray's store outlives an application, and would keep its clients' prompts and its hold."""
    try:
        if is_deleted(app):
            app_state = AppState(app)
            app_state.responses.delete_all()
            for state in (app_state, *(model.state() for model in models)):
                state.forget()
    except (RayError, RayServeException, ConnectionError) as error:
        log.warning("stored responses may be left in Ray's store: %r", error)
