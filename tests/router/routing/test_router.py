"""Where requests go: under the `kvmesh` policy first, then under the published rules."""

from collections import Counter
from itertools import count
from typing import get_args

import pytest

from kvmesh.cluster.cache.identity import Tier
from kvmesh.cluster.cache.key import CacheKey
from kvmesh.cluster.config.serve import RoutingPolicyName
from kvmesh.cluster.index import BlockIndex, Prompt
from kvmesh.cluster.protocol.messages import AdapterLoad, Load, Rates
from kvmesh.router.routing import Router
from tests.support.spans import announce, chain, layout_of

LAYOUT = layout_of(block_size=64)
MEASURED = Rates(step_seconds=0.02, prefill=2000, host=100_000, disk=30_000, pull=20_000)
either_rates = pytest.mark.parametrize("rates", [Rates(), MEASURED], ids=["guessed", "measured"])


class Gateway:
    def __init__(self, groups="ab", policy="kvmesh", rates=MEASURED, seed=0):
        self.groups, self.rates = list(groups), rates
        self.index = BlockIndex()
        self.router = Router(self.index, policy, seed)
        self.submits = Counter()
        self._tokens = count()
        for group in groups:
            self.index.add_group(group, LAYOUT)
            self.router.add_group(group, LAYOUT, pool_tokens=100_000, max_num_seqs=64)
            self.report(group)

    def fresh(self, length):
        return [next(self._tokens) for _ in range(length)]

    def hold(self, group, tokens, tier=Tier.DEVICE):
        announce(self.index, group, chain(LAYOUT, tokens, tier))

    def report(self, group, **fields):
        self.router.observe(group, Load(**{"rates": self.rates, **fields}), self.submits[group])

    def route(self, tokens, **options):
        return self.router.route(Prompt(tokens), self.groups, **options)

    def send(self, tokens, **options):
        decision = self.route(tokens, **options)
        self.submits[decision.group] += 1
        self.flight = self.router.sent(decision)
        return decision.group

    def serve(self, tokens):
        """Send a request and see it to its end."""
        group = self.send(tokens)
        self.hold(group, tokens)
        self.router.finished(self.flight)
        self.report(group)
        return group


@either_rates
@pytest.mark.parametrize("opening", [0, 64])
def test_idle_groups_take_strangers_in_turn(rates, opening):
    gateway = Gateway("abc", rates=rates)
    system = gateway.fresh(opening)
    chosen = [gateway.serve(system + gateway.fresh(300 + 50 * n)) for n in range(9)]
    assert sorted(chosen[:3]) == ["a", "b", "c"]
    assert chosen == chosen[:3] * 3


def test_one_slow_measurement_does_not_starve_an_idle_group():
    gateway = Gateway()
    gateway.report("a", rates=Rates(step_seconds=1, prefill=20))
    assert {gateway.serve(gateway.fresh(100)) for _ in range(2)} == {"a", "b"}


@either_rates
def test_a_burst_of_strangers_does_not_pile_up(rates):
    gateway = Gateway("abcd", rates=rates)
    assert set(Counter(gateway.send(gateway.fresh(500)) for _ in range(40)).values()) == {10}


@either_rates
@pytest.mark.parametrize("prefix_len", [256, 2000])
def test_a_burst_with_one_cold_prefix_does_not_scatter(rates, prefix_len):
    gateway = Gateway("abcd", rates=rates)
    prefix = gateway.fresh(prefix_len)
    assert len({gateway.send(prefix + gateway.fresh(10), max_tokens=16) for _ in range(8)}) == 1


@either_rates
def test_a_prefix_that_all_share_reaches_all_groups(rates):
    gateway = Gateway("abcd", rates=rates)
    prefix = gateway.fresh(1536)
    gateway.hold("a", prefix)
    chosen = Counter(gateway.send(prefix + gateway.fresh(8), max_tokens=64) for _ in range(32))
    assert len(chosen) == 4


@either_rates
@pytest.mark.parametrize(("history", "turn"), [(30, 10), (30, 100), (1000, 20)])
@pytest.mark.parametrize(("holder_load", "other_load"), [(0, 0), (2, 0), (9, 8)])
def test_a_follow_up_goes_to_its_holder(rates, history, turn, holder_load, other_load):
    gateway = Gateway(rates=rates)
    tokens = gateway.fresh(history)
    gateway.hold("a", tokens)
    gateway.report("a", running=holder_load)
    gateway.report("b", running=other_load)
    decision = gateway.route(tokens + gateway.fresh(turn))
    assert (decision.group, decision.pull_from) == ("a", None)
    assert decision.chosen.match.matched_len == history


@pytest.mark.parametrize(("pull_rate", "source"), [(20_000, "a"), (1000, None)])
def test_a_busy_holder_lends_its_blocks_if_that_beats_recomputing(pull_rate, source):
    gateway = Gateway(rates=Rates(step_seconds=0.02, prefill=2000, pull=pull_rate))
    tokens = gateway.fresh(4000)
    gateway.hold("a", tokens)
    gateway.report("a", running=3, waiting=8, queued_tokens=50_000)
    decision = gateway.route(tokens + gateway.fresh(10))
    assert (decision.group, decision.pull_from) == ("b", source)
    holder, chosen = decision.candidates
    assert holder.match.matched_len == 4000
    assert chosen.cost < holder.cost
    assert chosen.first_token == pytest.approx(0.2 if source else 2.0, abs=0.05)


