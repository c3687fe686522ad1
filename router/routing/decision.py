"""What the router chose for a request, and why."""

from dataclasses import dataclass

from msgspec import Struct

from kvmesh.cluster.index import Match, Prompt


class Candidate(Struct, gc=False):
    """One group as the router saw it. Nothing here tells what the prompt said."""

    group: str
    match: Match
    expected: int  # tokens cached there once this gateway's requests in flight are prefilled
    requests: float  # running and waiting
    queued_tokens: float
    fullness: float  # of the device pool, were all those requests running; may be over 1
    pull_from: str | None = None
    set_aside: bool = False  # chosen for its long queue, to spare the others under overload
    first_token: float = 0.0  # predicted seconds
    cost: float = 0.0  # the policy's score, in its own unit; the least wins


@dataclass(frozen=True, slots=True)
class Decision:
    policy: str
    chosen: Candidate
    candidates: list[Candidate]
    prompt: Prompt
    choices: int
    new_tokens: int  # that the chosen group is expected to compute
    handed: bool = False  # a prefill group computes the prompt for it

    @property
    def group(self) -> str:
        return self.chosen.group

    @property
    def pull_from(self) -> str | None:
        return self.chosen.pull_from

    @property
    def prompt_len(self) -> int:
        return len(self.prompt)
