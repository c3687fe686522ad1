"""Errors in the shape that each dialect's clients expect."""

import msgspec
from fastapi import FastAPI
from msgspec import Struct
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from kvmesh.cluster.errors import RequestError
from kvmesh.router.http.trail import trail

CLIENT_LEFT = 499  # nobody reads this status but logs and metrics

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class OpenAIErrorDetail(Struct):
    message: str
    type: str
    param: str | None
    code: str | None


class OpenAIError(Struct):
    error: OpenAIErrorDetail


class AnthropicErrorDetail(Struct):
    type: str
    message: str


class AnthropicError(Struct, tag="error"):
    error: AnthropicErrorDetail


def openai_error(error: RequestError) -> OpenAIError:
    if error.status >= 500:
        kind = "server_error"
    elif error.status in (401, 403, 429):
        kind = _TYPES[error.status]
    else:
        kind = "invalid_request_error"
    return OpenAIError(OpenAIErrorDetail(error.message, kind, error.param, error.code))


def anthropic_error(error: RequestError) -> AnthropicError:
    kind = _TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    # This shape has no place for the field's name but the message.
    named = error.param is None or error.param in error.message
    message = error.message if named else f"{error.param}: {error.message}"
    return AnthropicError(AnthropicErrorDetail(kind, message))


def internal_error() -> RequestError:
    return RequestError("The server failed on this request. Its log has the cause.", status=500)


def head_is_away(error: Exception) -> RequestError:
    message = f"Ray's head did not confirm the change ({error!r})."
    return RequestError(message, status=503, code="unavailable", retry_after=5)


def json_response(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def error_response(path: str, error: RequestError) -> Response:
    trail().error = error
    shape = anthropic_error if "/v1/messages" in path else openai_error
    response = json_response(shape(error), error.status)
    if error.retry_after is not None:
        response.headers["retry-after"] = str(error.retry_after)
    return response


async def _handle(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, RequestError):
        return error_response(path, error)
    if isinstance(error, ClientDisconnect):
        return Response(status_code=CLIENT_LEFT)
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {path}"
        response = error_response(path, RequestError(message, status=error.status_code))
        response.headers.update(error.headers or {})
        return response
    return error_response(path, internal_error())  # Starlette raises it again, to be logged


def add_error_handlers(app: FastAPI) -> None:
    for kind in (RequestError, ClientDisconnect, HTTPException, Exception):
        app.add_exception_handler(kind, _handle)
