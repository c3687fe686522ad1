"""What a rank says on a connection to a rank of another group. Each request has one reply."""

from typing import Annotated

from msgspec import Meta, Struct

from kvmesh.worker.cache.work import BlockRef
from kvmesh.worker.transfer.peers.protocol import Seconds
from kvmesh.worker.transfer.tiers.shard import ShardLabel

MOST_BLOCKS = 32  # in a `Read`, so that the next one fits the socket's buffer while it waits

Parts = list[tuple[str, tuple[int, ...]]]  # each one's type and shape


class _Message(Struct, tag=True):
    pass


class Greeting(_Message):
    """The caller's first message, and the answer to it. Each shows that it knows the secret."""

    version: int
    proof: bytes
    form: str = ""  # that of the answering rank's pool, if its blocks can be read in place


class Call(_Message):
    """To rank 0: an encoded `PeerRequest`."""

    body: bytes


class Answer(_Message):
    body: bytes


class Read(_Message):
    """To any rank: these heads and layers of a run of lent blocks of one lane."""

    milestone: int
    blocks: Annotated[list[BlockRef], Meta(min_length=1, max_length=MOST_BLOCKS)]
    first_head: int
    stop_head: int
    first_layer: int  # counted among the lane's
    stop_layer: int
    timeout: Seconds
    in_place: bool = False  # in the pool's own form, and not the portable one


class Shipment(_Message):
    """Answers a `Read`. The bytes of its parts follow it, end to end."""

    labels: list[ShardLabel]
    parts: Parts
    address: Annotated[int, Meta(ge=0)] = 0  # after a `Stage`, where they lie for NIXL instead


class Stage(_Message):
    """Set buffers aside for the `Read`s that follow, from which NIXL will fetch the bytes."""

    timeout: Seconds


class Staged(_Message):
    metadata: bytes = b""  # NIXL's description of the buffers; none if the rank sets none aside


class Done(_Message):
    """Ends what a `Stage` began. It is answered in kind."""


class Refusal(_Message):
    """In place of any other reply."""

    reason: str


Request = Call | Read | Stage
Message = Greeting | Request | Answer | Shipment | Staged | Done | Refusal
