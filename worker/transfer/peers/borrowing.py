"""Rank 0's pulls from other groups: a request's prefix, or spans that a peer offers.

A pull is a loan: the holder leases the blocks, our ranks read them from its ranks, and they count
only if the loan still stands at the end. Any failure just means computing them here.
"""

import logging
import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol, TypeVar, cast

import msgspec

from kvmesh.cluster.cache.hashing import HASH_BYTES, TOKEN_BYTES
from kvmesh.cluster.logs import Seldom
from kvmesh.worker.cache.blocks import BlockCache
from kvmesh.worker.cache.meter import Source
from kvmesh.worker.cache.work import BlockRef, Lender
from kvmesh.worker.distributed.placement import Peers
from kvmesh.worker.inbox import EngineStopped, Inbox
from kvmesh.worker.transfer.peers.messages import BeginPull, ChooseOffers, FinishPull, PullRefused
from kvmesh.worker.transfer.peers.protocol import (
    MOST_LOAN_SECONDS,
    Borrow,
    GiveBack,
    Loan,
    Offer,
    PeerRequest,
    encode,
)

log = logging.getLogger("kvmesh.cache")

T = TypeVar("T")

_SPANS_A_LOAN = 256


class Puller(Protocol):
    def begin_pull(
        self, peer: str, borrow: Borrow, gained: list[Counter[Source]], afterwards: Sequence[object]
    ) -> None:
        """For the loop. However the pull goes, the loop then gets the messages `afterwards`."""


class Borrowing:
    """A `Puller`. Its other methods block, off the loop, and change the cache only by messages."""

    def __init__(self, cache: BlockCache, inbox: Inbox, peers: Peers) -> None:
        self._cache = cache
        self._now = cache.clock.monotonic
        self._inbox = inbox
        self._peers = peers
        self._log = Seldom(log)

    def ask(
        self, peer: str, request: PeerRequest, answer: type[T] | Any, timeout: float
    ) -> T | None:
        """Rank 0 of a peer's answer, or None if it gave none in time."""
        try:
            reply = self._peers.call(peer, encode(request), max(timeout, 0.01))
            return cast(T, msgspec.msgpack.decode(reply, type=answer))
        except Exception as error:  # whatever it is, the blocks can be computed
            self._log.warning("group %s did not answer: %r", peer, error, kind=peer)
            return None

    def begin_pull(
        self, peer: str, borrow: Borrow, gained: list[Counter[Source]], afterwards: Sequence[object]
    ) -> None:
        clears = self._cache.clears

        def pull() -> None:
            with suppress(EngineStopped):
                self._borrow(peer, borrow, gained, clears)
            for message in afterwards:
                self._inbox.put(message)

        threading.Thread(target=pull, name="kvmesh-pull", daemon=True).start()

    def adopt(
        self, peer: str, offers: Sequence[Offer], most: int | None, displace: bool, seconds: float
    ) -> int:
        """Pull offered spans in their order, as far as there is room. Returns the tokens gained."""
        deadline, clears = self._now() + seconds, self._cache.clears
        chosen = self._inbox.ask(ChooseOffers(offers, displace))[:most]
        step = max(1, min(_SPANS_A_LOAN, self._cache.counts().total // 4))
        gained: list[Counter[Source]] = []
        for first in range(0, len(chosen), step):
            left = deadline - self._now()
            borrow = Borrow(self._cache.layout.format, left, spans=chosen[first : first + step])
            if left <= 0 or not self._borrow(peer, borrow, gained, clears):
                break
        return sum(tokens.total() for tokens in gained)

    def _borrow(
        self, peer: str, borrow: Borrow, gained: list[Counter[Source]], clears: int
    ) -> bool:
        """Adds the tokens that arrive to `gained`. False if the peer failed."""
        seconds = min(borrow.seconds, MOST_LOAN_SECONDS)
        deadline = self._now() + seconds
        loan: Loan | None = self.ask(peer, borrow, Loan, seconds)
        if loan is None or not all(map(self._fits, loan.blocks)):
            self._inbox.put(PullRefused())
            return False
        lender = Lender(peer, loan.ranks, loan.milestone, deadline - self._now(), loan.cuts)
        transfer = self._inbox.ask(BeginPull(loan.blocks, lender, clears, bool(borrow.tokens)))
        stood = bool(self.ask(peer, GiveBack(loan.id), bool, max(1.0, deadline - self._now())))
        self._inbox.ask(FinishPull(transfer, stood, gained))
        return stood and not transfer.failed

    def _fits(self, block: BlockRef) -> bool:
        """The loop takes a loan's blocks on trust, and an error there would end the group."""
        layout, span = self._cache.layout, block.span
        return (
            0 <= block.lane < len(layout.lanes)
            and len(span.hash) == len(span.parent) == len(span.root) == HASH_BYTES
            and 0 < span.length <= layout.block_size
            and len(span.tokens) % TOKEN_BYTES == 0
            and span.start >= 0
            and span.start % layout.block_size == 0
        )
