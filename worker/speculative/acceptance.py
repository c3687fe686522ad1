"""How often one sequence's guesses have been right, by their kind and by the evidence for them.

A guess from a text is judged whether or not it was verified, so the record costs no rows.
"""

from itertools import accumulate
from operator import mul

from kvmesh.worker.speculative.interface import Guess, Prior

_PRIOR_TOKENS = 3.0  # the prior weighs as much as this many judged tokens
_MEMORY = 0.98  # what a record keeps of itself with each token


class Acceptance:
    def __init__(self) -> None:
        self._records: dict[Prior, list[list[float]]] = {}  # for each entry: right, judged

    def chances(self, guess: Guess) -> list[float]:
        """For each token: that it and all those before it are right."""
        rates = [
            (right + usual * _PRIOR_TOKENS) / (judged + _PRIOR_TOKENS)
            for usual, (right, judged) in zip(guess.prior, self._record(guess), strict=True)
        ]
        return [*accumulate((rates[n] for n in _entries(guess, len(guess.tokens))), mul)]

    def judge(self, guess: Guess, right: int, judged: int) -> None:
        """Of its first `judged` tokens, the first `right` came true."""
        record = self._record(guess)
        for place, entry in enumerate(_entries(guess, judged)):
            counts = record[entry]
            counts[:] = counts[0] * _MEMORY + (place < right), counts[1] * _MEMORY + 1

    def fade(self, guess: Guess) -> None:
        """For a guess that went untried, so that its kind gets another chance in time."""
        for counts in self._record(guess):
            counts[:] = counts[0] * _MEMORY, counts[1] * _MEMORY

    def _record(self, guess: Guess) -> list[list[float]]:
        if guess.prior not in self._records:
            self._records[guess.prior] = [[0.0, 0.0] for _ in guess.prior]
        return self._records[guess.prior]


def _entries(guess: Guess, tokens: int) -> list[int]:
    last = len(guess.prior) - 1
    return [min(n.bit_length(), last) for n in range(guess.matched, guess.matched + tokens)]
