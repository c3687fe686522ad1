"""Drafts from the request's `prediction`, which the reply is expected to follow from its start."""

from kvmesh.cluster.cache.hashing import TOKEN_BYTES, pack_tokens
from kvmesh.worker.scheduler.sequence import BatchSeq
from kvmesh.worker.speculative.copying import RESUMED, Copying, Place, longest_match
from kvmesh.worker.speculative.interface import Guesser, Proposer

_OPENING_TOKENS = 16  # a reply may begin with a few of its own, such as a code fence


class Prediction(Proposer):
    def guesser(self, seq: BatchSeq) -> Guesser | None:
        if not seq.request.prediction:
            return None
        source, text = pack_tokens(seq.request.prediction), seq.hashes.packed

        def find() -> Place | None:
            place = longest_match(source, text, 0, len(source) - TOKEN_BYTES, latest=False)
            if seq.n_gen > _OPENING_TOKENS:
                return place
            if place is not None and place.at <= _OPENING_TOKENS * TOKEN_BYTES:
                place.prior = RESUMED
            return place or Place(source, 0, 0)

        return Copying(text, find)
