"""The smallest cluster that serves a trace: the fewest groups, and then the least host cache."""

import math
from dataclasses import dataclass, replace

from kvmesh.simulate.bounds import likely_capacity
from kvmesh.simulate.outcome import Measure
from kvmesh.simulate.replay import Setup
from kvmesh.simulate.scenario import Scenario
from kvmesh.simulate.search import highest_passing
from kvmesh.simulate.trials import Trial, Trials

MOST_GROUPS = 256
_HOST_SHARES = (0.5, 0.25, 0.0)  # of the most that a group may have


@dataclass(frozen=True)
class Sizing:
    best: Trial | None  # None if no number of groups is enough
    tried: list[Trial]


async def find_size(trials: Trials, scenario: Scenario, setup: Setup, speed: float) -> Sizing:
    tried: dict[tuple[int, int], Trial] = {}

    async def passes(groups: int, host: int) -> bool:
        cluster = replace(scenario, groups=groups, host_tokens=host)
        tried[groups, host] = await trials.run(cluster, setup, speed, Measure.FAIR_CAPACITY)
        return tried[groups, host].outcome is not None

    most = scenario.host_tokens
    likely = likely_capacity(trials.trace, scenario)
    guess = math.ceil(scenario.groups * speed / likely) if likely else scenario.groups
    fewest = await highest_passing(
        lambda rung: passes(-rung, most), range(-MOST_GROUPS, 0), -guess, trials.cores
    )
    if fewest is None:
        return Sizing(None, [*tried.values()])
    hosts = [int(share * most) for share in _HOST_SHARES if most]
    least = await highest_passing(
        lambda rung: passes(-fewest, hosts[rung]), range(len(hosts)), 0, trials.cores
    )
    return Sizing(tried[-fewest, most if least is None else hosts[least]], [*tried.values()])
