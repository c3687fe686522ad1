"""How many groups there should be: the autoscaling policy, with no Ray and no clock of its own."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.protocol.messages import Load

# A group is full when its queued prompts would take this long to compute.
_BACKLOG_SECONDS = 2.0
# Groups are added above the first share of capacity, and retired only if the rest would stay under
# the second. The gap keeps a steady load from moving the count back and forth.
_ADD_ABOVE = 0.85
_RETIRE_BELOW = 0.6


@dataclass(frozen=True)
class Pressure:
    """One group's load. The first four are 1.0 when the group is full in that respect."""

    sequences: float = 0.0  # running and waiting, over the batch limit
    backlog: float = 0.0  # uncached prompt tokens queued
    memory: float = 0.0  # leased blocks; cached ones make way, so they do not count
    # A prefill group's share of its time at work. Its backlog may never show that it is full,
    # since gateways prefill elsewhere as the queue grows.
    busy: float = 0.0
    requests: float = 0.0
    active: float = 0.0  # above 0 if it has worked since the last reading

    @classmethod
    def of(
        cls, load: Load, max_num_seqs: int, worked: bool, prefill_pace: float = 0.0
    ) -> "Pressure":
        """`prefill_pace` is the tokens a second that a prefill group has lately computed."""
        requests, rate = load.running + load.waiting, load.rates.prefill
        return cls(
            sequences=requests / max_num_seqs,
            backlog=load.queued_tokens / rate / _BACKLOG_SECONDS if rate else 0.0,
            memory=load.blocks.leased / max(load.blocks.total, 1),
            busy=prefill_pace / rate if rate else 0.0,
            requests=requests,
            active=float(worked or requests > 0),
        )


def groups_needed(groups: Sequence[Pressure], share: float) -> int:
    """The fewest groups that carry this load with none of their limits filled beyond `share`."""
    demand = max(
        sum(group.sequences for group in groups),
        sum(group.backlog for group in groups),
        sum(group.memory for group in groups),
        sum(group.busy for group in groups),
    )
    # One request cannot be split, however long its prompt.
    useful = math.ceil(sum(group.requests for group in groups))
    return max(min(math.ceil(demand / share), useful), any(group.active for group in groups))


@dataclass(frozen=True)
class Observation:
    now: float
    target: int  # the last decision
    running: int  # groups that have finished starting
    pressures: Sequence[Pressure]  # of those that have reported
    woken: bool = False  # requests wait at a gateway for any group at all
    held: int | None = None


class ScalingPolicy:
    """Adds groups after `upscale_delay` of high load; retires after `downscale_delay` of low."""

    def __init__(self, config: ServeConfig) -> None:
        self._config = config
        self._wanted: deque[tuple[float, int]] = deque()  # while above the target: when, how many
        self._enough: deque[tuple[float, int]] = deque()  # the same while below it
        self._first = True

    def decide(self, seen: Observation) -> int:
        least, most = self._config.replica_bounds
        first, self._first = self._first, False
        if seen.held is not None:
            self._wanted.clear()
            self._enough.clear()
            return seen.held
        if first or seen.woken or (seen.target and not seen.running):
            least = max(least, 1)

        def bounded(count: int) -> int:
            return min(max(count, least), most)

        target = bounded(seen.target)
        wanted = bounded(groups_needed(seen.pressures, _ADD_ABOVE))
        enough = bounded(groups_needed(seen.pressures, _RETIRE_BELOW))
        if len(seen.pressures) < seen.running:
            enough = max(enough, target)  # a silent group may be a busy one

        rise = _lasting(self._wanted, seen.now, wanted, wanted > target, self._config.upscale_delay)
        fall = _lasting(
            self._enough, seen.now, enough, enough < target, self._config.downscale_delay
        )
        return min(rise) if rise else max(fall) if fall else target


def _lasting(
    window: deque[tuple[float, int]], now: float, count: int, holds: bool, delay: float
) -> list[int]:
    """Once a condition has held for `delay` without a break, the counts seen in that time."""
    if not holds:
        window.clear()
        return []
    window.append((now, count))
    if now - window[0][0] < delay:
        return []
    counts = [count for _, count in window]
    window.clear()
    return counts
