"""Who is served first, how large a step is, and who gives up room, when requests have deadlines."""

import math

import pytest

from kvmesh.cluster.protocol.request import Deadline
from kvmesh.worker.cache.meter import WarmUp
from tests.support.groups import request
from tests.support.symbolic import SymbolicGroup
from tests.support.symbols import BLOCK as B
from tests.support.symbols import expected_output, text

TOKEN = 0.001  # seconds


def timed(model="dense", **options):
    def seconds(plan):
        return TOKEN * sum(len(step.input_ids) for step in plan.inputs)

    return SymbolicGroup(model, seconds=seconds, warm_up=WarmUp(0.01, 100, 0.11), **options)


def due(first, token=0.2, last_resort=math.inf, pauses=True):
    return Deadline(first, token, last_resort, pauses)


def first_token_times(group, *seqs):
    times = {}
    while len(times) < len(seqs):
        group.step()
        assert group.clock.now < 60
        times = {seq: group.clock.now for seq in seqs if seq.out} | times
    return [times[seq] for seq in seqs]


@pytest.mark.parametrize(("long_due", "passes"), [(3.0, True), (0.4, False), (None, False)])
def test_a_short_request_passes_a_long_prefill_only_if_that_is_due_later(long_due, passes):
    group = timed(blocks=100)
    (long,) = group.submit(request(text(0, 1000)), long_due and due(long_due))
    group.step()
    (short,) = group.submit(request(text(1, 64)), long_due and due(0.5))
    long_at, short_at = first_token_times(group, long, short)
    assert (short_at < 0.5) is passes and (short_at < long_at) is passes
    assert long_at < 1.5


def test_priority_shifts_the_deadline():
    group = timed()
    priorities = [5, 0, -1]
    seqs = [group.submit(request(text(n, 64), priority=n), due(5 - n))[0] for n in priorities]
    times = first_token_times(group, *seqs)
    assert times[2] < times[1] < times[0]


@pytest.mark.parametrize(("token", "small"), [(0.1, True), (5.0, False)])
def test_steps_are_as_large_as_the_slack_of_the_streams_allows(token, small):
    group = timed(blocks=400, step=512)
    (stream,) = group.submit(request(text(0, 8), 300), due(1, token))
    (began,) = first_token_times(group, stream)
    (long,) = group.submit(request(text(1, 3000)), due(60))
    while not long.out:
        group.step()
        assert group.clock.now - began <= token * (stream.n_gen - 1) * 1.1
    largest = max(len(step.input_ids) for plan in group.plans for step in plan.inputs)
    assert (largest < 128) if small else (largest == 511)


def crowded(model="dense", host=100, **deadline):
    """A stream that is ahead fills the pool, and a request comes that is due soon."""
    group = timed(model, blocks=30, host=host)
    (stream,) = group.submit(request(text(0, 16 * B), 200), due(1, **deadline))
    if model != "dense":  # its other lane takes less than its share of the pool
        group.submit(request(text(2, 26 * B), 60), due(1, pauses=False))
    while stream.n_gen < 30:
        assert group.step()
    (new,) = group.submit(request(text(1, 26 * B), 2), due(1, last_resort=1.2))
    arrived = group.clock.now
    return group, stream, first_token_times(group, new)[0] - arrived


@pytest.mark.parametrize("model", ["dense", "mixed", "recurrent"])
def test_a_stream_that_is_ahead_pauses_and_nothing_is_computed_again(model):
    group, stream, wait = crowded(model)
    assert wait < 1.1 and stream.finish is None
    group.settle()
    group.audit_at_rest()
    assert group.results[stream].tokens == expected_output(stream.request, 0)
    assert (group.counters.pauses, group.counters.preemptions) == (1, 0)
    assert group.counters.prefill_tokens <= (42 if model == "dense" else 68) * B + 1


def test_without_a_host_tier_a_stream_gives_way_only_as_a_last_resort():
    group, stream, wait = crowded(host=0)
    assert 1.2 < wait < 2 and stream.finish is None
    assert (group.counters.pauses, group.counters.preemptions) == (0, 1)
    group.settle()
    assert group.results[stream].tokens == expected_output(stream.request, 0)


def test_a_stream_that_has_failed_over_never_gives_way():
    group, stream, _ = crowded(pauses=False)
    assert stream.finish is not None
    assert (group.counters.pauses, group.counters.preemptions) == (0, 0)
