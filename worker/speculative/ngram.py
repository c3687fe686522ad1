"""Drafts from a sequence's own tokens: what followed the latest, longest repeat of its end."""

from kvmesh.cluster.cache.hashing import TOKEN_BYTES
from kvmesh.worker.scheduler.sequence import BatchSeq
from kvmesh.worker.speculative.copying import Copying, longest_match
from kvmesh.worker.speculative.interface import Guesser, Proposer


class Ngram(Proposer):
    def guesser(self, seq: BatchSeq) -> Guesser:
        text = seq.hashes.packed
        return Copying(text, lambda: longest_match(text, text, 0, len(text) - TOKEN_BYTES, True))
