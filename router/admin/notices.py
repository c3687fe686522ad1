"""Takes a change to every gateway: a clear, or an adapter that was loaded or unloaded.

The other gateways hear of it, and say that they have, in the reports that they swap every second.
"""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Awaitable, Callable, Sequence

from cachetools import TTLCache
from msgspec import Struct

from kvmesh.cluster.cache.key import CacheScope

log = logging.getLogger(__name__)

_NOTICE_SECONDS = 60.0
_MOST_NOTICES = 4096
_ANSWER_SECONDS = 5.0  # a gateway that has died never answers, and its last report lingers
_HURRIED_SECONDS = 0.1


class CacheCleared(Struct, frozen=True, tag=True):
    """It reaches a gateway's tokenised prompts, and its requests under way."""

    scope: CacheScope


class AdaptersChanged(Struct, frozen=True, tag=True):
    pass


Notice = CacheCleared | AdaptersChanged


class News(Struct):
    """One gateway's, by the notices' ids."""

    made: dict[str, Notice]
    followed: set[str]


class Notices:
    def __init__(self, follow: Callable[[Notice], Awaitable[None]], alone: bool) -> None:
        self._follow = follow
        self._alone = alone
        self._own: TTLCache[str, Notice] = TTLCache(_MOST_NOTICES, _NOTICE_SECONDS)
        self._followed: set[str] = set()
        self._awaited: dict[str, asyncio.Event] = {}
        self._untold = asyncio.Event()

    async def give(self, notice: Notice) -> None:
        """Returns once the other gateways have followed, or have had their time to."""
        await self._follow(notice)
        if self._alone:
            return
        name = secrets.token_hex(8)
        self._own[name], self._awaited[name] = notice, asyncio.Event()
        self._untold.set()
        try:
            await asyncio.wait_for(self._awaited[name].wait(), _ANSWER_SECONDS)
        except TimeoutError:
            log.warning("a gateway has not confirmed a change; if it still runs, it will follow")
        finally:
            del self._awaited[name]

    def news(self) -> News:
        self._untold.clear()
        with self._own.timer:  # stops the clock, or one could expire while it is being copied
            return News(dict(self._own.items()), self._followed)

    async def hear(self, told: News, others: Sequence[News]) -> None:
        """Follow the other gateways' notices, once each. `told` is what they were given in turn."""
        notices = {name: notice for other in others for name, notice in other.made.items()}
        for notice in {notices[name] for name in notices.keys() - self._followed}:
            await self._follow(notice)
            self._untold.set()
        self._followed = set(notices)
        for name in self._awaited.keys() & told.made.keys():
            if all(name in other.followed for other in others):
                self._awaited[name].set()

    async def pause(self, seconds: float) -> None:
        """Between two swaps of reports. It is cut short while a notice is going round."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(
                self._untold.wait(), _HURRIED_SECONDS if self._awaited else seconds
            )
