"""Whose each cached span is, and how much of a pool each tenant may count on."""

from dataclasses import dataclass

from kvmesh.cluster.cache.hashing import TENANT_BYTES

# After this long without a request, a tenant's blocks compete by their age alone.
IDLE_SECONDS = 600.0

DEFAULT = b""


@dataclass(slots=True)
class Holder:
    weight: float
    asked_at: float
    leased: float = 0.0  # the share of the device pool that its running sequences have


class Tenancy:
    """An owner is how a tenant's roots begin. Any other root is the default tenant's."""

    def __init__(self) -> None:
        self.holders: dict[bytes, Holder] = {}
        self._now = 0.0

    def note(self, root: bytes | None, weight: float, now: float) -> None:
        """A request has come: with the root of its hashes, or with None from the default tenant."""
        holder = self.holders.setdefault(root[:TENANT_BYTES] if root else DEFAULT, Holder(0, 0))
        holder.weight, holder.asked_at, self._now = weight, now, now

    def owner(self, root: bytes) -> bytes:
        return tag if (tag := root[:TENANT_BYTES]) in self.holders else DEFAULT

    def is_active(self, owner: bytes) -> bool:
        holder = self.holders.get(owner)
        return holder is not None and self._now - holder.asked_at < IDLE_SECONDS

    def active(self) -> dict[bytes, Holder]:
        return {owner: each for owner, each in self.holders.items() if self.is_active(owner)}
