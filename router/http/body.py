"""Reads a JSON body into a pydantic model, or refuses it and names the field at fault."""

import asyncio
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails
from starlette.requests import Request

from kvmesh.cluster.errors import RequestError
from kvmesh.router.http import limits

T = TypeVar("T")
Model = TypeVar("Model", bound=BaseModel)

_TO_NORMALISE = frozenset({float, type(None)})
_SLICE = 2**15
_HINT = "A hint, which is accepted and has no effect."
Hint = Annotated[Any, Field(description=_HINT)]


def _allow_nulls(schema: dict[str, Any]) -> None:
    """Tell the OpenAPI document what `Body` does with null."""
    null = {"type": "null"}
    for name, field in schema["properties"].items():
        if name not in schema.get("required", ()) and null not in field.get("anyOf", ()):
            notes = {key: field.pop(key) for key in ("description", "default") if key in field}
            schema["properties"][name] = {"anyOf": [field, null], **notes}


class Body(BaseModel):
    """An object from a client. Unknown fields are ignored, and null is the same as absent."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, json_schema_extra=_allow_nulls)

    # Top-level fields that other servers honour, each with its values that ask for nothing.
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {}
    # If not empty: an object of any other `type` is kept for its type and name alone.
    known_types: ClassVar[frozenset[str]] = frozenset()

    @model_validator(mode="before")
    @classmethod
    def _normalise(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if (
            cls.known_types
            and type(kind := data.get("type")) is str
            and kind not in cls.known_types
        ):
            return {key: data[key] for key in ("type", "name") if type(data.get(key)) is str}
        if _TO_NORMALISE.isdisjoint(map(type, data.values())):
            return data
        # To JSON, 5.0 is the integer 5.
        return {
            name: int(value) if type(value) is float and value.is_integer() else value
            for name, value in data.items()
            if value is not None
        }

    def hints(self) -> Iterator[str]:
        """The names of the hints that were given, here or in an object below."""
        for name in sorted(self.model_fields_set):
            value = getattr(self, name)
            if isinstance(value, Body):
                yield from (f"{name}.{inner}" for inner in value.hints())
            elif value and type(self).model_fields[name].description == _HINT:
                yield name


def missing(param: str) -> RequestError:
    return RequestError(f"'{param}' is required.", param=param, code="missing_parameter")


def items(most: int, least: int = 0) -> Any:
    """Bounds for a list. A million bad items must not cost a million errors."""
    return Field(min_length=least or None, max_length=most, fail_fast=True)


def in_slices(value: object, validate: Callable[[object], list[T]]) -> list[T]:
    """Wraps a long list's validator, which holds the interpreter lock until it returns."""
    if isinstance(value, list) and _SLICE < len(value) <= limits.TOKENIZED:
        with suppress(ValidationError):  # it is raised again below, with the right index
            whole = []
            for start in range(0, len(value), _SLICE):
                whole += validate(value[start : start + _SLICE])
            return whole
    return validate(value)


async def off_loop_if(large: bool, work: Callable[..., T], *args: Any) -> T:
    return await asyncio.to_thread(work, *args) if large else work(*args)


async def read_body(request: Request, model: type[Model]) -> Model:
    """Also notes in `request.state.large` whether work on this body should leave the loop."""
    return await read_into(request, model, lambda body: body)


async def read_into(request: Request, model: type[Model], translate: Callable[[Model], T]) -> T:
    """`read_body`, and `translate` in the same trip off the loop."""
    raw = await _receive(request)
    return await off_loop_if(request.state.large, lambda: translate(_parse(raw, model)))


async def read_struct(request: Request, shape: type[T]) -> T:
    """`read_body` for a body that is one of the cluster's own types."""
    raw = await _receive(request)
    data = await off_loop_if(request.state.large, _json_object, raw)
    try:
        return msgspec.convert(data, shape)
    except msgspec.ValidationError as error:
        raise RequestError(f"Invalid body: {str(error)[:200]}.", code="invalid_value") from error


async def _receive(request: Request) -> bytearray:
    declared = request.headers.get("content-length", "")
    if declared.isdecimal():
        _check_size(int(declared))
    raw = bytearray()
    async for chunk in request.stream():
        raw += chunk
        _check_size(len(raw))
    request.state.large = len(raw) > limits.INLINE_BYTES
    return raw


def _check_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        limit = f"{limits.BODY_BYTES // 2**20} MiB"
        raise RequestError(f"The request body is over the limit of {limit}.", status=413)


def _json_object(raw: bytearray) -> dict[str, Any]:
    try:
        data = msgspec.json.decode(raw.removeprefix(BOM_UTF8))
    except RecursionError:
        raise _too_deep() from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(f"The request body is not valid JSON in UTF-8: {error}") from error
    if not isinstance(data, dict):
        raise RequestError("The request body must be a JSON object.")
    if len(raw) > 2 * limits.NESTING:
        _check_shape(data)
    return data


def _parse(raw: bytearray, model: type[Model]) -> Model:
    data = _json_object(raw)
    if issubclass(model, Body):
        for name, harmless in model.unsupported.items():
            if data.get(name) is not None and data[name] not in harmless:
                message = f"'{name}' is not supported by this server."
                raise RequestError(message, param=name, code="unsupported_parameter")
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise _refusal(error.errors(include_url=False), data) from error


def _too_deep() -> RequestError:
    return RequestError(f"The request body's nesting is over the limit of {limits.NESTING} levels.")


def _check_shape(data: object) -> None:
    level: list[Any] = [data]
    count = 1
    for _ in range(limits.NESTING):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) in (dict, list)
        ]
        if (count := count + len(level)) > limits.OBJECTS:
            limit = f"{limits.OBJECTS} arrays and objects"
            raise RequestError(f"The request body is over the limit of {limit}.")
        if not level:
            return
    raise _too_deep()


def _refusal(errors: list[ErrorDetails], data: object) -> RequestError:
    """Each member of a union reports an error. The client meant the one that got furthest."""

    def progress(error: ErrorDetails) -> tuple[int, bool, list[int]]:
        entered = not error["type"].endswith("_type")  # the value was at least of the right kind
        places = [step for step in error["loc"] if isinstance(step, int)]
        return len(_path(error, data)) + entered, entered, places

    field = errors[0]["loc"][:1]
    error = max((error for error in errors if error["loc"][:1] == field), key=progress)
    param = "".join(_path(error, data)).removeprefix(".")
    if error["type"] == "missing":
        return missing(param)
    reason = "Input should be an object" if error["type"] == "model_type" else error["msg"]
    message = f"Invalid '{param or 'body'}': {reason.removeprefix('Value error, ')}."
    return RequestError(message, param=param or None, code="invalid_value")


def _path(error: ErrorDetails, data: Any) -> list[str]:
    """The error's location, without the names that pydantic gives to the members of a union."""
    path = []
    for place, step in enumerate(error["loc"], 1):
        if isinstance(step, int) and isinstance(data, list):
            path.append(f"[{step}]")
            data = data[step]
        elif isinstance(data, dict) and step in data:
            path.append(f".{step}")
            data = data[step]
        elif error["type"] == "missing" and place == len(error["loc"]):
            path.append(f".{step}")
    return path
