"""Sends one HTTP response, and keeps a silent stream from being taken for a dead one."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from starlette.types import Send

from kvmesh.router.http import limits
from kvmesh.router.http.errors import CLIENT_LEFT

Headers = list[tuple[bytes, bytes]]

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


def _group_headers(group: str, prefill_group: str | None) -> Headers:
    names = {b"x-kvmesh-group": group, b"x-kvmesh-prefill-group": prefill_group}
    return [(header, name.encode()) for header, name in names.items() if name is not None]


class ResponseSender:
    def __init__(self, send: Send) -> None:
        self.started = False
        self._send = send
        self._spoke = monotonic()
        self._checking = False
        self._group: str | None = None  # as the client knows it

    async def _start(self, headers: Headers, status: int = 200) -> None:
        if not self.started:
            self.started = True
            await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def start_whole(self, length: int, group: str, prefill_group: str | None) -> None:
        kind, size = (b"content-type", b"application/json"), (b"content-length", b"%d" % length)
        await self._start([kind, size, *_group_headers(group, prefill_group)])

    async def start_stream(self, group: str, prefill_group: str | None = None) -> None:
        self._group = self._group or group
        await self._start([*_STREAM_HEADERS, *_group_headers(group, prefill_group)])

    def group_news(self, group: str) -> bytes:
        """A comment, which clients skip, if the stream comes from another group by now."""
        told, self._group = self._group, group
        return b"" if group == told else b": x-kvmesh-group %b\n\n" % group.encode()

    async def write(self, data: bytes) -> None:
        self._spoke = monotonic()
        await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def end(self, data: bytes) -> None:
        await self._start([], CLIENT_LEFT)
        await self._send({"type": "http.response.body", "body": data})

    @contextmanager
    def checking(self) -> Iterator[None]:
        """No keep-alive starts the stream meanwhile, so that a refusal can have its status."""
        self._checking = True
        try:
            yield
        finally:
            self._checking = False

    async def keep_alive(self, filler: bytes) -> None:
        """Until it is cancelled. It starts the stream of a request that still waits for a group."""
        interval = limits.KEEP_ALIVE_SECONDS
        while True:
            await asyncio.sleep(max(self._spoke + interval - monotonic(), interval / 20))
            if monotonic() - self._spoke >= interval and (self.started or not self._checking):
                await self.start_stream("pending")
                await self.write(filler)