def test_a_group_that_takes_no_work_lends_only_to_its_own_kind():
    gateway = Gateway()
    other = layout_of(block_size=64, fingerprint="new weights")
    gateway.index.add_group("new", other)
    gateway.router.add_group("new", other, 100_000, 64)
    tokens = gateway.fresh(4000)
    gateway.hold("a", tokens)
    assert gateway.router.route(Prompt(tokens), ["b"]).pull_from == "a"
    assert gateway.router.route(Prompt(tokens), ["new"]).pull_from is None
    assert gateway.router.route(Prompt(tokens), ["b"], reuse=False).pull_from is None


def test_the_faster_tier_wins():
    gateway = Gateway("abc")
    tokens = gateway.fresh(4000)
    for group, tier in zip("abc", reversed(Tier), strict=True):
        gateway.hold(group, tokens, tier)
    disk, host, device = gateway.route(tokens).candidates
    assert device.cost < host.cost < disk.cost


def test_gateways_that_see_the_same_reports_do_not_herd():
    idle = [Gateway("abcd", seed=seed) for seed in range(8)]
    assert len({gateway.send(gateway.fresh(100)) for gateway in idle}) > 2

    totals = Counter(a=12, b=12, c=12, d=0)
    gateways = [Gateway("abcd", seed=seed) for seed in range(4)]
    for gateway in gateways:
        for group in "abcd":
            gateway.report(group, running=totals[group])
    totals.update(gateway.send(gateway.fresh(100)) for gateway in gateways for _ in range(8))
    assert totals["d"] <= 1.5 * min(totals.values())


@pytest.mark.parametrize("policy", get_args(RoutingPolicyName))
def test_each_request_is_counted_once_and_nothing_is_left_at_rest(policy):
    gateway = Gateway("a", policy)
    router, tokens = gateway.router, gateway.fresh(200)
    flights = [router.sent(gateway.route(tokens, choices=2)) for _ in range(3)]
    assert router.requests("a") == router.waiting("a") == 6
    router.observe("a", Load(running=2), submits=1)
    assert (router.requests("a"), router.waiting("a")) == (6, 4)
    router.prefilled(flights[0])
    for flight in flights * 2:
        router.finished(flight)
    router.observe("a", Load(), submits=3)
    assert router.requests("a") == 0
    assert gateway.route(tokens).chosen == Gateway("a", policy, Rates()).route(tokens).chosen


def test_a_flight_of_an_earlier_connection_does_not_disturb_the_next():
    gateway = Gateway("a")
    gateway.send(gateway.fresh(200))
    gateway.router.add_group("a", LAYOUT, 100_000, 64)
    gateway.router.finished(gateway.flight)
    assert gateway.router.requests("a") == 0


def test_round_robin_and_least_loaded_ignore_the_cache():
    for policy, expected in {"round-robin": {"a", "b"}, "least-loaded": {"b"}}.items():
        gateway = Gateway(policy=policy)
        gateway.hold("a", range(640))
        gateway.report("a", running=20)
        assert {gateway.send(range(640)) for _ in range(2)} == expected


@pytest.mark.parametrize(
    ("held", "load", "expected"), [(320, 60, "a"), (256, 1, "b"), (320, 65, "b")]
)
def test_prefix_threshold(held, load, expected):
    gateway = Gateway(policy="prefix-threshold")
    gateway.hold("a", range(held))
    gateway.report("a", running=load)
    assert gateway.route(range(1000)).group == expected


def test_overlap_cost():
    gateway = Gateway("a", "overlap-cost")
    gateway.hold("a", range(384), Tier.DISK)
    gateway.hold("a", range(256), Tier.HOST)
    gateway.hold("a", range(128))
    for _ in range(2):
        gateway.send(range(5000, 5640))
    gateway.report("a", running=2, queued_tokens=50)
    assert gateway.route(range(1000)).chosen.cost == 50 + 1000 - 128 * (1 + 0.75 + 0.25) + 640


def test_lmetric():
    gateway = Gateway("a", "lmetric")
    gateway.hold("a", range(128))
    gateway.report("a", running=2, waiting=1, queued_tokens=50)
    assert gateway.route(range(1000)).chosen.cost == (50 + 1000 - 128) * 4


@either_rates
def test_a_resident_adapter_draws_its_requests_until_its_group_is_crowded(rates):
    gateway = Gateway("abc", rates=rates)

    def send(adapter):
        prompt = Prompt(gateway.fresh(100), CacheKey(adapter=adapter))
        gateway.router.sent(decision := gateway.router.route(prompt, gateway.groups))
        return decision.group

    gateway.report("a", adapters=AdapterLoad(("x",), idle_slots=0), running=1)
    gateway.report("b", adapters=AdapterLoad(("y",), idle_slots=0), running=1)
    gateway.report("c", adapters=AdapterLoad(idle_slots=2, empty_slots=2), running=1)
    assert [send(adapter) for adapter in "yxzyzx"] == [*"bacbca"]
    gateway.report("a", adapters=AdapterLoad(("x",)), running=60, queued_tokens=20_000)
    assert send("x") == "c"
