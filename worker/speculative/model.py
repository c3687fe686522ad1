"""Drafts that the ranks make, with a draft model or head: see `worker/executor/drafters`."""

from kvmesh.worker.scheduler.plan import DRAFTED
from kvmesh.worker.scheduler.sequence import BatchSeq
from kvmesh.worker.speculative.interface import Guess, Guesser, Prior, Proposer

# A model's first draft, and those that build on its own drafts.
_USUAL: Prior = (0.7, 0.7, 0.7)


class FromModel(Proposer):
    def guesser(self, seq: BatchSeq) -> Guesser:
        return lambda most: Guess([DRAFTED] * most, _USUAL)
