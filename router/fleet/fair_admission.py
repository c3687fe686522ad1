"""Lets a tenant in while the groups are overloaded, as long as it is within its own share.

Groups serve such a tenant ahead of those that caused the overload, so their queues say nothing of
its wait. Only its own requests that have no first token yet count against it.
"""

from collections import defaultdict

from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.router.fleet.attempts import Active
from kvmesh.router.fleet.group_registry import Member
from kvmesh.router.routing import Router


class FairAdmission:
    def __init__(self, config: ServeConfig, router: Router) -> None:
        self._config = config
        self._router = router
        self._unstarted: defaultdict[str | None, dict[Active, int]] = defaultdict(dict)

    def admitted(self, active: Active, new_tokens: int) -> None:
        if self._config.tenants is not None:
            self._unstarted[_tenant(active)][active] = new_tokens

    def started(self, active: Active) -> None:
        """It has a token, or has ended."""
        if own := self._unstarted.get(tenant := _tenant(active)):
            own.pop(active, None)
            if not own:
                del self._unstarted[tenant]

    def within_share(self, tenant: str | None, members: list[Member], now: float) -> bool:
        """Whether its part of these groups would soon have begun all that it is waiting for."""
        if self._config.tenants is None:
            return False
        if not (own := self._unstarted.get(tenant)):
            return True
        oldest, targets = next(iter(own)), self._router.targets()
        weights = [next(iter(each)).generation.request.weight for each in self._unstarted.values()]
        # The other gateways have about as many.
        share = oldest.generation.request.weight / sum(weights) / self._config.gateways
        patience = targets.for_prompt(len(oldest.generation.request.prompt)) + targets.most_late
        rate = sum(member.load.rates.prefill for member in members)
        return (
            now - oldest.began < patience
            and sum(active.generation.request.n for active in own)
            < share * len(members) * self._config.max_waiting
            and sum(own.values()) < share * rate * targets.most_late
        )


def _tenant(active: Active) -> str | None:
    return active.generation.request.cache_key.tenant
