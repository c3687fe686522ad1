"""HTTP to a kvmesh server, with every failure turned into one line for the user."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import httpx
from httpx_sse import EventSource

from kvmesh.client.errors import ServerError

_CONNECT_SECONDS = 10.0
_READ_SECONDS = 30.0


class ServerClient:
    def __init__(self, url: str, key: str | None, direct: bool = False) -> None:
        """A `direct` one passes by any proxy that the environment names."""
        self.direct = direct
        url = url.strip() if "://" in url else f"http://{url.strip()}"
        self.url = url.rstrip("/").removesuffix("/v1")  # as OpenAI clients are given it
        key = (key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise ServerError("the key must be printable ASCII")
        self.headers = {"authorization": f"Bearer {key}"} if key else {}

    def get(self, path: str) -> Any:
        with self._request("GET", path, None, _READ_SECONDS) as response:
            try:
                return json.loads(response.read())
            except ValueError:
                raise ServerError(f"{self.url} does not answer like a kvmesh server") from None

    def post(self, path: str, body: object) -> Any:
        with self._request("POST", path, body, None) as response:
            return json.loads(response.read())

    @contextlib.contextmanager
    def stream(self, path: str, body: object) -> Iterator[tuple[str, Iterator[Any]]]:
        """Yields the group that was chosen, and the JSON of each event."""
        # No read timeout: the request may be waiting for a group to start.
        with self._request("POST", path, body, None) as response:
            yield response.headers.get("x-kvmesh-group", ""), _events(response)

    @contextlib.contextmanager
    def _request(
        self, method: str, path: str, body: object, read_timeout: float | None
    ) -> Iterator[httpx.Response]:
        timeout = httpx.Timeout(_CONNECT_SECONDS, read=read_timeout)
        content = None if body is None else json.dumps(body)
        headers = {"content-type": "application/json", **self.headers}
        try:
            with httpx.stream(
                method,
                self.url + path,
                content=content,
                headers=headers,
                timeout=timeout,
                trust_env=not self.direct,
            ) as response:
                if not response.is_success:
                    raise ServerError(self.refusal(response))
                yield response
        except httpx.ConnectError as error:
            raise ServerError(
                f"cannot reach {self.url} ({error}); start `kvmesh serve`, or pass --url"
            ) from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise ServerError(f"the request to {self.url} failed: {error}") from None

    def refusal(self, response: httpx.Response) -> str:
        if response.status_code == 401:
            kind = "API" if "/v1/" in response.url.path else "admin"
            problem = "refused the key" if self.headers else "needs a key"
            return f"{self.url} {problem}; pass its {kind} key with --{kind.lower()}-key"
        try:
            return str(json.loads(response.read())["error"]["message"])
        except (ValueError, LookupError, TypeError):
            return f"{response.url} answered {response.status_code} {response.reason_phrase}"


def _events(response: httpx.Response) -> Iterator[Any]:
    for sent in EventSource(response).iter_sse():
        if sent.data.startswith("{"):
            event = sent.json()
            if "error" in event:
                raise ServerError(event["error"]["message"])
            yield event
