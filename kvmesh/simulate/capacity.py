"""Capacity: the fastest replay of a trace that still meets the targets."""

import math
from collections import OrderedDict
from collections.abc import Sequence

from kvmesh.simulate.replay import Outcome, Replay, Setup
from kvmesh.simulate.scenario import Scenario
from kvmesh.simulate.trace import Trace

# Speeds are powers of this, so a capacity is found to 1%.
_RUNG = 1.01
_FIRST_STRIDE = 16
_RANGE = 512  # rungs either side of the estimate: a factor of about 160


def find_capacity(
    trace: Trace, scenario: Scenario, setups: Sequence[Setup]
) -> tuple[Setup, Outcome | None]:
    """The best of several variants and its replay at capacity; None if no speed is slow enough.

    A variant after the first costs only one replay, unless it beats the best so far.
    """
    estimate = _estimated_rung(trace, scenario)
    best, record = setups[0], None
    for setup in setups:
        if record is None:
            found = _search(trace, scenario, setup, estimate, estimate - _RANGE, estimate + _RANGE)
        else:
            above = round(math.log(record.speed, _RUNG)) + 1
            found = _search(trace, scenario, setup, above, above, estimate + _RANGE)
        if found is not None:
            best, record = setup, found
    return best, record


def fastest_tried(trace: Trace, scenario: Scenario) -> float:
    """The search for a capacity ends here."""
    return _RUNG ** (_estimated_rung(trace, scenario) + _RANGE)


def is_too_short(trace: Trace, scenario: Scenario, at_capacity: Outcome) -> bool:
    """Whether the replay was only a burst, which an idle cluster absorbs far above its capacity.

    Load builds up for as long as a request lasts, and a queue hides as much as the first-token
    target allows. Only what arrives after that tests the cluster, so that must be at least half.
    """
    filling = at_capacity.latency_mean + scenario.first_token_seconds
    return trace.seconds / at_capacity.speed < 2 * filling


def _estimated_rung(trace: Trace, scenario: Scenario) -> int:
    """The speed at which the groups would be just busy if nothing were cached."""
    work = sum(
        request.input_length / scenario.prefill_rate
        + request.input_length * request.output_length * scenario.context_seconds
        + request.output_length * scenario.step_seconds / scenario.max_num_seqs
        for request in trace.requests
    )
    groups = scenario.groups + scenario.prefill_groups * scenario.prefill_group_size
    return round(math.log(trace.seconds * groups / work, _RUNG))


def _search(
    trace: Trace, scenario: Scenario, setup: Setup, rung: int, lowest: int, highest: int
) -> Outcome | None:
    """Stride away from `rung` until a pass and a failure are known, then bisect between them."""
    passed, failed, stride = lowest - 1, highest + 1, _FIRST_STRIDE
    best = None
    while failed - passed > 1:
        rung = min(max(rung, passed + 1), failed - 1)
        if outcome := Replay(trace, scenario, setup, _RUNG**rung).run(give_up=True):
            passed, best = rung, outcome
        else:
            failed = rung
        if passed >= lowest and failed <= highest:
            rung = (passed + failed) // 2
        else:
            rung += stride if outcome else -stride
            stride *= 2
    return best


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
