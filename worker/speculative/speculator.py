"""Gathers the proposers' guesses for each sequence, drafts from the best, and judges them all."""

from collections.abc import Container, Iterable, Sequence
from itertools import takewhile

from kvmesh.cluster.config.speculative import Method
from kvmesh.worker.scheduler.drafting import Drafting
from kvmesh.worker.scheduler.plan import DRAFTED, StepPlan
from kvmesh.worker.scheduler.sequence import BatchSeq
from kvmesh.worker.speculative.acceptance import Acceptance
from kvmesh.worker.speculative.forced import Forced
from kvmesh.worker.speculative.interface import Guess, Guesser, Proposer
from kvmesh.worker.speculative.model import FromModel
from kvmesh.worker.speculative.ngram import Ngram
from kvmesh.worker.speculative.pace import Offer, Pace
from kvmesh.worker.speculative.prediction import Prediction
from kvmesh.worker.speculative.suffix import Suffix

_METHODS: dict[Method, tuple[type[Proposer], ...]] = {
    "ngram": (Ngram,),
    "suffix": (Suffix, Ngram),
    "draft_model": (FromModel,),
    "mtp": (FromModel,),
}

# With several steps in flight, a sequence gets drafts only by waiting for its last token, and the
# device then idles while the host plans. A batch waits to gain this many tokens a sequence.
_WORTH_WAITING = 0.25


def proposers_for(method: Method) -> list[Proposer]:
    return [Forced(), Prediction(), *(kind() for kind in _METHODS[method])]


class _Guessing:
    """One sequence's guesses, which stand until it gains tokens."""

    def __init__(self, guessers: Iterable[Guesser | None]) -> None:
        self.guessers = [*filter(None, guessers)]
        self.acceptance = Acceptance()
        self.guesses: list[Guess] = []
        self.drafted: Guess | None = None  # the one that a step has verified
        self.gain = 0.0  # expected of that


class Speculator(Drafting):
    def __init__(self, proposers: Sequence[Proposer], most_tokens: int, pace: Pace) -> None:
        self._proposers = proposers
        self._most_tokens = most_tokens
        self._pace = pace
        self._seqs: dict[BatchSeq, _Guessing] = {}

    def waiting(self, running: Sequence[BatchSeq]) -> Container[BatchSeq]:
        decoding = [seq for seq in running if not seq.prefilling]
        batch = len(decoding)
        if not (any(seq.in_flight for seq in decoding) and self._pace.may_pay(batch)):
            return ()
        gain = sum(self._expected_gain(seq, batch) for seq in decoding)
        return set(decoding) if gain > _WORTH_WAITING * batch else ()

    def propose(
        self, ready: Sequence[BatchSeq], batch: int, rows: int
    ) -> Iterable[tuple[BatchSeq, list[int]]]:
        if not (ready and self._pace.may_pay(batch)):
            return ()
        best = [self._best(seq, batch) for seq in ready]
        lengths = self._pace.lengths([offer for _, offer, _ in best], batch, rows)
        drafts = zip(ready, best, lengths, strict=True)
        return [(seq, tokens[:length]) for seq, (_, _, tokens), length in drafts if length]

    def gained(self, seq: BatchSeq, tokens: Sequence[int], drafts: int) -> None:
        if (own := self._seqs.get(seq)) is None or not tokens:
            return
        for guess in own.guesses:
            if guess.tokens[0] != DRAFTED:
                pairs = zip(guess.tokens, tokens, strict=False)
                right = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
                own.acceptance.judge(guess, right, min(right + 1, len(guess.tokens), len(tokens)))
            elif drafts and guess is own.drafted:
                own.acceptance.judge(guess, len(tokens) - 1, min(len(tokens), drafts))
            else:
                own.acceptance.fade(guess)
        own.guesses = []

    def stepped(self, plan: StepPlan, seconds: float) -> None:
        self._pace.stepped(plan, seconds)

    def ended(self, seq: BatchSeq) -> None:
        self._seqs.pop(seq, None)
        for proposer in self._proposers:
            proposer.ended(seq)

    def clear(self, prefix: bytes) -> None:
        for proposer in self._proposers:
            proposer.clear(prefix)

    def _expected_gain(self, seq: BatchSeq, batch: int) -> float:
        """By its committed tokens. What its grammar forces cannot be known before it has waited."""
        own = self._seqs.get(seq)
        gain = own.gain if own and seq.verifying else self._best(seq, batch)[0]
        return max(gain, 2 * _WORTH_WAITING) if seq.request.sampling.grammar else gain

    def _best(self, seq: BatchSeq, batch: int) -> tuple[float, Offer, list[int]]:
        """The guess that would gain the most tokens: that gain, its chances and its tokens."""
        seq.hash_output()
        if (own := self._seqs.get(seq)) is None:
            own = self._seqs[seq] = _Guessing(each.guesser(seq) for each in self._proposers)
        most, own.guesses = min(self._most_tokens, seq.max_tokens - seq.n_gen - 1), []
        best: tuple[float, Offer, list[int]] = 0.0, Offer([], False), []
        for guesser in own.guessers if most > 0 else ():
            if (guess := guesser(most)) is None:
                continue
            # The step samples a stop token without a row for it.
            tokens = [*takewhile(lambda token: token not in seq.stop_tokens, guess.tokens)]
            if tokens:
                own.guesses.append(guess := guess._replace(tokens=tokens))
                offer = Offer(own.acceptance.chances(guess), tokens[0] == DRAFTED)
                if (gain := self._pace.gain(offer, batch)) > best[0]:
                    best, own.drafted = (gain, offer, tokens), guess
        own.gain = best[0]
        return best
