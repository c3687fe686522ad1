"""The published routing rules, and every policy by its name.

L is the prompt's length, h its tokens cached on the candidate, Q the uncached tokens queued there,
and n its running and waiting requests. None of these rules pulls from a peer.
"""

from dataclasses import dataclass, field

from kvmesh.cluster.config.serve import RoutingPolicyName
from kvmesh.router.routing.group_load import BlockCounter, Flight
from kvmesh.router.routing.least_delay import LeastDelay
from kvmesh.router.routing.policy import Policy, Situation


class RoundRobin(Policy):
    name = "round-robin"

    def score(self, situation: Situation) -> None:
        """All costs stay equal, and equals take turns."""


class LeastLoaded(Policy):
    name = "least-loaded"

    def score(self, situation: Situation) -> None:
        for candidate in situation.candidates:
            candidate.cost = candidate.requests


@dataclass(frozen=True)
class PrefixThreshold(LeastLoaded):
    """SGLang's rule: the longest match, unless it is short or the load is out of balance."""

    name = "prefix-threshold"
    match_ratio: float = 0.3
    balance_gap: float = 64
    balance_ratio: float = 1.5

    def score(self, situation: Situation) -> None:
        candidates = situation.candidates
        loads = [candidate.requests for candidate in candidates]
        most, least = max(loads), min(loads)
        unbalanced = most - least > self.balance_gap and most > self.balance_ratio * least
        longest = max(candidate.expected for candidate in candidates)
        if unbalanced or longest <= self.match_ratio * situation.prompt_len:
            super().score(situation)
            return
        for candidate in candidates:
            candidate.cost = situation.prompt_len - candidate.expected


@dataclass(frozen=True)
class OverlapCost(Policy):
    """NVIDIA Dynamo's rule: Q + L - credit, plus the distinct prompt tokens of active requests."""

    name = "overlap-cost"
    prefill_weight: float = 1.0
    _active: dict[str, BlockCounter] = field(default_factory=dict, init=False, repr=False)

    def score(self, situation: Situation) -> None:
        for candidate in situation.candidates:
            match, group = candidate.match, candidate.group
            credit = candidate.expected - 0.25 * match.host - 0.75 * match.disk
            prefill = candidate.queued_tokens + situation.prompt_len - credit
            active = len(self._active.get(group, ())) * situation.groups[group].layout.block_size
            candidate.cost = self.prefill_weight * prefill + active

    def sent(self, flight: Flight) -> None:
        if flight.blocks:
            self._active.setdefault(flight.group.id, BlockCounter()).update(flight.blocks)

    def finished(self, flight: Flight) -> None:
        if flight.blocks:
            active = self._active[flight.group.id]
            active.release(flight.blocks)
            if not active:
                del self._active[flight.group.id]


class LMetric(Policy):
    """The LMetric paper's rule: (Q + L - h) x (n + 1)."""

    name = "lmetric"

    def score(self, situation: Situation) -> None:
        for candidate in situation.candidates:
            prefill = candidate.queued_tokens + situation.prompt_len - candidate.expected
            candidate.cost = prefill * (candidate.requests + 1)


_POLICIES = (LeastDelay, RoundRobin, LeastLoaded, PrefixThreshold, OverlapCost, LMetric)


def create_policy(name: RoutingPolicyName) -> Policy:
    return {policy.name: policy for policy in _POLICIES}[name]()
