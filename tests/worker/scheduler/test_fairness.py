"""Tenants in one group: who gets the work, who waits, and whose blocks are evicted."""

from collections import Counter
from itertools import count

import pytest

from kvmesh.cluster.protocol.request import Deadline
from kvmesh.worker.cache.meter import WarmUp
from kvmesh.worker.cache.tenancy import IDLE_SECONDS
from tests.support.symbolic import MODELS, SymbolicGroup
from tests.support.symbols import BLOCK as B
from tests.support.symbols import expected_output, text
from tests.support.tenants import request_of


def timed(model="dense", **options):
    def seconds(plan):
        return 0.01 * sum(len(step.input_ids) for step in plan.inputs)

    return SymbolicGroup(model, seconds=seconds, warm_up=WarmUp(0.02, 100, 1.01), **options)


class Users:
    """Each tenant keeps that many requests in the group."""

    def __init__(self, group, deadline=None, **tenants):
        self.group, self.ended = group, Counter()
        self._tenants, self._deadline, self._seeds, self._open = tenants, deadline, count(1000), []

    def run(self, seconds):
        end = self.group.clock.now + seconds
        while self.group.clock.now < end:
            self.step()

    def step(self):
        for seq in [seq for seq in self._open if self.group.results[seq].finish]:
            assert self.group.results[seq].tokens == expected_output(seq.request, 0)
            self.ended[seq.request.cache_key.tenant] += 1
            self._open.remove(seq)
        for tenant, (users, weight, shared) in self._tenants.items():
            for _ in range(users - sum(s.request.cache_key.tenant == tenant for s in self._open)):
                prompt = [*text(0, 64)[:shared], *text(next(self._seeds), 64 - shared)]
                made = request_of(tenant, prompt, 4, weight=weight)
                self._open += self.group.submit(made, self._deadline)
        self.group.step()


@pytest.mark.parametrize("deadline", [None, Deadline(5.0, 0.2, 20.0, True)])
@pytest.mark.parametrize("weight", [1, 3])
def test_work_is_shared_by_weight_however_many_requests_each_sends(weight, deadline):
    users = Users(timed(blocks=128), deadline, many=(24, 1, 0), few=(6, weight, 0))
    users.run(150)
    assert users.ended["few"] / users.ended["many"] == pytest.approx(weight, rel=0.2)


def test_cached_tokens_are_cheap():
    users = Users(timed(blocks=128), cold=(8, 1, 0), warm=(8, 1, 48))
    users.run(100)
    assert users.ended["warm"] / users.ended["cold"] == pytest.approx(67 / 19, rel=0.2)


def test_an_idle_tenants_share_goes_to_the_others():
    alone, beside = (Users(timed(blocks=128), busy=(8, 1, 0)) for _ in range(2))
    beside.group.run(request_of("idle", text(1, 8), weight=10))
    for users in (alone, beside):
        users.run(120)
    assert beside.ended["busy"] >= 0.95 * alone.ended["busy"]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("blocks", "seqs"), [(64, 4), (40, 16)])
def test_a_flood_neither_delays_a_light_tenant_nor_evicts_its_prefix(model, blocks, seqs):
    def ask(tenant):
        flood, waits, hits = Users(timed(model, blocks=blocks, seqs=seqs), flood=(30, 1, 0)), [], []
        group = flood.group
        group.run(request_of(tenant, text(1, 4 * B)))
        for n in range(4):
            flood.run(12)
            (seq,) = group.submit(request_of(tenant, [*text(1, 4 * B), *text(n, 8)], 2))
            began = group.clock.now
            while not group.results[seq].tokens:
                flood.step()
            waits.append(group.clock.now - began)
            hits.append(group.results[seq].cached_tokens)
        group.settle()
        group.audit_at_rest()
        return max(waits), min(hits)

    wait, hit = ask("light")
    assert wait < 1.5 and hit == 4 * B
    wait, hit = ask("flood")
    assert wait > 10 and hit == 0


def test_a_tenant_that_has_left_keeps_no_part_of_the_pool():
    group, prompt = timed(blocks=32), text(1, 4 * B)
    group.run(request_of("gone", prompt))
    group.clock.now += IDLE_SECONDS
    Users(group, flood=(4, 1, 0)).run(12)
    group.settle()
    assert group.run(request_of("gone", prompt))[0].cached_tokens == 0
