"""How a group joins warm, and how it retires without losing a stream or its cache."""

import math
import time
from collections.abc import Callable, Sequence

from kvmesh.worker.cache.blocks import BlockCache
from kvmesh.worker.engine.messages import (
    BeginDrain,
    GiveBackStreams,
    HaveParted,
    IsIdle,
    IsSaved,
    IsUnneeded,
)
from kvmesh.worker.inbox import Inbox, Query
from kvmesh.worker.transfer.peers.borrowing import Borrowing
from kvmesh.worker.transfer.peers.lending import Lending
from kvmesh.worker.transfer.peers.messages import CollectOffers, WhichHeld
from kvmesh.worker.transfer.peers.offers import by_value, still_needed
from kvmesh.worker.transfer.peers.protocol import Adopt, Borrow, GiveBack, ListOffers, Offer, encode

_WARM_SHARE = 0.5  # of a new group's device pool; the rest is for the work that it was added for
_PROBE_SECONDS = 5.0
_PARTING_SECONDS = 10.0  # for a gateway that has stalled
# Shares of the drain's time by which the first hand-off, and the streams, must be over.
_FIRST_HAND_OFF = 0.5
_STREAMS = 0.85


class Handover:
    """Rank 0's dealings with other groups. Its methods are called off the loop."""

    def __init__(
        self,
        group_id: str,
        cache: BlockCache,
        inbox: Inbox,
        borrowing: Borrowing,
        lending: Lending,
        recall: Callable[[bytes, Sequence[int]], None],
    ) -> None:
        """`recall` has the cache know what the disk holds of some tokens under a root."""
        self._recall = recall
        self._group_id = group_id
        self._format = cache.layout.format
        self._counts = cache.counts
        self._inbox = inbox
        self._borrowing = borrowing
        self._lending = lending
        self._draining = False

    def answer(self, request: Borrow | GiveBack | ListOffers | Adopt) -> bytes:
        match request:
            case Borrow():
                if request.tokens and request.format == self._format:
                    self._recall(request.root, request.tokens)
                return encode(self._lending.lend(request))
            case GiveBack():
                return encode(self._lending.take_back(request.loan))
            case ListOffers():
                return encode(self._offers() if request.format == self._format else [])
            case Adopt():
                return encode(self._adopt(request))

    def warm_up(self, peers: Sequence[str], timeout: float) -> int:
        deadline, gained = time.monotonic() + timeout, 0
        for place, peer in enumerate(peers):
            seconds = (deadline - time.monotonic()) / (len(peers) - place)
            listing = ListOffers(self._format)
            offers: list[Offer] = self._borrowing.ask(peer, listing, list[Offer], seconds) or []
            pool = self._counts()
            room = int(pool.total * _WARM_SHARE) - (pool.total - pool.free)
            most = max(0, room) // (len(peers) - place)
            gained += self._borrowing.adopt(peer, offers, most, False, seconds)
        return gained

    def drain(self, peers: Sequence[str], timeout: float) -> None:
        started, self._draining = time.monotonic(), True
        self._inbox.ask(BeginDrain())
        probe = min(_PROBE_SECONDS, timeout / 4)
        heirs = [peer for peer in peers if self._offer(peer, [], False, probe) is not None]
        if heirs:
            # Blocks go ahead of the streams, which then go on without computing their prefix again.
            self._hand_off(heirs, started + timeout * _FIRST_HAND_OFF)
        else:
            self._until(IsIdle, started + timeout * _STREAMS)
        self._inbox.ask(GiveBackStreams())
        self._hand_off(heirs, started + timeout)
        self._until(IsSaved, started + timeout)

    def finish(self, timeout: float) -> None:
        """As `drain`, but streams end here, since other groups are about to change too."""
        self._draining = True
        self._inbox.ask(BeginDrain())
        while True:
            self._until(IsUnneeded, math.inf)
            self._until(HaveParted, time.monotonic() + _PARTING_SECONDS)
            if self._inbox.ask(IsUnneeded()):
                break
        self._inbox.ask(GiveBackStreams())
        self._until(IsSaved, time.monotonic() + timeout)

    def _offers(self) -> list[Offer]:
        return by_value(self._inbox.ask(CollectOffers()))

    def _adopt(self, adopt: Adopt) -> list[bytes] | None:
        if adopt.format != self._format or self._draining:
            return None
        if not adopt.offers:
            return []
        self._borrowing.adopt(adopt.group, adopt.offers, None, adopt.displace, adopt.seconds)
        return self._inbox.ask(WhichHeld(adopt.offers))

    def _offer(
        self, peer: str, offers: list[Offer], displace: bool, seconds: float
    ) -> list[bytes] | None:
        adopt = Adopt(self._format, self._group_id, offers, displace, 0.9 * seconds)
        return self._borrowing.ask(peer, adopt, list[bytes] | None, seconds)

    def _hand_off(self, heirs: Sequence[str], deadline: float) -> None:
        """Fill the heirs' free slots first, and only then displace what they value less."""
        offers = self._offers() if heirs else []
        for displace in (False, True):
            for heir in heirs:
                if not offers or (seconds := deadline - time.monotonic()) <= 0:
                    return
                taken = set(self._offer(heir, offers, displace, seconds) or ())
                offers = still_needed(offers, taken)

    def _until(self, condition: Callable[[], Query[bool]], deadline: float) -> None:
        while not self._inbox.ask(condition()) and time.monotonic() < deadline:
            time.sleep(0.02)
