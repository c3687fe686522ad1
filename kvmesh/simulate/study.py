"""What to simulate for a question: one policy, or all of them and kvmesh without each part."""

import asyncio
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import get_args

from kvmesh.cluster.config.serve import RoutingPolicyName
from kvmesh.router.routing import Policy, create_policy
from kvmesh.router.routing.least_delay import LeastDelay
from kvmesh.router.routing.policies import OverlapCost, PrefixThreshold
from kvmesh.simulate.capacity import Capacity, find_capacity
from kvmesh.simulate.outcome import Measure
from kvmesh.simulate.replay import Setup
from kvmesh.simulate.scenario import Scenario
from kvmesh.simulate.trials import Trial, Trials

# The likeliest winners come first, since a variant that loses costs only one replay.
_TUNED: dict[RoutingPolicyName, list[Policy]] = {
    "prefix-threshold": [
        PrefixThreshold(0.3, 64),  # SGLang's defaults
        PrefixThreshold(0.5, 8),
        PrefixThreshold(0.3, 8),
        PrefixThreshold(0.5, 24),
        PrefixThreshold(0.8, 64),
        PrefixThreshold(0.1, math.inf),  # Ray Serve's
    ],
    "overlap-cost": [OverlapCost(weight) for weight in (16, 4, 64, 1)],
}

COMPARED = get_args(RoutingPolicyName)
ABLATIONS = [
    Setup("without pulls", LeastDelay(pulls=False)),
    Setup("without deadlines", LeastDelay(deadlines=False)),  # which the next three stand on
    Setup("without pauses", LeastDelay(pauses=False)),
    Setup("without late binding", LeastDelay(late_binding=False)),
    Setup("without migration", LeastDelay(migration=False)),
]


@dataclass(frozen=True)
class Finding:
    """A contender's capacities, or else its replay at a given speed."""

    capacities: dict[Measure, Capacity]
    replay: Trial | None = None


def variants(name: RoutingPolicyName, tuned: bool = False) -> list[Setup]:
    """A policy as `kvmesh serve` runs it, or with `tuned`, each of the settings worth trying."""
    policies = _TUNED[name] if tuned and name in _TUNED else [create_policy(name)]
    return [Setup(name, policy) for policy in policies]


async def replays(
    trials: Trials,
    scenario: Scenario,
    contenders: Sequence[list[Setup]],
    speed: float,
    done: Callable[[], None],
) -> list[Finding]:
    async def examine(setup: Setup) -> Finding:
        trial = await trials.run(scenario, setup, speed)
        done()
        return Finding({}, trial)

    return await asyncio.gather(*(examine(setups[0]) for setups in contenders))


async def capacities(
    trials: Trials,
    scenario: Scenario,
    contenders: Sequence[list[Setup]],
    measures: Sequence[Measure],
    done: Callable[[], None],
) -> list[Finding]:
    """Each search after the first begins at the first one's answer."""

    async def examine(setups: list[Setup], width: int, guess: float | None) -> Finding:
        found = {}
        for measure in measures:
            found[measure] = await find_capacity(trials, scenario, setups, measure, width, guess)
            guess = found[measure].speed or guess
        done()
        return Finding(found)

    first = await examine(contenders[0], trials.cores, None)
    guess, width = first.capacities[measures[0]].speed, max(1, trials.cores // len(contenders))
    return [first, *await asyncio.gather(*(examine(each, width, guess) for each in contenders[1:]))]
