"""What is simulated: the cluster, its speeds, and the service that counts as good enough."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Scenario:
    groups: int = 8
    device_tokens: int = 400_000  # this and the next four: for each group
    host_tokens: int = 1_200_000
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 8192  # of prefill, in one step
    max_waiting: int = 512
    prefill_groups: int = 0  # beside `groups`
    prefill_group_size: float = 1.0  # as a multiple of the others' ranks

    step_seconds: float = 0.006
    context_seconds: float = 44e-9  # added to a step by each context token of a decoding sequence
    prefill_rate: float = 35_000  # this and the next two: tokens a second
    promotion_rate: float = 200_000
    pull_rate: float = 80_000
    event_delay: float = 0.010

    first_token_seconds: float = 2.0
    token_seconds: float = 0.2  # on average, after the first
    attainment: float = 0.9  # the share of requests that must meet both

    def for_prefill_groups(self) -> "Scenario":
        """A larger group is taken to hold more and to prefill faster, both in proportion."""
        size = self.prefill_group_size
        return replace(
            self,
            device_tokens=int(self.device_tokens * size),
            prefill_rate=self.prefill_rate * size,
        )
