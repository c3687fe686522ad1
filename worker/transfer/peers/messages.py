"""What the threads that talk to other groups ask of rank 0's loop."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from kvmesh.cluster.cache.hashing import PrefixHashes
from kvmesh.worker.cache.blocks import Block
from kvmesh.worker.cache.fetch import Transfer
from kvmesh.worker.cache.meter import Source
from kvmesh.worker.cache.work import BlockRef, Lender
from kvmesh.worker.inbox import Query
from kvmesh.worker.transfer.peers.protocol import Offer


@dataclass
class Release:
    blocks: list[Block]


@dataclass(eq=False)
class BeginPull(Query[Transfer]):
    """Answered once every rank has read what it can."""

    blocks: list[BlockRef]
    lender: Lender
    clears: int  # the cache's count when the pull was decided on; it must undo no clear since
    admitted: bool  # room was found for its sequence, so it need leave none for the others


@dataclass(eq=False)
class FinishPull(Query[None]):
    transfer: Transfer
    valid: bool  # the loan still stood at the end
    gained: list[Counter[Source]]  # gets the tokens, before any sequence can start on them


class PullRefused:
    """The peer gave no loan."""


@dataclass
class PrefixPulled:
    """Sequences need wait for this prompt no longer, whatever came of it."""

    prompt: PrefixHashes


class CollectOffers(Query[list[Offer]]):
    """The spans in memory, in no order."""


@dataclass(eq=False)
class ChooseOffers(Query[list[tuple[bytes, int]]]):
    """The hashes and lane masks of the blocks that are missing here, as far as there is room."""

    offers: Sequence[Offer]
    displace: bool


@dataclass(eq=False)
class WhichHeld(Query[list[bytes]]):
    """The hashes of the offers that are here with every lane that was offered."""

    offers: Sequence[Offer]
