"""Shares a group among tenants by weight, counted in the work that their requests really cost.

Each tenant has a count of the work done for it, over its weight. One that is well ahead of some
other with a prompt waiting is served after all that are not, and gives up room that is beyond its
share. Among those that are level, deadlines decide. With one tenant none of this does anything.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from kvmesh.cluster.protocol.messages import CONTEXT_PER_PREFILL_TOKEN
from kvmesh.worker.cache.blocks import BlockCache
from kvmesh.worker.cache.meter import Meter
from kvmesh.worker.scheduler.sequence import BatchSeq

# What a tenant that has used little may use at once, in seconds of the whole group. Half of it
# is the lead at which another counts as ahead.
_CREDIT_SECONDS = 4.0
# A tenant that has asked this lately may ask again, and should not then find a long step running.
_EXPECTED_SECONDS = 30.0
_STEPS_OF_PREFILL = 2.0  # so a step is then at most about three times as long as one without
_SMALLEST_STEP = 1 / 16  # of the largest
# Of its share of the pool: how much of a tenant's cached blocks others' prompts leave alone.
_KEPT = 0.5


@dataclass(slots=True)
class _Account:
    weight: float
    served: float
    asked_at: float


def _tenant(seq: BatchSeq) -> str | None:
    return seq.request.cache_key.tenant


class Fairness:
    def __init__(self, cache: BlockCache, meter: Meter) -> None:
        self.contended = False  # more than one tenant is here, or is expected
        self._cache, self._meter = cache, meter
        self._accounts: dict[str | None, _Account] = {}
        self._level = 0.0  # the count of the least served tenant with a prompt waiting
        self._leads: dict[str | None, float] = {}  # of those that are ahead

    def place(self, seq: BatchSeq) -> tuple[float, float]:
        """The lower, the sooner it is served and the later it is preempted."""
        return self.lead(seq), seq.turn

    def lead(self, seq: BatchSeq) -> float:
        return self._leads.get(_tenant(seq), 0.0) if self._leads else 0.0

    def is_owed(self, seq: BatchSeq) -> bool:
        """Whether some tenant is ahead, and its own is not."""
        return bool(self._leads) and _tenant(seq) not in self._leads

    def arrive(self, seq: BatchSeq, now: float) -> None:
        tenant, weight = _tenant(seq), seq.request.weight
        if not self.contended:  # whoever had the group alone until now has had more than enough
            for alone in self._accounts.values():
                alone.served = self._level
        first = -math.inf if self._accounts else self._level
        account = self._accounts.setdefault(tenant, _Account(weight, first, now))
        account.weight, account.asked_at = weight, now
        self._cache.tenancy.note(None if tenant is None else seq.hashes.root, weight, now)

    def charge(self, seq: BatchSeq, tokens: int) -> None:
        """For tokens that a step has computed. A longer context makes a decode cost more."""
        if self.contended and (account := self._accounts.get(_tenant(seq))):
            each = 1 if seq.prefilling else 1 + seq.pos / CONTEXT_PER_PREFILL_TOKEN
            account.served += tokens * each / account.weight

    def review(self, running: list[BatchSeq], waiting: list[BatchSeq], now: float) -> None:
        """Find who is ahead, and put both lists in the order of `place`."""
        if len(self._accounts) < 2 and not self.contended:
            return
        backlogged = {*map(_tenant, waiting), *(_tenant(s) for s in running if s.prefilling)}
        present = backlogged | {*map(_tenant, running)}
        self._accounts = accounts = {
            tenant: account
            for tenant, account in self._accounts.items()
            if tenant in present or now - account.asked_at < _EXPECTED_SECONDS
        }
        self.contended, before = len(accounts) > 1, self._leads
        credit = _CREDIT_SECONDS * self._meter.prefill_rate / self._usual_weight(present)
        # Nobody saves up for longer than that, and what was done while nobody waited is forgiven.
        counts = [accounts[tenant].served for tenant in backlogged or accounts]
        self._level = max(self._level, (min if backlogged else max)(counts, default=0.0))
        for account in accounts.values():
            account.served = max(account.served, self._level - credit)
        least = min((accounts[tenant].served for tenant in backlogged), default=math.inf)
        leads = {tenant: accounts[tenant].served - least for tenant in present}
        self._leads = {tenant: lead for tenant, lead in leads.items() if lead > credit / 2}
        if self._leads or before:
            running.sort(key=self.place)
            waiting.sort(key=self.place)

    def prefill_budget(self, most: int) -> int:
        if not self.contended:
            return most
        tokens = _STEPS_OF_PREFILL * self._meter.step_seconds * self._meter.prefill_rate
        return int(min(most, max(tokens, _SMALLEST_STEP * most, 1)))

    def beyond_share(
        self, waiter: BatchSeq, running: Sequence[BatchSeq], pages: int
    ) -> list[BatchSeq]:
        """Sequences of tenants that are ahead of the waiter's and hold more than it will.

        They have that many pages between them, or with 0 one has a row. None if there are too few.
        """
        if not self._leads:
            return []
        size: Callable[[BatchSeq], int] = (lambda seq: seq.known) if pages else (lambda seq: 1)
        staying, held = [seq for seq in running if not seq.yielding], Counter[str | None]()
        for seq in (*staying, waiter):
            held[_tenant(seq)] += size(seq)
        own, chosen = held[_tenant(waiter)] / waiter.request.weight, []
        for seq in reversed(staying):
            if self.lead(seq) > self.lead(waiter) and held[_tenant(seq)] / seq.request.weight > own:
                assert seq.table is not None
                chosen.append(seq)
                held[_tenant(seq)] -= size(seq)
                if (pages := pages - seq.table.own_pages()) <= 0:
                    return chosen
        return []

    def not_behind(self, waiter: BatchSeq, running: Iterable[BatchSeq]) -> list[BatchSeq]:
        """Those that may have to give way to it."""
        return [seq for seq in running if self.lead(seq) >= self.lead(waiter)]

    def note_leases(self, running: Sequence[BatchSeq]) -> None:
        """Eviction counts what a tenant's sequences hold with what it has cached."""
        tenancy, pool = self._cache.tenancy, self._cache.device[0]
        if len(tenancy.holders) > 1:
            for holder in tenancy.holders.values():
                holder.leased = 0.0
            tokens = self._cache.tokens_in(pool.total)
            for seq in running:
                tenancy.holders[tenancy.owner(seq.hashes.root)].leased += seq.known / tokens

    def kept_for_others(self, seq: BatchSeq) -> int:
        """Cached pages that a sequence must leave alone. A host tier would keep them anyway."""
        tenancy, pool = self._cache.tenancy, self._cache.device[0]
        own = tenancy.owner(seq.hashes.root)
        if len(tenancy.holders) < 2 or self._cache.host_tokens or not tenancy.holders[own].leased:
            return 0
        active = tenancy.active()
        each = _KEPT * pool.total / sum(holder.weight for holder in active.values())
        return sum(
            min(pool.cached.pages_of(owner), int(each * holder.weight))
            for owner, holder in active.items()
            if owner != own
        )

    def _usual_weight(self, tenants: Iterable[str | None]) -> float:
        return max((self._accounts[tenant].weight for tenant in tenants), default=1.0)
