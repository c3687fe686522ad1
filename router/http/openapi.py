"""The OpenAPI document, made from the very types that read requests and write replies."""

from collections.abc import Callable
from typing import Any

import msgspec
from fastapi import FastAPI
from pydantic import BaseModel

from kvmesh.router.http.errors import OpenAIError

_REFERENCE = "#/components/schemas/"
_ERRORS = {
    "4XX": "The request is refused: 400 names the field, 401 the key, 404 the model, 413 the "
    "body's size, and 429 a full queue.",
    "5XX": "No group is ready (503), or generation failed (500).",
}


def _json(model: type) -> dict[str, Any]:
    """The definitions stay beside the schema until `describe` moves them to the components."""
    if issubclass(model, BaseModel):
        schema = model.model_json_schema(ref_template=_REFERENCE + "{model}")
    else:
        (schema,), named = msgspec.json.schema_components(
            [model], ref_template=_REFERENCE + "{name}"
        )
        schema["$defs"] = named
    return {"application/json": {"schema": schema}}


def operation(
    request: type | None, response: type, stream: bool = False, error: type = OpenAIError
) -> dict[str, Any]:
    """Arguments to `add_api_route`, for a route that reads its own body."""
    content = {"text/plain": {}} if response is str else _json(response)
    if stream:
        content["text/event-stream"] = {}
    responses = {"200": {"description": "The reply.", "content": content}}
    for status, meaning in _ERRORS.items():
        responses[status] = {"description": meaning, "content": _json(error)}
    extra: dict[str, Any] = {"responses": responses}
    if request is not None:
        extra["requestBody"] = {"required": True, "content": _json(request)}
    return {"response_model": None, "openapi_extra": extra}


def describe(generate: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """FastAPI's document, with the definitions of `operation` moved to where they are sought."""
    document = generate()
    named = document.setdefault("components", {}).setdefault("schemas", {})
    for methods in document["paths"].values():
        for method in methods.values():
            for part in (method.get("requestBody", {}), *method["responses"].values()):
                for media in part.get("content", {}).values():
                    named.update(media.get("schema", {}).pop("$defs", {}))
    return document


def add_document(app: FastAPI) -> None:
    generate = app.openapi
    app.openapi = lambda: describe(generate)  # type: ignore[method-assign]  # as FastAPI advises
