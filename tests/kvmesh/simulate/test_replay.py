"""The timing model against sums done on paper, and what the policies gain in it."""

import random
from dataclasses import replace
from itertools import count, islice

import pytest

from kvmesh.bench.workloads import Workload
from kvmesh.router.routing.least_delay import LeastDelay
from kvmesh.router.routing.targets import BOUND
from kvmesh.simulate.bounds import single_lru_hit_rate, work_limit
from kvmesh.simulate.replay import Replay, Setup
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


def without(trace, scenario, **parts):
    return Replay(trace, scenario, Setup("less", LeastDelay(**parts)), 1).run()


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
    assert (outcome.hit_rate, outcome.host_rate) == pytest.approx((1 / 3, 4500 / 15_000))
    cold, warm = STEP + 5000 / PREFILL, STEP + 4500 / 200_000  # one block has stayed
    assert outcome.first_token_mean == pytest.approx((2 * cold + warm) / 3)
    assert replay(trace, replace(scenario, host_tokens=0), policy).hit_rate == 500 / 15_000
    assert single_lru_hit_rate(trace, scenario) == pytest.approx(1 / 3)
    assert single_lru_hit_rate(trace, replace(scenario, host_tokens=0)) == pytest.approx(1 / 30)


def test_a_request_waits_for_room_and_one_that_can_never_fit_is_a_miss():
    trace = trace_of((0, 0, 10, 500), (0, 100, 10, 1), (9, 200, 11, 1))
    outcome = replay(trace, replace(ONE, device_tokens=5500), "least-loaded")
    assert (outcome.refused, outcome.attainment) == (1, pytest.approx(1 / 3))
    assert outcome.first_token_p99 > 499 * STEP


def test_a_full_queue_refuses():
    trace = trace_of(*((0, 10 * n, 1, 1) for n in range(10)))
    patient = replace(ONE, max_num_seqs=1, max_waiting=3, fair_first_token_seconds=60)
    assert replay(trace, patient).refused == 6


def test_a_burst_prefills_its_shared_prefix_once():
    assert replay(trace_of(*[(0, 0, 10, 1)] * 4), Scenario()).hit_rate == 3 / 4


def test_a_hot_prefix_spreads_by_pulls_and_is_computed_once():
    trace = trace_of((0, 0, 40, 1), *((5 + n / 100, 0, 40, 200) for n in range(39)))
    outcome = replay(trace, Scenario(groups=4))
    assert (outcome.hit_rate, outcome.pull_rate) == (39 / 40, 3 / 40)


def test_the_work_limit_computes_nothing_twice():
    trace = trace_of((0, 0, 70, 100), (10, 0, 140, 100))
    seconds = 70_000 / PREFILL + 100 * (35_050 + 70_050) * CONTEXT
    assert work_limit(trace, Scenario(groups=3)) == pytest.approx(3 * 10 / seconds)


def test_groups_pool_their_caches():
    trace = Workload("documents", 300, 14, 128, 16, 4, rate=5).trace()
    scenario = Scenario(groups=2, device_tokens=1100, host_tokens=0)
    ours = replay(trace, scenario).hit_rate
    assert ours > 0.9 * single_lru_hit_rate(trace, scenario)
    assert ours > 1.5 * replay(trace, scenario, "round-robin").hit_rate


def strangers(sizes, rate, output, requests):
    rng, ids, now, lines = random.Random(0), count(), 0.0, []
    for _ in range(requests):
        now += 1000 * rng.expovariate(rate)
        blocks = rng.choice(sizes)
        lines.append(TraceLine(now, 4096 * blocks, output, list(islice(ids, blocks))))
    return Trace.of(lines, 4096)


@pytest.mark.parametrize("host", [0, 300_000])
@pytest.mark.parametrize(("output", "rate"), [(20, 14), (600, 4)], ids=["prefill", "memory"])
def test_at_twice_capacity_no_accepted_request_waits_five_times_its_target(host, output, rate):
    scenario = Scenario(groups=2, device_tokens=100_000, host_tokens=host)
    trace = strangers([1] * 14 + [2] * 4 + [4, 12], rate, output, 300)
    outcome = replay(trace, scenario, speed=2)
    assert 300 / 5 < outcome.refused < 300 * 3 / 4
    assert outcome.longest_wait < BOUND < replay(trace, scenario, "lmetric", 2).longest_wait


def test_short_requests_pass_a_long_prefill_and_it_is_still_on_time():
    trace = trace_of((0, 0, 400, 1), *((0.5 + n / 2, 1000 + n, 1, 1) for n in range(9)))
    assert replay(trace).fair_attainment == 1
    assert replay(trace, policy="lmetric").fair_attainment < 0.3


def test_a_waiting_request_moves_to_the_group_that_becomes_free_and_its_prefix_follows():
    trace = trace_of((0, 0, 20, 3000), (0, 100, 20, 200), (1, 0, 21, 1))
    scenario = Scenario(groups=2, max_num_seqs=1, fair_first_token_seconds=30, lag=0)
    moved, stayed = replay(trace, scenario), without(trace, scenario, late_binding=False)
    assert (moved.rebound, moved.pull_rate) == (1, pytest.approx(10_000 / 30_500))
    assert moved.first_token_p99 < 1 < 15 < stayed.first_token_p99


def test_a_stream_migrates_to_make_room_and_stands_still_for_about_a_step():
    trace = trace_of((0, 0, 60, 2000), (0, 100, 60, 2000), (4, 200, 160, 1))
    scenario = Scenario(groups=2, device_tokens=100_000, host_tokens=0, lag=0)
    moved, stayed = replay(trace, scenario), without(trace, scenario, migration=False)
    assert (moved.migrated, moved.fair_attainment) == (1, 1)
    assert moved.token_gap_max < 4 * STEP + 2 * scenario.event_delay + 500 / PREFILL
    assert stayed.first_token_p99 > 3 * moved.first_token_p99


def test_the_short_cuts_change_little():
    scenario = Scenario(groups=2, device_tokens=100_000, host_tokens=300_000)
    trace = strangers([1, 1, 2, 4], 2.8, 200, 100)
    quick, exact = replay(trace, scenario), replay(trace, replace(scenario, lag=0))
    assert quick.fair_attainment == pytest.approx(exact.fair_attainment, abs=0.02)
    assert quick.latency_mean == pytest.approx(exact.latency_mean, rel=0.05)
    assert quick.first_token_mean == pytest.approx(exact.first_token_mean, rel=0.1)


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


def test_with_ample_time_a_long_conversation_is_not_passed_by_every_shorter_prompt():
    """Its next turn is due 10 s after theirs, and comes while the group has a second of work."""
    shorter = [(10 + n / 10, 1000 + 10 * n, 8, 1) for n in range(30)]
    trace = trace_of((0, 0, 200, 1), (10, 500, 60, 1), (10.01, 0, 201, 1), *shorter)
    ample = Replay(trace, replace(ONE, fair_first_token_seconds=20), variants("kvmesh")[0], 1)
    ample.run()
    (share,) = (wait for at, wait in ample.waits() if at == pytest.approx(10.01))
    assert share * (20 + 10.05) < 1
