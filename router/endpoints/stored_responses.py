"""Stored responses: what is kept of one, how a later request continues it, and their routes.

Each has two records. One is the response itself. The other is every item of the conversation up to
its end, so a turn costs one read, and outlives the responses before it.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Sequence
from dataclasses import replace
from typing import TypeVar

import msgspec
from msgspec import Raw, Struct
from pydantic import TypeAdapter
from starlette.requests import Request
from starlette.responses import Response

from kvmesh.cluster.errors import RequestError
from kvmesh.cluster.state.response_store import ResponseStore
from kvmesh.router.api.openai.responses_fields import ResponsesRequest, ResponsesTurn
from kvmesh.router.api.openai.responses_history import InputItem
from kvmesh.router.api.openai.responses_objects import (
    ITEM_ID,
    RESPONSE_ID,
    DeletedResponse,
    ResponseObject,
)
from kvmesh.router.http import limits
from kvmesh.router.http.body import Body, off_loop_if
from kvmesh.router.http.errors import json_response
from kvmesh.router.http.trail import trail

log = logging.getLogger(__name__)

T = TypeVar("T")

_FORMAT = 1
_HISTORY = "history of "
_ITEMS = TypeAdapter(list[InputItem])


class _Record(Struct):
    format: int
    salt: str | None
    content: Raw  # JSON
    tenant: str | None = None


class _Output(Struct):
    """Of a stored response."""

    output: list[Raw]


class StoredResponses:
    def __init__(self, store: ResponseStore | None) -> None:
        self._store = store

    def begin(self, body: ResponsesRequest) -> ResponsesTurn:
        if self._store is None and body.store and "store" in body.model_fields_set:
            message = "'store' is not supported: this server runs with --response-store-size 0."
            raise RequestError(message, param="store", code="unsupported_parameter")
        keep = self._keep if body.store and self._store is not None else None
        return ResponsesTurn(body, [], body.input_items(), time.time(), keep)

    async def with_history(self, turn: ResponsesTurn) -> ResponsesTurn:
        """The turn, with what it refers back to."""
        body, earlier = turn.body, turn.earlier
        if (name := body.previous_response_id) is not None:
            history = await self._read(name, _HISTORY)
            if history is None or history.salt != body.cache_salt:
                raise RequestError(
                    f"Previous response with id '{name}' not found.",
                    param="previous_response_id",
                    code="previous_response_not_found",
                )
            large = len(history.content) > limits.INLINE_BYTES
            earlier = await off_loop_if(large, _ITEMS.validate_json, bytes(history.content))
        return replace(
            turn, earlier=earlier, given=await self._resolved(turn.given, body.cache_salt)
        )

    async def retrieve_response(self, request: Request) -> Response:
        if request.query_params.get("stream", "false") != "false":
            message = "'stream' is not supported for a stored response."
            raise RequestError(message, param="stream", code="unsupported_parameter")
        name = request.path_params["response_id"]
        if (record := await self._read(name)) is None:
            raise _unknown("Response", name, None)
        return Response(bytes(record.content), media_type="application/json")

    async def delete_response(self, request: Request) -> Response:
        name, found = request.path_params["response_id"], []
        if self._store and RESPONSE_ID.fullmatch(name):
            own = [kind + name for kind in (_HISTORY, "") if await self._read(name, kind)]
            found = [await _reached(self._store.delete(key)) for key in own]
        if not any(found):
            raise _unknown("Response", name, None)
        return json_response(DeletedResponse(name, deleted=True))

    async def _keep(self, turn: ResponsesTurn, response: ResponseObject) -> bool:
        """False if the store would not take it. The reply is good all the same."""
        assert self._store is not None
        name, salt, tenant = response.id, turn.body.cache_salt, trail().tenant.cache_name

        def records() -> dict[str, bytes]:
            said = _ITEMS.validate_python(msgspec.to_builtins(response.output))
            history = msgspec.json.encode([*turn.earlier, *turn.given, *said], enc_hook=_as_given)
            contents = {_HISTORY + name: history, name: msgspec.json.encode(response)}
            return {
                key: msgspec.json.encode(_Record(_FORMAT, salt, Raw(content), tenant))
                for key, content in contents.items()
            }

        try:
            for key, record in (await asyncio.to_thread(records)).items():
                await self._store.put(key, salt, record, turn.began, tenant)
        except (ConnectionError, ValueError) as error:
            log.warning("a response was not stored: %s", error)
            return False
        return True

    async def _read(self, name: str, kind: str = "") -> _Record | None:
        if self._store is None or not RESPONSE_ID.fullmatch(name):
            return None
        data = await _reached(self._store.get(kind + name))
        record = msgspec.json.decode(data, type=_Record) if data else None
        own = record and (record.format, record.tenant) == (_FORMAT, trail().tenant.cache_name)
        return record if own else None

    async def _resolved(self, given: Sequence[InputItem], salt: str | None) -> list[InputItem]:
        """An item's id names the response that made it."""
        known: dict[str, tuple[InputItem, int]] = {}
        size = 0
        for name in (item.id for item in given if item.is_reference):
            if name not in known and (found := ITEM_ID.fullmatch(name)):
                record = await self._read(f"resp_{found[1]}")
                if record and record.salt == salt:
                    large = len(record.content) > limits.INLINE_BYTES
                    known |= await off_loop_if(large, _output_items, record)
            if name not in known:
                raise _unknown("Item", name, "input")
            if (size := size + known[name][1]) > limits.BODY_BYTES:
                limit = f"{limits.BODY_BYTES // 2**20} MiB"
                message = f"The items that 'input' refers to are over the limit of {limit}."
                raise RequestError(message, param="input")
        return [known[item.id][0] if item.is_reference else item for item in given]


def _output_items(record: _Record) -> dict[str, tuple[InputItem, int]]:
    """By id, each with its size in bytes."""
    output = msgspec.json.decode(record.content, type=_Output).output
    sized = ((InputItem.model_validate_json(bytes(each)), len(each)) for each in output)
    return {item.id: (item, size) for item, size in sized}


def _as_given(body: Body) -> dict[str, object]:
    """Several times as quick as pydantic's own dump."""
    return {name: getattr(body, name) for name in body.model_fields_set}


async def _reached(call: Awaitable[T]) -> T:
    try:
        return await call
    except ConnectionError as error:
        message = f"Stored responses cannot be reached: {error}. Try again."
        raise RequestError(message, status=503, code="unavailable", retry_after=1) from error


def _unknown(what: str, name: str, param: str | None) -> RequestError:
    message = f"{what} with id '{name[: limits.ID_LENGTH]}' not found."
    return RequestError(message, param=param, status=404)
