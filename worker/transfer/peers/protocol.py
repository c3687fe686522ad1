"""What one group's rank 0 asks of another's, through `Peers`. A transport carries the blocks."""

from typing import Annotated, ClassVar

import msgspec
from msgspec import Meta, Struct

from kvmesh.cluster.cache.format import CacheFormat
from kvmesh.worker.cache.work import BlockRef

Seconds = Annotated[float, Meta(ge=0)]  # which refuses NaN too
MOST_LOAN_SECONDS = 600.0  # whatever a peer asks for
_MOST_RANKS = 4096


class _Request(Struct, tag=True):
    pass


class Borrow(_Request):
    """Lease blocks for `seconds`: those of a prompt's match past `have`, and those of `spans`."""

    format: CacheFormat
    seconds: Seconds
    root: bytes = b""
    tokens: list[int] = []
    have: int = 0
    spans: list[tuple[bytes, int]] = []  # a hash, and a bit mask of lanes


class Loan(Struct):
    id: int
    ranks: Annotated[int, Meta(ge=1, le=_MOST_RANKS)]
    milestone: int
    blocks: list[BlockRef]
    cuts: Annotated[tuple[int, ...], Meta(max_length=_MOST_RANKS)] = ()  # as in its `CacheLayout`


class GiveBack(_Request):
    """Answered by whether the loan still stood. If not, what was read may have been overwritten."""

    loan: int


class Offer(Struct, array_like=True, gc=False):
    hash: bytes
    parent: bytes
    start: int
    uses: int
    last_used: float
    lanes: int  # the bit mask of those that are in memory
    spare: bool = False
    awaited: ClassVar[int] = 0  # a paused stream does not come with its blocks


class ListOffers(_Request):
    """Answered by the spans in memory, the most valuable first and each after its parent."""

    format: CacheFormat


class Adopt(_Request):
    """From a retiring group. Answered by the offers now held whole, or None if it takes none."""

    format: CacheFormat
    group: str
    offers: list[Offer]
    displace: bool  # also in place of less valuable spans, not only in free slots
    seconds: Seconds


PeerRequest = Borrow | GiveBack | ListOffers | Adopt

encode = msgspec.msgpack.encode


def decode_request(data: bytes) -> PeerRequest:
    request: PeerRequest = msgspec.msgpack.decode(data, type=PeerRequest)
    return request
