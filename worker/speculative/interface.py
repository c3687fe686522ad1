"""What a proposer is. It only guesses: how much of a guess is verified is not its concern."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from kvmesh.worker.scheduler.sequence import BatchSeq

# Before a sequence has shown its own: the chance that a guess's next token is right, by how many
# tokens before it were. Entry n is for a count of n bits, and the last for any more.
Prior = tuple[float, ...]


class Guess(NamedTuple):
    tokens: list[int]  # or `DRAFTED`, for the ranks to fill in
    prior: Prior  # a sequence's record is kept for each prior
    matched: int = 0  # how many of the sequence's last tokens its source had right


# At most that many tokens after one sequence's committed ones, whose `hashes` are up to date.
Guesser = Callable[[int], Guess | None]


class Proposer(ABC):
    @abstractmethod
    def guesser(self, seq: BatchSeq) -> Guesser | None:
        """None if it will have nothing for this sequence."""

    def ended(self, seq: BatchSeq) -> None:  # noqa: B027 (most remember nothing)
        """A sequence has all its tokens."""

    def clear(self, prefix: bytes) -> None:  # noqa: B027
        """Forget the text whose roots begin so."""
