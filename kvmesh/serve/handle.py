"""The methods of the handle that `serve.run` returns.

Each goes through the gateway's own routes, so it has their checks, limits, logs and metrics.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
from pydantic import BaseModel
from starlette.types import ASGIApp, Message

from kvmesh.cluster.errors import RequestError
from kvmesh.router.http.access import FROM_HANDLE
from kvmesh.router.http.errors import OpenAIError

if TYPE_CHECKING:  # they import the hub's library, which must wait for the replica's settings
    from kvmesh.router.api.openai.chat import ChatChunk, ChatCompletion, ChatRequest
    from kvmesh.router.api.openai.completions import Completion, CompletionChunk, CompletionRequest

T = TypeVar("T")
Fields = Mapping[str, Any]

_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"


class HandleMethods:
    """With no `api_key`, a call is the default tenant's. A refusal raises `RequestError`."""

    _asgi: ASGIApp

    async def chat(
        self, request: "ChatRequest | Fields", api_key: str | None = None
    ) -> "ChatCompletion":
        from kvmesh.router.api.openai.chat import ChatCompletion

        return await self._whole(_CHAT, request, api_key, ChatCompletion)

    async def completions(
        self, request: "CompletionRequest | Fields", api_key: str | None = None
    ) -> "Completion":
        from kvmesh.router.api.openai.completions import Completion

        return await self._whole(_COMPLETIONS, request, api_key, Completion)

    async def chat_stream(
        self, request: "ChatRequest | Fields", api_key: str | None = None
    ) -> AsyncIterator["ChatChunk"]:
        from kvmesh.router.api.openai.chat import ChatChunk

        async with aclosing(self._chunks(_CHAT, request, api_key, ChatChunk)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def completions_stream(
        self, request: "CompletionRequest | Fields", api_key: str | None = None
    ) -> AsyncIterator["CompletionChunk"]:
        from kvmesh.router.api.openai.completions import CompletionChunk

        async with aclosing(
            self._chunks(_COMPLETIONS, request, api_key, CompletionChunk)
        ) as chunks:
            async for chunk in chunks:
                yield chunk

    async def _whole(
        self, path: str, request: BaseModel | Fields, key: str | None, shape: type[T]
    ) -> T:
        parts = [part async for part in _post(self._asgi, path, _body(request, False), key)]
        return msgspec.json.decode(b"".join(parts), type=shape)

    async def _chunks(
        self, path: str, request: BaseModel | Fields, key: str | None, shape: type[T]
    ) -> AsyncGenerator[T, None]:
        async with aclosing(_post(self._asgi, path, _body(request, True), key)) as parts:
            async for part in parts:  # each holds whole events
                for line in part.split(b"\n"):
                    if line.startswith(b'data: {"error"'):
                        raise _refusal(line[6:], 500, {})
                    if line.startswith(b"data: {"):
                        yield msgspec.json.decode(line[6:], type=shape)


def _body(request: BaseModel | Fields, stream: bool) -> bytes:
    if isinstance(request, BaseModel):
        request = request.model_dump(exclude_unset=True, by_alias=True)
    try:
        return msgspec.json.encode(
            {**request, "stream": stream}, enc_hook=lambda each: each.tolist()
        )
    except (TypeError, AttributeError, ValueError) as error:
        raise RequestError(f"The request must be a mapping of JSON values: {error}.") from None


async def _post(
    app: ASGIApp, path: str, body: bytes, key: str | None
) -> AsyncGenerator[bytes, None]:
    """The parts of the reply. To close it is to hang up."""
    headers = [(b"x-api-key", key.encode())] if key else []
    scope = {
        "type": "http",
        "method": "POST",
        "path": path,
        "query_string": b"",
        "headers": headers,
    }
    asked, told = asyncio.Queue[Message](), asyncio.Queue[Message | None]()
    asked.put_nowait({"type": "http.request", "body": body})
    serving = asyncio.ensure_future(app(scope | {FROM_HANDLE: True}, asked.get, told.put))
    serving.add_done_callback(lambda _: told.put_nowait(None))
    try:
        start = await told.get()
        while start and (message := await told.get()):
            if start["status"] != 200:
                raise _refusal(message["body"], start["status"], dict(start["headers"]))
            yield message["body"]
        serving.result()
    finally:
        asked.put_nowait({"type": "http.disconnect"})
        await asyncio.wait([serving])


def _refusal(body: bytes, status: int, headers: Mapping[bytes, bytes]) -> RequestError:
    error, wait = msgspec.json.decode(body, type=OpenAIError).error, headers.get(b"retry-after")
    retry_after = int(wait) if wait else None
    return RequestError(
        error.message, param=error.param, status=status, code=error.code, retry_after=retry_after
    )
