"""Sends a batch's rows behind all other work, and fewer of them while the server is overloaded."""

import asyncio
import time
from collections.abc import Callable

import httpx
import msgspec

from kvmesh.batch.ledger import Ledger
from kvmesh.batch.rows import Answer, Line, Response, Row
from kvmesh.client.connection import ServerClient
from kvmesh.client.errors import ServerError

_BULK_PRIORITY = 1000
_TRIES = 3  # of a row on which the server fails
_OUTAGE_SECONDS = 300.0
_LONGEST_PAUSE = 60.0
_CONNECT_SECONDS = 10.0


class Runner:
    def __init__(
        self, server: ServerClient, ledger: Ledger, most: int, progress: Callable[[], None]
    ) -> None:
        self._server, self._ledger, self._progress = server, ledger, progress
        self._most, self._window, self._narrowed_at = most, float(most), 0.0
        self._sending = 0
        self._room = asyncio.Condition()
        self._answered_at = time.monotonic()

    async def run(self) -> None:
        """Raises `ServerError` if the server refuses the key or stays away. No row is lost."""
        rows, trust = self._ledger.left(), httpx.create_ssl_context()
        timeout = httpx.Timeout(None, connect=_CONNECT_SECONDS)
        headers = {"content-type": "application/json", **self._server.headers}

        async def worker() -> None:
            # A client each, since one's pool looks at all its connections for every request.
            async with httpx.AsyncClient(
                headers=headers, timeout=timeout, verify=trust, trust_env=not self._server.direct
            ) as client:
                for line, row in rows:
                    self._ledger.write(await self._answer(client, line, row))
                    self._progress()

        try:
            async with asyncio.TaskGroup() as workers:
                for _ in range(self._most):
                    workers.create_task(worker())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _answer(self, client: httpx.AsyncClient, line: Line, row: Row) -> Answer:
        body = msgspec.json.encode({"priority": _BULK_PRIORITY, **row.body, "stream": False})
        failures = 0
        while True:
            try:
                reply = await self._post(client, row.url, body)
            except httpx.TransportError as error:
                await self._bear_outage(repr(error))
                continue
            status = reply.status_code
            if status in (401, 403):
                raise ServerError(self._server.refusal(reply))
            if status in (502, 503, 504):
                await self._bear_outage(self._server.refusal(reply))
                continue
            self._answered_at = time.monotonic()
            if status == 429:
                asked = reply.headers.get("retry-after", "")
                await asyncio.sleep(min(float(asked) if asked.isdecimal() else 1, _LONGEST_PAUSE))
            elif status < 500 or (failures := failures + 1) == _TRIES:
                return self._written(line, row, reply)

    async def _post(self, client: httpx.AsyncClient, path: str, body: bytes) -> httpx.Response:
        async with self._room:
            await self._room.wait_for(lambda: self._sending < int(self._window))
            self._sending += 1
        began = time.monotonic()
        try:
            reply = await client.post(self._server.url + path, content=body)
            if reply.status_code != 429:
                self._window = min(self._most, self._window + 1 / self._window)
            elif began > self._narrowed_at:
                self._window, self._narrowed_at = max(1, self._window / 2), time.monotonic()
            return reply
        finally:
            self._sending -= 1
            async with self._room:
                self._room.notify(2)

    async def _bear_outage(self, cause: str) -> None:
        if time.monotonic() - self._answered_at > _OUTAGE_SECONDS:
            raise ServerError(f"{self._server.url} has stopped serving: {cause}")
        await asyncio.sleep(1)

    def _written(self, line: Line, row: Row, reply: httpx.Response) -> Answer:
        try:
            body = msgspec.json.format(reply.content, indent=-1)
        except msgspec.DecodeError:
            raise ServerError(f"{self._server.url} does not answer like a kvmesh server") from None
        name = reply.headers.get("x-kvmesh-request-id", "")
        response = Response(reply.status_code, name, msgspec.Raw(body))
        if reply.is_success:
            return Answer(line.id, row.custom_id, response, None)
        code = "server_error" if reply.is_server_error else "invalid_request"
        return Answer.failed(line, row.custom_id, code, self._server.refusal(reply), response)
