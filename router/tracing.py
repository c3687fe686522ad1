"""Gives every HTTP request an id, and counts and logs its response."""

import logging
import re
import secrets
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvmesh.cluster.logs import current_request
from kvmesh.router.admin.gateway_metrics import GatewayMetrics
from kvmesh.router.fleet.clear_tracker import ClearTracker
from kvmesh.router.http.access import route_path
from kvmesh.router.http.errors import CLIENT_LEFT, error_response, internal_error
from kvmesh.router.http.trail import Trail, current_trail

log = logging.getLogger(__name__)

_LOGGED_PATH_CHARACTERS = 100
# Whoever knows a stored response's id can read it.
_RESPONSE_ID = re.compile(r"(?<=/responses/).+", re.IGNORECASE | re.DOTALL)


class Tracing:
    """ASGI middleware. X-Request-Id is the server's: it echoes a client's, unique or not."""

    def __init__(self, app: ASGIApp, metrics: GatewayMetrics, clears: ClearTracker) -> None:
        self._app = app
        self._metrics = metrics
        self._clears = clears

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request_id = secrets.token_hex(12)
        scope.setdefault("state", {})["request_id"] = request_id
        began = time.monotonic()
        status: int | None = None

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                header = (b"x-kvmesh-request-id", request_id.encode())
                message["headers"] = [*message.get("headers", ()), header]
            await send(message)

        token, trail = current_request.set(request_id), Trail()
        trail_token = current_trail.set(trail)
        try:
            with self._clears.watching(request_id):
                await self._app(scope, receive, send_with_id)
        except Exception:
            if status is not None:
                raise  # only the server can break off a response that has begun
            # Answered here, since further out neither the log line nor the reply would have the id.
            log.exception("the request failed")
            await error_response(scope["path"], internal_error())(scope, receive, send_with_id)
        finally:
            self._record(scope, status or CLIENT_LEFT, time.monotonic() - began, trail)
            current_trail.reset(trail_token)
            current_request.reset(token)

    def _record(self, scope: Scope, status: int, seconds: float, trail: Trail) -> None:
        path = route_path(scope)
        # Only routes become labels: paths are the client's to invent, without limit.
        self._metrics.ended(getattr(scope.get("route"), "path", "other"), status, trail)
        steers = scope["method"] == "POST" and path in ("/admin/scale", "/admin/cache/clear")
        notable = steers or (status >= 400 and path != "/health")
        log.log(
            logging.INFO if notable else logging.DEBUG,
            "%s %s %d in %.3f s",
            scope["method"],
            _RESPONSE_ID.sub("{id}", path[:_LOGGED_PATH_CHARACTERS]),
            status,
            seconds,
        )
