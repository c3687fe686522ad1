"""A tenant's limits on requests and tokens a minute, as one gateway keeps them.

Each is a bucket that holds a minute's worth. A request passes while anything is left in both, and
may leave a debt, since its cost is not known beforehand.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from kvmesh.cluster.config.tenants import Tenant
from kvmesh.cluster.errors import RequestError


@dataclass
class _Bucket:
    noun: str
    limit: int | None = None
    used: float = 0.0  # by all gateways, less what has come back
    spent: float = 0.0  # by this one, ever

    def add(self, amount: float) -> None:
        self.used = max(0.0, self.used + amount) if self.limit else 0.0


class Account:
    """It outlasts changes to the tenant's keys and limits."""

    def __init__(self, tenant: Tenant, clock: Callable[[], float]) -> None:
        self._buckets = _Bucket("requests"), _Bucket("tokens")
        self._clock, self._refilled = clock, clock()
        self.change(tenant)

    def change(self, tenant: Tenant) -> None:
        self.tenant, (requests, tokens) = tenant, self._buckets
        requests.limit, tokens.limit = tenant.requests_per_minute, tenant.tokens_per_minute

    @property
    def limited(self) -> bool:
        return any(bucket.limit for bucket in self._buckets)

    def check(self) -> None:
        """Raises 429 if a limit is reached."""
        self._refill()
        waits = [
            (60 * (bucket.used + 1 - bucket.limit) / bucket.limit, bucket.limit, bucket.noun)
            for bucket in self._buckets
            if bucket.limit and bucket.used + 1 > bucket.limit
        ]
        if waits:
            seconds, limit, noun = max(waits)
            raise RequestError(
                f"This tenant's limit of {limit} {noun} a minute is reached.",
                status=429,
                code="rate_limit_exceeded",
                retry_after=math.ceil(seconds),
            )

    def charge(self, requests: float, tokens: float) -> None:
        """A negative amount gives back."""
        self._refill()
        for bucket, amount in zip(self._buckets, (requests, tokens), strict=True):
            bucket.add(amount)
            bucket.spent += amount

    def statement(self) -> list[tuple[float, float]]:
        """For other gateways: of each bucket, what is used and what this gateway has spent."""
        self._refill()
        return [(bucket.used, bucket.spent) for bucket in self._buckets]

    def hear(
        self, now: list[tuple[float, float]], before: list[tuple[float, float]] | None
    ) -> None:
        """Another gateway's `statement`, and its last one."""
        self._refill()
        for place, bucket in enumerate(self._buckets):
            used, spent = now[place]
            bucket.add(spent - before[place][1] if before else max(0.0, used - bucket.used))

    def _refill(self) -> None:
        now = self._clock()
        for bucket in self._buckets:
            bucket.add(-(now - self._refilled) / 60 * (bucket.limit or 0))
        self._refilled = now
