"""Gives every HTTP request an id and a trail, and counts, logs and traces it as it ends."""

import asyncio
import logging
import re
import secrets
import time

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvmesh.cluster.logs import current_request
from kvmesh.router.admin.gateway_metrics import GatewayMetrics
from kvmesh.router.fleet.clear_tracker import ClearTracker
from kvmesh.router.http import limits
from kvmesh.router.http.access import route_path
from kvmesh.router.http.errors import CLIENT_LEFT, error_response, internal_error
from kvmesh.router.http.trail import Trail, current_trail
from kvmesh.router.spans import Spans

log = logging.getLogger(__name__)

_LOGGED_PATH_CHARACTERS = 100
_SETTLE_SECONDS = 1.0
# Whoever knows a stored response's id can read it.
_RESPONSE_ID = re.compile(r"(?<=/responses/).+", re.IGNORECASE | re.DOTALL)
_POLLED = ("/health", "/metrics", "/admin/overview", "/admin/cluster", "/page/")


class OpenTrails(set[Trail]):
    async def run(self) -> None:
        """Until cancelled. A long stream counts against its tenant's limit as it goes."""
        while True:
            await asyncio.sleep(_SETTLE_SECONDS)
            for trail in self:
                trail.settle()


class Tracing:
    """ASGI middleware. X-Request-Id is the server's: it echoes a client's, unique or not."""

    def __init__(
        self,
        app: ASGIApp,
        metrics: GatewayMetrics,
        clears: ClearTracker,
        trails: OpenTrails,
        spans: Spans | None,
    ) -> None:
        self._app = app
        self._metrics = metrics
        self._clears = clears
        self._trails = trails
        self._spans = spans

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request_id = secrets.token_hex(12)
        scope.setdefault("state", {})["request_id"] = request_id
        trail = Trail(time.monotonic(), phases=[] if self._spans else None)
        status: int | None = None

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                header = (b"x-kvmesh-request-id", request_id.encode())
                message["headers"] = [*message.get("headers", ()), header]
            await send(message)

        request_token, trail_token = current_request.set(request_id), current_trail.set(trail)
        self._trails.add(trail)
        try:
            with self._clears.watching(request_id):
                await self._app(scope, receive, send_with_id)
        except Exception:
            if status is not None:
                trail.error = internal_error()
                raise  # only the server can break off a response that has begun
            # Answered here, since further out neither the log line nor the reply would have the id.
            log.exception("the request failed")
            await error_response(scope["path"], internal_error())(scope, receive, send_with_id)
        finally:
            self._trails.remove(trail)
            self._record(scope, status or CLIENT_LEFT, trail, request_id)
            current_trail.reset(trail_token)
            current_request.reset(request_token)

    def _record(self, scope: Scope, status: int, trail: Trail, request_id: str) -> None:
        path, headers = route_path(scope), Headers(scope=scope)
        # Only routes become labels: paths are the client's to invent, without limit.
        route = getattr(scope.get("route"), "path", "other")
        trail.settle()
        self._metrics.ended(route, status, trail)
        if self._spans is not None:
            self._spans.export(route, status, trail, headers, request_id)
        if trail.error is not None and trail.error.status == 500:
            level = logging.WARNING
        elif path == "/health" or (status < 400 and path.startswith(_POLLED)):
            level = logging.DEBUG
        else:
            level = logging.INFO
        if log.isEnabledFor(level):
            shown = _RESPONSE_ID.sub("{id}", path[:_LOGGED_PATH_CHARACTERS])
            fields = _fields(route if route != "other" else shown, status, trail, headers)
            log.log(level, "%s %s %d", scope["method"], shown, status, extra=fields)


def _fields(route: str, status: int, trail: Trail, headers: Headers) -> dict[str, object]:
    """Those that are None are left out of the line."""
    usage, first = trail.usage, trail.first_token_at
    return {
        "route": route,
        "status": status,
        "reason": trail.reason,
        "tenant": trail.account and trail.tenant.name,
        "model": trail.model,
        "adapter": trail.adapter,
        "group": trail.group,
        "prefill_group": trail.prefill_group,
        "finish_reason": ",".join(sorted(set(trail.finishes))) or None,
        "queue_seconds": None if trail.queued is None else round(trail.queued, 4),
        "first_token_seconds": None if first is None else round(first - trail.began, 4),
        "duration_seconds": round(time.monotonic() - trail.began, 4),
        **{f"{kind}_tokens": count for kind, count in (usage.by_kind if usage else {}).items()},
        "x_request_id": headers.get("x-request-id", "")[: limits.ID_LENGTH] or None,
        "traceparent": headers.get("traceparent", "")[: limits.ID_LENGTH] or None,
    }
