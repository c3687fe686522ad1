"""Where a new request is let in, refused for want of room, or kept until some group is ready."""

import asyncio
import math
from collections import Counter

from kvmesh.cluster.clock import Clock
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.errors import RequestError
from kvmesh.router.fleet.group_registry import GroupRegistry, Member
from kvmesh.router.fleet.request_metrics import RequestMetrics
from kvmesh.router.http.trail import trail

WAIT_SECONDS = 900.0  # for a group: enough to add a node and load a large model
STOPPING = "the gateway is stopping"
_RETRY_AFTER = (1, 30)  # seconds, the least and the most


def too_late(seconds: float) -> tuple[str, float]:
    return f"every group is {seconds:.1f} s or more behind", seconds


class WaitQueue:
    """Its refusals are `RequestError`s with status 429 or 503."""

    def __init__(
        self, config: ServeConfig, registry: GroupRegistry, metrics: RequestMetrics, clock: Clock
    ) -> None:
        self._config = config
        self._registry = registry
        self._metrics = metrics
        self._clock = clock
        self._waiters: dict[asyncio.Future[None], float] = {}  # and since when each waits
        self._tenants: Counter[str] = Counter()  # of the waiters
        self._closed = False

    @property
    def waiting(self) -> int:
        return len(self._waiters)

    def with_room(self, members: list[Member]) -> list[Member]:
        bound, router = self._config.max_waiting, self._registry.router
        return [m for m in members if router.requests(m.id) < m.info.max_num_seqs + bound]

    def refusal(self, members: list[Member]) -> tuple[str, float] | None:
        """If none has room in its queue, or all are far behind: for `overloaded`."""
        if with_room := self.with_room(members):
            overdue = min(member.load.backlog.overdue for member in with_room)
            late = overdue and overdue > self._registry.router.targets().most_late
            return too_late(overdue) if late else None
        backlog = min(m.load.queued_tokens / (m.load.rates.prefill or math.inf) for m in members)
        return "every group's queue is full", backlog

    async def wait_for_group(self) -> None:
        if self._closed:
            raise self._unavailable(STOPPING)
        # As many may wait as the first group to arrive would admit, and each tenant its part.
        seen, most = trail(), self._config.max_num_seqs + self._config.max_waiting
        tenant, tenants = seen.tenant.name, self._tenants
        if len(self._waiters) >= most and tenants[tenant] * len(tenants.keys() | {tenant}) >= most:
            raise self.overloaded("too many requests are waiting for a group to start", 10)
        waiter: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        if not self._waiters:
            self._registry.poll_soon()
        self._waiters[waiter] = since = self._clock.monotonic()
        self._tenants[tenant] += 1
        try:
            await waiter
        finally:
            del self._waiters[waiter]
            self._tenants -= Counter([tenant])
            seen.waited += self._clock.monotonic() - since
            seen.phase("queue", since, self._clock.monotonic())

    def review(self) -> None:
        """Let in whoever waits, if a group is ready, or give up on them."""
        ready, now = self._registry.ready(), self._clock.monotonic()
        for waiter, since in self._waiters.items():
            if waiter.done():
                continue
            if ready and not self._closed:
                waiter.set_result(None)
            elif cause := self._cause_to_refuse(since, now):
                waiter.set_exception(self._unavailable(cause))

    def close(self) -> None:
        self._closed = True
        self.review()

    def _cause_to_refuse(self, since: float, now: float) -> str | None:
        if self._closed:
            return STOPPING
        if self._registry.failure is not None:
            return f"the model has failed: {self._registry.failure}"
        # Only a poll made since the request came counts: the hold may just have been lifted.
        if self._registry.held == 0 and (self._registry.polled_at or 0.0) > since:
            return "the number of groups is held at 0 (see /admin/scale)"
        if now - since > WAIT_SECONDS:
            return f"none became ready within {WAIT_SECONDS:g} s"
        return None

    def overloaded(self, cause: str, seconds: float) -> RequestError:
        self._metrics.refused("overloaded")
        least, most = _RETRY_AFTER
        return RequestError(
            f"The server is overloaded: {cause}. Try again shortly.",
            status=429,
            code="overloaded",
            retry_after=max(least, min(most, math.ceil(seconds))),
        )

    def _unavailable(self, cause: str) -> RequestError:
        self._metrics.refused("unavailable")
        return RequestError(
            f"No group can serve the request: {cause}.",
            status=503,
            code="unavailable",
            retry_after=_RETRY_AFTER[1],
        )
