"""What other threads tell rank 0's loop. `transfer.peers.messages` has those about other groups."""

from dataclasses import dataclass

from kvmesh.cluster.protocol.messages import ToGroup
from kvmesh.worker.cache.work import Report, Stored
from kvmesh.worker.engine.stream import Connection
from kvmesh.worker.inbox import Query


@dataclass
class FoundOnDisk:
    spans: list[Stored]
    asked_at: float  # on the cache's monotonic clock


@dataclass
class FromGateway:
    connection: Connection
    message: ToGroup | None  # None when its stream has ended
    found: FoundOnDisk | None = None  # of a request's prompt


@dataclass
class FromRank:
    rank: int
    report: Report


@dataclass
class DiskChanged:
    """Someone has written to the disk cache, or deleted from it."""

    lanes: dict[bytes, int]  # that the disk has now, of spans in the span table
    anew: bool  # it has none of the others
    spans: int  # how many it has in all
    asked_at: float


class BeginDrain(Query[None]):
    """Tell the gateways to send no new requests."""


class GiveBackStreams(Query[None]):
    """End every sequence, for its gateway to continue elsewhere, and take no more."""


class IsIdle(Query[bool]):
    """Whether no sequence runs or waits."""


class IsUnneeded(Query[bool]):
    """Whether it is idle, and has no part in any hand-over."""


class HaveParted(Query[bool]):
    """Whether every gateway has heard the end of all that it sent."""


class IsSaved(Query[bool]):
    """Whether every block that is meant for the disk has been written."""
