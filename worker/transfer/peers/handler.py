"""The loop's part in pulls, loans and hand-offs: all that touches the cache or the scheduler."""

from functools import partial

from kvmesh.worker.cache.scans import Scans
from kvmesh.worker.scheduler.admission import WORTH_WAITING, shared_prefix
from kvmesh.worker.scheduler.scheduler import Scheduler
from kvmesh.worker.scheduler.sequence import BatchSeq
from kvmesh.worker.transfer.peers import offers
from kvmesh.worker.transfer.peers.borrowing import Puller
from kvmesh.worker.transfer.peers.intakes import IntakePulled, Intakes
from kvmesh.worker.transfer.peers.messages import (
    BeginPull,
    ChooseOffers,
    CollectOffers,
    FinishPull,
    PrefixPulled,
    PullRefused,
    Release,
    WhichHeld,
)
from kvmesh.worker.transfer.peers.protocol import Borrow


class PeerHandler:
    def __init__(self, scheduler: Scheduler, scans: Scans, borrowing: Puller) -> None:
        self._scheduler = scheduler
        self._cache = scheduler.cache
        self._scans = scans
        self._borrowing = borrowing
        self.intakes = Intakes(scheduler, borrowing)

    def pull_prefix(self, seq: BatchSeq, peer: str) -> None:
        """Pull a waiting sequence's prefix once there is room, unless that is not worth it."""
        seq.pull = partial(self._pull, seq, peer)

    def _pull(self, seq: BatchSeq, peer: str) -> None:
        cache, pulls, have = self._cache, self._scheduler.admission.pulls, seq.expected
        enough = have + WORTH_WAITING
        if seq.known < enough or seq.reuse_limit is not None or seq.cleared:
            return
        if any(shared_prefix(seq.hashes, pulled) >= enough for pulled in pulls):
            return
        prompt, seconds = seq.hashes.copy(), self._scheduler.meter.patience(seq.known - have)
        borrow = Borrow(cache.layout.format, seconds, prompt.root, seq.tokens(0, seq.known), have)
        pulls.append(prompt)
        seq.pulled_at = cache.clock.monotonic()
        # What we have of the prefix must not be evicted to make room for the rest of it.
        ours = list(cache.match(prompt).blocks(cache.layout))
        cache.lease_all(ours)
        afterwards = [Release(ours), PrefixPulled(prompt)]
        self._borrowing.begin_pull(peer, borrow, seq.fetched, afterwards)

    def handle(self, message: object) -> None:
        cache, scheduler = self._cache, self._scheduler
        match message:
            case Release():
                cache.release_all(message.blocks)
            case BeginPull():
                cleared = cache.clearing or cache.clears != message.clears
                blocks = [] if cleared else message.blocks
                spare = 0 if message.admitted else len(scheduler.running)
                scheduler.fetcher.pull(blocks, message.lender, spare, message.reply.set_result)
            case FinishPull():
                scheduler.fetcher.finish(message.transfer, message.valid)
                message.gained.append(message.transfer.tokens)
                message.reply.set_result(None)
            case PullRefused():
                cache.counters.failed_transfers += 1
            case PrefixPulled():
                scheduler.admission.pulls.remove(message.prompt)
            case IntakePulled():
                self.intakes.pulled(message)
            case CollectOffers():
                self._scans.start(offers.collect(cache, message))
            case ChooseOffers():
                self._scans.start(offers.choose(cache, message))
            case WhichHeld():
                self._scans.start(offers.which_held(cache, message))
            case _:
                raise TypeError(f"the loop knows no message like {message!r}")
