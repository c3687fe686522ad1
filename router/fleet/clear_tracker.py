"""The clears that each HTTP request has lived through, so that it undoes none of them.

A group sees to that for the requests that it has. This is for one that reaches a group later.
"""

from collections.abc import Iterator, Set
from contextlib import contextmanager

from kvmesh.cluster.cache.key import CacheScope
from kvmesh.cluster.logs import current_request


class ClearTracker:
    def __init__(self) -> None:
        self._clears: dict[str | None, set[CacheScope]] = {}  # by request

    @contextmanager
    def watching(self, request_id: str) -> Iterator[None]:
        self._clears[request_id] = set()
        try:
            yield
        finally:
            del self._clears[request_id]

    def clear(self, key: CacheScope) -> None:
        for clears in self._clears.values():
            clears.add(key)

    def current(self) -> Set[CacheScope]:
        """Whose caches were cleared since this request came; None is all. It goes on growing."""
        return self._clears.get(current_request.get(), set())
