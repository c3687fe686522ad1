"""The head of a model's own application. It tells an endpoint's gateways that the model exists.

Groups cannot, since there may be none, and one that fails to load should be shown as failed.
"""

import asyncio
import logging
import time

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from kvmesh.cluster.state.app_state import AppState, ModelRecord
from kvmesh.serve.statuses import is_deleted

log = logging.getLogger(__name__)


class Attachment:
    def __init__(
        self, endpoint: str, deployment: str, settings: str, *groups: DeploymentHandle
    ) -> None:
        """`groups` only makes them part of the application."""
        app, self._endpoint = serve.get_replica_context().app_name, AppState(endpoint)
        # An update keeps the model's place in the list, and so its claim to its name.
        since = next((r.since for r in self._endpoint.attached() if r.app == app), time.time())
        self._record = ModelRecord(app, "", deployment, settings, since)
        self._endpoint.attach(self._record)

    async def __del__(self) -> None:
        if hasattr(self, "_record"):
            await asyncio.to_thread(self._leave_if_deleted)

    def _leave_if_deleted(self) -> None:
        try:
            if is_deleted(self._record.app):
                self._endpoint.detach(self._record)
                self._record.state().forget()
        except (RayError, RayServeException) as error:
            log.warning("the model is left for the gateways to take off their list: %r", error)
