"""Rank 0's loans to groups that want its blocks: it leases them while those read."""

import threading
from contextlib import AbstractContextManager
from itertools import count

from kvmesh.cluster.cache.hashing import PrefixHashes
from kvmesh.worker.cache.blocks import Block, BlockCache
from kvmesh.worker.inbox import Inbox
from kvmesh.worker.scheduler.scheduler import Scheduler
from kvmesh.worker.transfer.peers.messages import Release
from kvmesh.worker.transfer.peers.protocol import MOST_LOAN_SECONDS, Borrow, Loan


class Lending:
    """Its methods are called off the loop, and do not wait for a step to end.

    Groups are pulled from when they are busy, and a lease is safe in the middle of a step.
    """

    def __init__(
        self, scheduler: Scheduler, inbox: Inbox, cache_lock: AbstractContextManager[object]
    ) -> None:
        self._scheduler = scheduler
        self._cache = scheduler.cache
        self._inbox = inbox
        self._cache_lock = cache_lock
        self._ids = count()
        self._loans: dict[int, tuple[list[Block], threading.Timer]] = {}

    def lend(self, borrow: Borrow) -> Loan:
        cache = self._cache
        prompt = PrefixHashes(borrow.root, borrow.tokens, cache.layout.block_size)
        with self._cache_lock:
            blocks = lendable(cache, borrow, prompt) if borrow.format == cache.layout.format else []
            cache.lease_all(blocks)
            places = [span.nearest(lane) for span, lane in blocks]
            milestone, layout = self._scheduler.milestone, cache.layout
            loan = Loan(next(self._ids), layout.ranks, milestone, places, layout.cuts)
        timer = threading.Timer(min(borrow.seconds, MOST_LOAN_SECONDS), self.take_back, (loan.id,))
        timer.daemon = True
        self._loans[loan.id] = (blocks, timer)
        timer.start()
        return loan

    def take_back(self, loan: int) -> bool:
        """False if the loan had run out."""
        blocks, timer = self._loans.pop(loan, ([], None))
        if timer is None:
            return False
        timer.cancel()
        self._inbox.put(Release(blocks))
        return True


def lendable(cache: BlockCache, borrow: Borrow, prompt: PrefixHashes) -> list[Block]:
    """`prompt` has the hashes of the tokens that are asked for."""
    lanes, blocks = range(len(cache.layout.lanes)), []
    if len(prompt) and (match := cache.match(prompt)).matched_len > borrow.have:
        blocks = [block for block in match.blocks(cache.layout) if block[0].end > borrow.have]
    for span_hash, wanted in borrow.spans:
        if span := cache.spans.get(span_hash):
            blocks += [(span, n) for n in lanes if (span.in_memory & wanted) >> n & 1]
    return blocks
