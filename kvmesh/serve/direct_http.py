"""Serves a gateway on a listening socket, in place of Serve's proxy, and as that would."""

import asyncio
import logging
import math
import secrets
import socket
import time
from functools import partial

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvmesh.serve.shared_port import BACKLOG

log = logging.getLogger(__name__)

STALL_SECONDS = 60.0  # for which a client may take none of the bytes that wait for it
_SWEEP_SECONDS = 0.5
_LAST_WORDS_SECONDS = 10.0  # a drain outlasts the groups', so that their last tokens get out
_KEEP_ALIVE_SECONDS = 90
_REQUEST_ID = b"x-request-id"


class DirectHttp:
    """Create it on the event loop that is to serve `app`."""

    def __init__(self, app: ASGIApp, listener: socket.socket, drain_seconds: float) -> None:
        config = uvicorn.Config(
            partial(_with_request_id, app),
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            backlog=BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=math.ceil(drain_seconds + _LAST_WORDS_SECONDS),
        )
        self._server = uvicorn.Server(config)
        self._serving = asyncio.create_task(self._server.serve([listener]))
        self._drain_seconds = drain_seconds
        self._sweeping = asyncio.create_task(self._drop_stalled_readers())

    def check(self) -> None:
        if self._serving.done():
            raise RuntimeError("the gateway's HTTP server has ended") from self._serving.exception()

    async def drain(self) -> None:
        """Accept no more requests, and wait for those that have begun."""
        self._server.should_exit = True
        await asyncio.wait([self._serving])
        self._sweeping.cancel()

    async def _drop_stalled_readers(self) -> None:
        """To the application each has hung up. In a drain they get no more than its time."""
        waiting: dict[asyncio.Transport, tuple[int, float]] = {}  # bytes, and since when
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            before, waiting, now = waiting, {}, time.monotonic()
            most = min(STALL_SECONDS, self._drain_seconds if self._server.should_exit else math.inf)
            for transport in [each.transport for each in self._server.server_state.connections]:
                if not (size := transport.get_write_buffer_size()):
                    continue
                earlier, since = before.get(transport, (size, now))
                waiting[transport] = size, (since := since if size >= earlier else now)
                if now - since > most:
                    log.warning("dropped a client that had read nothing for %.0f s", now - since)
                    transport.abort()


async def _with_request_id(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    if not (value := dict(scope["headers"]).get(_REQUEST_ID)):
        scope["headers"] = [
            *scope["headers"],
            (_REQUEST_ID, value := secrets.token_hex(16).encode()),
        ]

    async def send_with_id(message: Message) -> None:
        if message["type"] == "http.response.start":
            message["headers"] = [*message.get("headers", ()), (_REQUEST_ID, value)]
        await send(message)

    await app(scope, receive, send_with_id)
