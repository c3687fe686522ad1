"""Which version of the model a cluster serves. Groups and gateways all work it out from the list.

Groups of one deployment serve one version: one that has loaded another waits until they are gone.
A new deployment's version takes over, at an announced time, once it has as many groups as the old.
Prefill groups have no say in that, since they serve no request alone.
"""

from collections.abc import Iterable, Sequence

from kvmesh.cluster.config.roles import Role
from kvmesh.cluster.protocol.messages import GroupInfo, GroupState
from kvmesh.cluster.state.directory import GroupListing

# Every gateway hears of a takeover before it happens, and so all switch together.
NOTICE_SECONDS = 2.5


def rivals(own: GroupListing, listings: Iterable[GroupListing]) -> list[GroupListing]:
    """The groups of this deployment that serve, or are about to serve, another version."""
    return [
        other
        for other in listings
        if other.deployment == own.deployment
        and other.standing.weights == own.standing.weights
        and other.version not in (None, own.version)
        and other.state is not GroupState.DRAINING
        and other.refusal is None
    ]


def prevails(rival: GroupListing, own: GroupListing) -> bool:
    """Of two that start together one stands back, and the other waits until it has."""
    return rival.state is GroupState.READY or rival.id < own.id


def refusal(own: GroupInfo, served: GroupInfo) -> str:
    found, wanted = own.model, served.model
    return (
        f"group {own.id} does not join: it found {found.version}, which differs in "
        f"{' and '.join(found.differences(wanted))} from {wanted.version}, the version being "
        "served. Put the files back, or serve the new ones by restarting the server or deploying "
        "an update"
    )


def takeover_time(own: GroupListing, listings: Iterable[GroupListing], now: float) -> float | None:
    """`serves_from` for a group that is about to be ready."""
    if own.role is Role.PREFILL:
        return None
    ready = [g for g in listings if g.state is GroupState.READY and g.role is Role.BOTH]
    ours = [other for other in ready if other.version == own.version]
    theirs = [other for other in ready if other.version != own.version]
    our_time, their_time = _latest(ours), _latest(theirs)
    if not theirs or (our_time is not None and (their_time is None or our_time > their_time)):
        return our_time or 0.0
    if len(ours) + 1 < len(theirs):  # too few to carry the load yet
        return None
    return max(now, their_time or 0.0) + NOTICE_SECONDS


def serving(ready: Sequence[GroupListing], now: float) -> str | None:
    """The version that new requests go to."""

    def rank(listing: GroupListing) -> tuple[float, str]:
        since = listing.serves_from
        return (-1.0 if since is None or since > now else since), listing.version or ""

    return max(ready, key=rank).version if ready else None


def _latest(listings: Iterable[GroupListing]) -> float | None:
    return max((g.serves_from for g in listings if g.serves_from is not None), default=None)
