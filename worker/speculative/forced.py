"""Drafts of the tokens that a grammar forces, such as a schema's keys."""

from kvmesh.worker.scheduler.sequence import BatchSeq
from kvmesh.worker.speculative.interface import Guess, Guesser, Prior, Proposer

_SURE: Prior = (0.9, 0.97)  # the model may yet spell that text in other tokens


class Forced(Proposer):
    def guesser(self, seq: BatchSeq) -> Guesser | None:
        def guess(most: int) -> Guess | None:
            return None if seq.in_flight else Guess(seq.sampler.forced()[:most], _SURE)

        return guess if seq.request.sampling.grammar else None
