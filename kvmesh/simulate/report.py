"""A comparison's findings, as JSON for programs and as a table for people."""

from dataclasses import asdict, dataclass

from rich.console import Console
from rich.table import Table

from kvmesh.simulate.bounds import single_lru_hit_rate, work_limit
from kvmesh.simulate.capacity import Capacity
from kvmesh.simulate.describing import cluster_text, figures, targets_text, trace_json
from kvmesh.simulate.outcome import Measure, Outcome
from kvmesh.simulate.scenario import Scenario
from kvmesh.simulate.study import Finding
from kvmesh.simulate.trace import Trace
from kvmesh.simulate.trials import Trial

_FAIR = Measure.FAIR_CAPACITY


@dataclass(frozen=True)
class SimulationReport:
    trace: Trace
    scenario: Scenario
    speed: float | None  # None if each row is at its own capacity
    policies: list[Finding]
    ablations: list[Finding]

    @property
    def shown(self) -> Trial | None:
        first = self.policies[0]
        return first.replay or first.capacities[_FAIR].best

    @property
    def tried(self) -> list[Trial]:
        found = (finding.capacities.get(_FAIR) for finding in self.policies)
        return [trial for capacity in found if capacity for trial in capacity.tried]

    def as_json(self) -> dict[str, object]:
        return {
            "policies": [_row(finding) for finding in self.policies],
            "ablations": [_row(finding) for finding in self.ablations],
            "work_limit": work_limit(self.trace, self.scenario),
            "single_lru_hit_rate": single_lru_hit_rate(self.trace, self.scenario),
            "trace": trace_json(self.trace),
            "scenario": asdict(self.scenario),
        }

    def print(self, console: Console) -> None:
        trace, scenario = self.trace, self.scenario
        console.print(f"{len(trace.requests):,} requests over {trace.seconds:,.0f} s.", end=" ")
        console.print(cluster_text(scenario), end="\n\n")
        console.print(self._table())
        if self.speed is None:
            console.print(
                f"\nFair capacity: the fastest replay at which {scenario.fair_attainment:.0%} of "
                f"the requests get {targets_text(scenario)}, and none is refused or starved."
            )
            limit = work_limit(trace, scenario)
            console.print(f"The limit, all cards busy and nothing computed twice, is {limit:#.3g}.")
        else:
            console.print(f"\nOn time: {targets_text(scenario)}, at {self.speed:g}× the speed.")
        hits = single_lru_hit_rate(trace, scenario)
        console.print(f"One LRU cache of the same total size hits {hits:.1%}.")
        found = [
            each.capacities[_FAIR] for each in self.policies + self.ablations if not self.speed
        ]
        if any(capacity.too_short for capacity in found):
            console.print(
                "The trace is too short to give a capacity: replayed fast enough to load this "
                "cluster, it is over before the queues have filled. Give a longer trace, or "
                "simulate fewer --replicas."
            )
        for name in (each.setup.name for each in found if each.open_ended and not each.too_short):
            console.print(f"{name}: no faster replay was tried, so the capacity may be higher.")

    def _table(self) -> Table:
        table = Table(box=None, pad_edge=False)
        table.add_column("Policy", no_wrap=True)
        first = (
            ("Fair\ncapacity", "Of the\nlimit") if self.speed is None else ("On time", "Refused")
        )
        for heading in (*first, "Hits", "Pulled", "First\np50", "token\np99", "Gap\np99"):
            table.add_column(heading, justify="right")
        for finding in self.policies:
            table.add_row(*self._cells(finding))
        if self.ablations:
            table.add_row("\nkvmesh", style="bold")
        for finding in self.ablations:
            table.add_row(*self._cells(finding))
        return table

    def _cells(self, finding: Finding) -> list[str]:
        if (trial := finding.replay) and (outcome := trial.outcome):
            on_time = f"{outcome.fair_attainment:.1%}"
            return [trial.setup.name, on_time, f"{outcome.refused:,}", *_details(outcome)]
        capacity = finding.capacities[_FAIR]
        if not (capacity.speed and capacity.best and (outcome := capacity.best.outcome)):
            return [capacity.setup.name, "too short" if capacity.too_short else "none"]
        share = capacity.speed / work_limit(self.trace, self.scenario)
        return [capacity.setup.name, f"{capacity.speed:#.3g}×", f"{share:.0%}", *_details(outcome)]


def _details(outcome: Outcome) -> list[str]:
    first_token = outcome.first_token_p50, outcome.first_token_p99
    return [
        f"{outcome.hit_rate:.1%}",
        f"{outcome.pull_rate:.1%}",
        *(f"{seconds:.{2 if seconds < 10 else 0}f} s" for seconds in first_token),
        f"{outcome.token_gap_p99 * 1000:.0f} ms",
    ]


def _row(finding: Finding) -> dict[str, object]:
    if trial := finding.replay:
        return {"policy": trial.setup.name, **figures(trial), "settings": trial.setup.settings}
    fair, lax = finding.capacities[_FAIR], finding.capacities[Measure.CAPACITY]
    speeds = {"fair_capacity": fair.speed, "capacity": lax.speed}
    return {"policy": fair.setup.name, **speeds, **_at(lax), "fair": _at(fair)}


def _at(capacity: Capacity) -> dict[str, object]:
    settings = capacity.setup.settings
    return {"trace_too_short": capacity.too_short, **figures(capacity.best), "settings": settings}
