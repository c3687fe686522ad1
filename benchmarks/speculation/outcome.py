"""What one server made of one round of a load."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reply:
    prompt: list[int]
    tokens: list[int]
    text: str = ""
    first_token: float = 0.0  # seconds after it was sent; this and the rest: kvmesh's only
    accepted: int = 0
    rejected: int = 0


@dataclass(frozen=True)
class Outcome:
    seconds: float  # until the last user has its last reply
    talks: list[list[Reply]]  # for each user, in turn

    @property
    def replies(self) -> list[Reply]:
        return [reply for talk in self.talks for reply in talk]

    @property
    def rate(self) -> float:
        """Output tokens a second, prefill included. Rounding may change a reply's length."""
        return sum(len(reply.tokens) for reply in self.replies) / self.seconds

    @property
    def decode_rate(self) -> float | None:
        """The same after each first token. Several users' prefills and decodes overlap."""
        waits = sum(reply.first_token for reply in self.replies)
        if len(self.talks) > 1 or not waits:
            return None
        return sum(len(reply.tokens) - 1 for reply in self.replies) / (self.seconds - waits)
