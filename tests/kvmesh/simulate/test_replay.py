"""The timing model against sums done on paper, and what the policies gain in it."""

import random
from dataclasses import replace
from itertools import count, islice

import pytest

from kvmesh.bench.workloads import Workload
from kvmesh.simulate.capacity import find_capacity, single_lru_hit_rate
from kvmesh.simulate.replay import Replay
from kvmesh.simulate.scenario import Scenario
from kvmesh.simulate.study import variants
from kvmesh.simulate.trace import Trace, TraceLine

ONE = Scenario(groups=1)
STEP, CONTEXT, PREFILL = 0.006, 44e-9, 35_000


def trace_of(*requests):
    """Each is (seconds, first block, blocks, output tokens), with blocks of 500 tokens."""
    lines = [
        TraceLine(1000 * at, 500 * blocks, output, range(first, first + blocks))
        for at, first, blocks, output in requests
    ]
    return Trace.of(lines, 500)


def replay(trace, scenario=ONE, policy="kvmesh", speed=1):
    return Replay(trace, scenario, variants(policy)[0], speed).run()


def test_one_request_takes_its_chunks_and_then_its_steps():
    outcome = replay(trace_of((0, 0, 40, 101)))
    assert outcome.first_token_mean == pytest.approx(3 * STEP + 20_000 / PREFILL)
    steps = [STEP + CONTEXT * context for context in range(20_001, 20_101)]
    assert outcome.token_p90 == pytest.approx(sum(steps) / 100)


def test_an_arrival_waits_for_the_step_under_way_and_shares_the_next():
    first = now = STEP + 5000 / PREFILL
    context = 5001
    while now < 1:
        now, context = now + STEP + CONTEXT * context, context + 1
    second = now - 1 + STEP + CONTEXT * context + 1000 / PREFILL
    outcome = replay(trace_of((0, 0, 10, 1000), (1, 100, 2, 1)))
    assert outcome.first_token_mean == pytest.approx((first + second) / 2)


@pytest.mark.parametrize("policy", ["kvmesh", "round-robin"])
def test_an_evicted_prefix_comes_back_from_the_host_if_there_is_one(policy):
    trace = trace_of((0, 0, 10, 1), (10, 100, 10, 1), (20, 0, 10, 1))
    scenario = replace(ONE, device_tokens=5500)
    outcome = replay(trace, scenario, policy)
    assert outcome.hit_rate == outcome.host_rate == pytest.approx(1 / 3)
    cold, warm = STEP + 5000 / PREFILL, STEP + 5000 / 200_000
    assert outcome.first_token_mean == pytest.approx((2 * cold + warm) / 3)
    assert replay(trace, replace(scenario, host_tokens=0), policy).hit_rate == 0
    assert single_lru_hit_rate(trace, scenario) == pytest.approx(1 / 3)
    assert single_lru_hit_rate(trace, replace(scenario, host_tokens=0)) == pytest.approx(1 / 30)


def test_a_request_waits_for_room_and_one_that_can_never_fit_is_a_miss():
    trace = trace_of((0, 0, 10, 500), (0, 100, 10, 1), (9, 200, 11, 1))
    outcome = replay(trace, replace(ONE, device_tokens=5500))
    assert (outcome.refused, outcome.attainment) == (1, pytest.approx(1 / 3))
    assert outcome.first_token_p99 > 499 * STEP


def test_a_full_queue_refuses():
    trace = trace_of(*((0, 10 * n, 1, 1) for n in range(10)))
    assert replay(trace, replace(ONE, max_waiting=4)).refused == 6


def test_a_burst_prefills_its_shared_prefix_once():
    assert replay(trace_of(*[(0, 0, 10, 1)] * 4), Scenario()).hit_rate == 3 / 4


def test_a_hot_prefix_spreads_by_pulls_and_is_computed_once():
    trace = trace_of((0, 0, 40, 1), *((5 + n / 100, 0, 40, 200) for n in range(39)))
    outcome = replay(trace, Scenario(groups=4))
    assert (outcome.hit_rate, outcome.pull_rate) == (39 / 40, 3 / 40)


def test_capacity_is_the_fastest_speed_that_passes():
    trace = trace_of(*((n, 100 * n, 14, 1) for n in range(100)))
    _, outcome = find_capacity(trace, ONE, variants("round-robin"))
    assert outcome.attainment >= 0.9
    assert replay(trace, ONE, "round-robin", 1.011 * outcome.speed).attainment < 0.9
    assert 4.8 < outcome.speed < 5.5  # each request is 0.2 s of work
    hopeless = replace(ONE, first_token_seconds=0.1)
    assert find_capacity(trace, hopeless, variants("round-robin"))[1] is None


def test_groups_pool_their_caches():
    trace = Workload("documents", 300, 14, 128, 16, 4, rate=5).trace()
    scenario = Scenario(groups=2, device_tokens=1100, host_tokens=0)
    ours = replay(trace, scenario).hit_rate
    assert ours > 0.9 * single_lru_hit_rate(trace, scenario)
    assert ours > 1.5 * replay(trace, scenario, "round-robin").hit_rate


def strangers(sizes, rate):
    rng, ids, now, lines = random.Random(0), count(), 0.0, []
    for _ in range(600):
        now += 1000 * rng.expovariate(rate)
        blocks = rng.choice(sizes)
        lines.append(TraceLine(now, 4096 * blocks, 20, list(islice(ids, blocks))))
    return Trace.of(lines, 4096)


def test_triage_spares_most_requests_under_overload():
    trace = strangers([1] * 14 + [2] * 4 + [4, 12], rate=42)  # 1.17 times what the groups can do
    scenario = Scenario(first_token_seconds=1, token_seconds=1)
    outcome = replay(trace, scenario)
    assert outcome.set_aside < 60
    assert outcome.attainment > replay(trace, scenario, "kvmesh-no-triage").attainment + 0.3


@pytest.mark.parametrize(("sizes", "rate"), [([1] * 19 + [15], 2), ([2], 30)])
def test_triage_does_nothing_with_room_to_spare_or_among_equals(sizes, rate):
    assert replay(strangers(sizes, rate), Scenario(groups=4)).set_aside == 0


def test_a_prefill_group_keeps_long_prompts_out_of_the_gaps_between_tokens():
    trace = trace_of(*((0.7 * n, 100 * n, 40, 150) for n in range(40)))
    both = replace(ONE, prefill_groups=1, max_num_batched_tokens=2048)
    split = replay(trace, both)
    assert (split.handed_over, split.hit_rate) == (40, 0)
    assert split.first_token_p50 == pytest.approx(10 * STEP + 20_000 / PREFILL)
    crowded = replay(trace, replace(both, prefill_groups=0))
    assert crowded.token_gap_p99 > 2048 / PREFILL > 3 * split.token_gap_p99
    larger = replay(trace, replace(both, prefill_group_size=2))
    assert larger.first_token_p50 == pytest.approx(10 * STEP + 10_000 / PREFILL)
