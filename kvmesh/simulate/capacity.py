"""Capacity: the fastest replay of a trace that still meets a measure's targets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kvmesh.simulate.bounds import likely_capacity
from kvmesh.simulate.outcome import Measure
from kvmesh.simulate.replay import Setup
from kvmesh.simulate.scenario import Scenario
from kvmesh.simulate.search import highest_passing
from kvmesh.simulate.trace import Trace
from kvmesh.simulate.trials import Trial, Trials

_RUNG = 1.02  # speeds are powers of this
_RANGE = 256  # rungs either side of the estimate: a factor of about 160


@dataclass(frozen=True)
class Capacity:
    setup: Setup
    best: Trial | None  # None if no speed is slow enough
    tried: list[Trial]
    too_short: bool = False
    open_ended: bool = False  # nothing faster was tried

    @property
    def speed(self) -> float | None:
        return None if self.too_short else self.best.speed if self.best else 0.0


async def find_capacity(
    trials: Trials,
    scenario: Scenario,
    setups: Sequence[Setup],
    measure: Measure,
    width: int,
    guess: float | None = None,
) -> Capacity:
    """That of the best of `setups`. One after the first costs one replay, unless it is better."""
    trace = trials.trace
    likely = _rung(likely_capacity(trace, scenario))
    rungs, start = range(likely - _RANGE, likely + _RANGE), _rung(guess) if guess else likely
    found, tried = Capacity(setups[0], None, []), list[Trial]()

    async def search(setup: Setup) -> tuple[int | None, Trial | None]:
        passed: dict[int, Trial] = {}

        async def passes(rung: int) -> bool:
            # A faster replay than one that is too short would say no more.
            short = (t for r, t in passed.items() if r < rung and is_too_short(trace, t, measure))
            if (trial := next(short, None)) is None:
                tried.append(trial := await trials.run(scenario, setup, _RUNG**rung, measure))
            if trial.outcome is not None:
                passed[rung] = trial
            return rung in passed

        rung = await highest_passing(passes, rungs, start, width)
        return rung, None if rung is None else passed[rung]

    for setup in setups:
        rung, best = await search(setup)
        if rung is not None and best is not None:
            rungs, start = range(rung + 1, rungs.stop), rung + 1
            found = Capacity(setup, best, [], is_too_short(trace, best, measure), not rungs)
    return replace(found, tried=tried)


def is_too_short(trace: Trace, trial: Trial, measure: Measure) -> bool:
    """Whether the replay was only a burst, which an idle cluster absorbs far above its capacity.

    Load builds up for as long as a request lasts, and a queue hides as much as the first-token
    target allows. Only what arrives after that tests the cluster, so that must be at least half.
    """
    assert trial.outcome is not None
    target = trial.scenario.first_token_seconds
    if measure is Measure.FAIR_CAPACITY:
        target = trial.scenario.first_token_target(trace.input_tokens // len(trace.requests))
    return trace.seconds / trial.speed < 2 * (trial.outcome.latency_mean + target)


def _rung(speed: float) -> int:
    return round(math.log(speed, _RUNG))
