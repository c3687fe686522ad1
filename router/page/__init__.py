"""Serves the live page: the files of this folder, as they are. Its data is /admin/overview."""

from collections.abc import Awaitable, Callable
from importlib.resources import files
from pathlib import PurePath

from fastapi import FastAPI, Response

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "content-security-policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def add_page(app: FastAPI) -> frozenset[str]:
    """Returns the paths that it added. They hold no data, so they need no key."""
    paths = []
    for file in files(__name__).iterdir():
        if media_type := _TYPES.get(PurePath(file.name).suffix):
            paths.append("/" if file.name == "index.html" else f"/page/{file.name}")
            endpoint = _serve(file.read_bytes(), media_type)
            app.add_api_route(paths[-1], endpoint, methods=["GET", "HEAD"], include_in_schema=False)
    return frozenset(paths)


def _serve(content: bytes, media_type: str) -> Callable[[], Awaitable[Response]]:
    async def page_file() -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)

    return page_file
