"""What sums over a trace say without a replay: yardsticks, and where a search should begin."""

from collections import OrderedDict
from collections.abc import Iterator
from statistics import fmean

import numpy

from kvmesh.simulate.scenario import Scenario
from kvmesh.simulate.trace import Trace

_HALVINGS = 20
_FASTEST = 4.0  # times the work limit


def work_limit(trace: Trace, scenario: Scenario) -> float:
    """The speed at which every card is always busy, if nothing is computed twice."""
    return trace.seconds * scenario.cards / sum(map(sum, _work(trace, scenario)))


def likely_capacity(trace: Trace, scenario: Scenario) -> float:
    """The speed at which one fluid queue's backlog just stays within what slack can hide."""
    prefill, decode = numpy.array([*_work(trace, scenario)]).T
    prompt = fmean(request.input_length for request in trace.requests)
    batch = min(max(scenario.device_tokens / prompt, 1), scenario.max_num_seqs)
    decode += [each.output_length * scenario.step_seconds / batch for each in trace.requests]
    slack = scenario.first_token_target(int(prompt)) + batch * decode.mean()
    # A long reply's work is not due at once, so each request gets the mean.
    offered = numpy.cumsum(prefill + decode.mean()) / scenario.cards
    arrivals = numpy.array([request.arrival for request in trace.requests])
    slow, fast = 0.0, _FASTEST * work_limit(trace, scenario)
    for _ in range(_HALVINGS):
        ahead = offered - arrivals / (speed := (slow + fast) / 2)
        backlog = ahead - numpy.minimum.accumulate(ahead)
        slow, fast = (speed, fast) if backlog.max() <= slack else (slow, speed)
    return fast


def _work(trace: Trace, scenario: Scenario) -> Iterator[tuple[float, float]]:
    """Each request's seconds of prefill and of decoding, less the fixed time of steps."""
    seen: set[int] = set()
    for request in trace.requests:
        prompt, output = request.input_length, request.output_length
        held = sum(block in seen for block in request.blocks) * trace.block_size
        seen.update(request.blocks)
        context = output * (prompt + output / 2)
        yield max(prompt - held, 0) / scenario.prefill_rate, context * scenario.context_seconds


def single_lru_hit_rate(trace: Trace, scenario: Scenario) -> float:
    """The yardstick: one LRU cache as large as all the groups' tiers, filled on arrival."""
    size = trace.block_size
    roles = (scenario.groups, scenario), (scenario.prefill_groups, scenario.for_prefill_groups())
    room = sum(n * (own.device_tokens // size + own.host_tokens // size) for n, own in roles)
    cache: OrderedDict[int, None] = OrderedDict()
    hits = 0
    for request in trace.requests:
        blocks = request.blocks
        held = next((n for n, block in enumerate(blocks) if block not in cache), len(blocks))
        hits += min(held * size, request.input_length)
        for block in reversed(blocks):
            cache[block] = None
            cache.move_to_end(block)
        while len(cache) > room:
            cache.popitem(last=False)
    return hits / trace.input_tokens
