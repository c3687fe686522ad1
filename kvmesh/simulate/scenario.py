"""What is simulated: the cluster, its speeds, and the service that counts as good enough."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Scenario:
    groups: int = 8
    device_tokens: int = 400_000  # this and the next four: for each group
    host_tokens: int = 1_200_000
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 8192
    block_size: int | None = None  # None suits the trace
    max_waiting: int = 512
    prefill_groups: int = 0  # beside `groups`
    prefill_group_size: float = 1.0  # as a multiple of the others' ranks

    step_seconds: float = 0.006
    context_seconds: float = 44e-9  # added to a step by each context token of a decoding sequence
    prefill_rate: float = 35_000  # this and the next two: tokens a second
    promotion_rate: float = 200_000
    pull_rate: float = 80_000
    attention_seconds: float = 0.0  # added to a prompt token by each token before it
    event_delay: float = 0.010
    lag: float = 2.0  # the most that the scheduler's view of a stream trails; 0 takes no short cuts

    # The targets of fair capacity, by which the `kvmesh` policy also schedules.
    fair_first_token_seconds: float = 1.0
    prompt_token_seconds: float = 1e-4
    token_seconds: float = 0.2  # on average, after the first
    fair_attainment: float = 0.99  # the share of requests that must meet both
    # Those of the laxer `capacity`, with `token_seconds`.
    first_token_seconds: float = 2.0
    attainment: float = 0.9

    @property
    def cards(self) -> float:
        """In groups of the usual size."""
        return self.groups + self.prefill_groups * self.prefill_group_size

    def first_token_target(self, prompt: int) -> float:
        return self.fair_first_token_seconds + self.prompt_token_seconds * prompt

    def for_prefill_groups(self) -> "Scenario":
        """A larger group is taken to hold more and to prefill faster, both in proportion."""
        size = self.prefill_group_size
        return replace(
            self,
            device_tokens=int(self.device_tokens * size),
            prefill_rate=self.prefill_rate * size,
        )
