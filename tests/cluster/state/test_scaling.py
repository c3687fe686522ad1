import random

import pytest

from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.protocol.messages import BlockCounts, Load, Rates
from kvmesh.cluster.state.scaling import Observation, Pressure, ScalingPolicy, groups_needed

SEQS = 10


class Simulation:
    """Groups that start at once and share the requests evenly. One tick is a second."""

    def __init__(self, **settings):
        defaults = {"max_replicas": 4, "upscale_delay": 5, "downscale_delay": 30}
        config = ServeConfig(**defaults | settings)
        self.policy, self.count, self.now = ScalingPolicy(config), config.initial_groups, 0

    def run(self, seconds, requests, **seen):
        counts = []
        for _ in range(seconds):
            each = requests / max(self.count, 1)
            pressure = Pressure(sequences=each / SEQS, requests=each, active=float(each > 0))
            seen_now = {"running": self.count, "pressures": [pressure] * self.count} | seen
            self.now += 1
            self.count = self.policy.decide(Observation(self.now, self.count, **seen_now))
            counts.append(self.count)
        return counts


def test_load_adds_groups_after_one_delay_and_silence_retires_them_after_the_other():
    cluster = Simulation()
    assert cluster.run(8, requests=24) == [1] * 5 + [3] * 3
    assert cluster.run(33, requests=0) == [3] * 30 + [1] * 3


def test_a_short_burst_or_lull_changes_nothing():
    cluster = Simulation()
    assert set(cluster.run(4, 100) + cluster.run(1, 1) + cluster.run(4, 100)) == {1}
    cluster.run(10, 24)
    assert set(cluster.run(25, 0) + cluster.run(1, 24) + cluster.run(25, 0)) == {3}


@pytest.mark.parametrize("requests", range(1, 40, 2))
def test_a_steady_noisy_load_never_flaps(requests):
    noise, cluster = random.Random(requests), Simulation(upscale_delay=0, downscale_delay=0)
    counts = [cluster.run(1, requests * noise.uniform(0.85, 1.15))[0] for _ in range(300)]
    assert counts == sorted(counts)


def test_the_bounds_hold():
    cluster = Simulation(min_replicas=2)
    assert cluster.run(20, 1000)[-1] == 4
    assert cluster.run(100, 0)[-1] == 2


def test_zero_is_reached_only_when_idle_and_a_waiting_request_wakes_it_at_once():
    cluster = Simulation(min_replicas=0)
    assert set(cluster.run(100, 0, pressures=[Pressure(active=0.2)])) == {1}
    assert cluster.run(40, 0)[-1] == 0
    assert cluster.run(1, 0, woken=True) == [1]


def test_the_only_group_is_not_retired_while_it_starts():
    assert set(Simulation(min_replicas=0).run(100, 0, running=0, pressures=[])) == {1}


def test_a_group_that_does_not_report_is_not_taken_for_idle():
    cluster = Simulation()
    cluster.run(10, 24)
    assert set(cluster.run(100, 0, pressures=[Pressure()])) == {3}


def test_a_hold_is_immediate_and_ignores_load_and_waking():
    cluster = Simulation()
    assert set(cluster.run(50, 0, held=3)) == {3}
    assert set(cluster.run(50, 1000, held=0, woken=True)) == {0}
    assert cluster.run(1, 0) == [1]


@pytest.mark.parametrize(
    ("load", "groups"),
    [
        (Load(running=2), 1),
        (Load(running=10, waiting=10), 3),
        (Load(running=1, waiting=4, queued_tokens=5000, rates=Rates(prefill=1000)), 3),
        (Load(running=1, queued_tokens=50_000, rates=Rates(prefill=1000)), 1),
        (Load(running=3, blocks=BlockCounts(total=100, leased=95)), 2),
        (Load(running=3, blocks=BlockCounts(total=100, cached=95, leased=5)), 1),
    ],
    ids=["light", "waiting", "queued tokens", "one long prompt", "KV leased", "KV only cached"],
)
def test_each_signal_counts(load, groups):
    assert groups_needed([Pressure.of(load, SEQS, worked=True)], 0.85) == groups


def test_a_prefill_group_that_never_rests_is_full_however_short_its_queue():
    load = Load(running=1, waiting=1, queued_tokens=2000, rates=Rates(prefill=30_000))
    for pace, needed in ((10_000, 1), (29_000, 2)):
        assert groups_needed([Pressure.of(load, 256, True, pace)], 0.85) == needed
