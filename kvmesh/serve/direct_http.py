"""Serves a gateway on a listening socket, in place of Serve's proxy, and as that would."""

import asyncio
import math
import secrets
import socket
from functools import partial

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvmesh.serve.shared_port import BACKLOG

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
            timeout_graceful_shutdown=math.ceil(drain_seconds),
        )
        self._server = uvicorn.Server(config)
        self._serving = asyncio.create_task(self._server.serve([listener]))

    def check(self) -> None:
        if self._serving.done():
            raise RuntimeError("the gateway's HTTP server has ended") from self._serving.exception()

    async def drain(self) -> None:
        """Accept no more requests, and wait for those that have begun."""
        self._server.should_exit = True
        await asyncio.wait([self._serving])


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
