"""What the router chose for a request, and why."""

from dataclasses import dataclass

from msgspec import Struct

from kvmesh.cluster.index import Match, Prompt
from kvmesh.router.routing.targets import Targets

_AMPLE = 0.5  # of a short prompt's target
_NEW_SHARE = 0.25  # so it gives way for about as long as its own prefill takes


class Candidate(Struct, gc=False):
    """One group as the router saw it. Nothing here tells what the prompt said."""

    group: str
    match: Match
    expected: int  # tokens cached there once this gateway's requests in flight are prefilled
    requests: float  # running and waiting
    queued_tokens: float
    fullness: float  # of the device pool, were all those requests running; may be over 1
    pull_from: str | None = None
    adapter_wait: float = 0.0  # predicted seconds until its adapter is in a slot there
    first_token: float = 0.0  # predicted seconds
    late: float = 0.0  # the most seconds by which any deadline there would then be missed
    cost: float = 0.0  # the policy's score, in its own unit; the least wins


@dataclass(frozen=True, slots=True)
class Decision:
    policy: str
    chosen: Candidate
    candidates: list[Candidate]
    prompt: Prompt
    choices: int
    new_tokens: int  # that the chosen group is expected to compute
    targets: Targets
    due: float  # seconds until its next token
    handed: bool = False  # a prefill group computes the prompt for it

    @property
    def group(self) -> str:
        return self.chosen.group

    @property
    def pull_from(self) -> str | None:
        return self.chosen.pull_from

    @property
    def early(self) -> float:
        """The seconds by which its turn precedes its deadline.

        Where it has ample time, a long prompt need not let every shorter one pass. It then ranks
        as a prompt with a share of its new tokens.
        """
        if self.chosen.first_token > _AMPLE * self.targets.first_token:
            return 0.0
        return self.targets.prompt_token * (self.prompt_len - _NEW_SHARE * self.new_tokens)

    @property
    def too_late(self) -> bool:
        """Whether the group is too far behind to take a request that may still be refused."""
        return self.chosen.late > self.targets.most_late

    @property
    def prompt_len(self) -> int:
        return len(self.prompt)
