"""The seam for routing policies: each gives every candidate a cost, and the least wins."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from kvmesh.cluster.index import Match
from kvmesh.router.routing.decision import Candidate
from kvmesh.router.routing.group_load import Flight, GroupLoad
from kvmesh.router.routing.speeds import Speeds
from kvmesh.router.routing.targets import Targets


@dataclass(frozen=True, slots=True)
class Situation:
    """All that a policy may know when it routes one request."""

    prompt_len: int
    max_tokens: int  # 0 if unknown
    choices: int
    candidates: list[Candidate]
    groups: dict[str, GroupLoad]  # also those that are not candidates
    matches: dict[str, Match]  # likewise
    sharers: int  # this gateway's requests in flight that have the cached prefix too
    speeds: Speeds
    targets: Targets
    due: float  # seconds until its next token
    gateways: float  # about how many are sending
    passes: bool = False  # its tenant is within its share, and need not wait behind others

    def wait_seconds(self, candidate: Candidate) -> float:
        """How long a group needs for the prefill that is queued there, at its own speed."""
        rate = self.groups[candidate.group].load.rates.prefill
        return 0.0 if self.passes else candidate.queued_tokens / (rate or self.speeds.prefill)

    def lacking_tokens(self, candidate: Candidate) -> float:
        """The room that a group's sequences must give back before this request can start."""
        pool = self.groups[candidate.group].pool_tokens
        return 0 if self.passes else max(0, (candidate.fullness - 1) * pool + self.prompt_len)

    def new_tokens(self, candidate: Candidate) -> int:
        """The prompt tokens that a group would compute."""
        lender = candidate.pull_from
        return self.prompt_len - (
            self.matches[lender].matched_len if lender else candidate.expected
        )


class Policy(ABC):
    name: ClassVar[str]
    # What goes with its choice of group. The published rules have none of these.
    deadlines: bool = False  # groups serve by deadline, and a request that would be late is refused
    pauses: bool = False  # streams that are ahead give up their room for a while
    late_binding: bool = False  # a request that waits moves to a group that has become free
    migration: bool = False  # a stream moves off a group that lacks room

    @abstractmethod
    def score(self, situation: Situation) -> None:
        """Set each candidate's `cost`. A policy that pulls also sets the fields for that."""

    def tie_break(self, candidate: Candidate) -> float:
        """Orders candidates of equal cost. Those that are still equal take turns."""
        return 0.0

    def sent(self, flight: Flight) -> None:  # noqa: B027
        """For a policy that keeps accounts of its own."""

    def finished(self, flight: Flight) -> None:  # noqa: B027
        """Called once for each flight that `sent` saw."""
