"""A simulation's findings, as JSON for programs and as a table for people."""

from dataclasses import asdict, dataclass, fields

from rich.console import Console
from rich.table import Table

from kvmesh.simulate.capacity import fastest_tried, is_too_short
from kvmesh.simulate.replay import Outcome
from kvmesh.simulate.scenario import Scenario
from kvmesh.simulate.study import Finding
from kvmesh.simulate.trace import Trace

_NOTABLE_SHARE = 0.01


@dataclass(frozen=True)
class SimulationReport:
    trace: Trace
    scenario: Scenario
    speed: float | None  # None if each row is at its own capacity
    policies: list[Finding]
    ablations: list[Finding]
    single_lru_hit_rate: float

    def as_json(self) -> dict[str, object]:
        return {
            "policies": [self._row(finding) for finding in self.policies],
            "ablations": [self._row(finding) for finding in self.ablations],
            "single_lru_hit_rate": self.single_lru_hit_rate,
            "trace": {
                "requests": len(self.trace.requests),
                "seconds": self.trace.seconds,
                "input_tokens": self.trace.input_tokens,
            },
            "scenario": asdict(self.scenario),
        }

    def _row(self, finding: Finding) -> dict[str, object]:
        outcome = finding.outcome
        row: dict[str, object] = {"policy": finding.setup.name}
        if self.speed is None:
            short = self._too_short(outcome)
            row["capacity"] = None if short else outcome.speed if outcome else 0.0
            row["trace_too_short"] = short
        row |= asdict(outcome) if outcome else {field.name: None for field in fields(Outcome)}
        return row | {"settings": finding.settings}

    def _too_short(self, outcome: Outcome | None) -> bool:
        if self.speed is not None or outcome is None:
            return False
        return is_too_short(self.trace, self.scenario, outcome)

    def print(self, console: Console) -> None:
        trace, scenario = self.trace, self.scenario
        targets = (
            f"a first token in {scenario.first_token_seconds:g} s, then "
            f"{scenario.token_seconds * 1000:g} ms a token"
        )
        console.print(
            f"{len(trace.requests):,} requests over {trace.seconds:,.0f} s. Groups: "
            f"{scenario.groups}, each with {scenario.device_tokens:,} tokens on the device and "
            f"{scenario.host_tokens:,} on the host."
        )
        if scenario.prefill_groups:
            console.print(
                f"Prefill groups: {scenario.prefill_groups}, each "
                f"{scenario.prefill_group_size:g}× the size of the others."
            )
        console.print()
        console.print(self._table())
        if self.speed is None:
            console.print(
                f"\nCapacity: the fastest replay at which {scenario.attainment:.0%} of the "
                f"requests get {targets}."
            )
        else:
            console.print(f"\nOn time: {targets}, at {self.speed:g}× the trace's speed.")
        console.print(f"One LRU cache of the same total size hits {self.single_lru_hit_rate:.1%}.")
        if any(self._too_short(finding.outcome) for finding in self.policies + self.ablations):
            console.print(
                "The trace is too short to give a capacity: replayed fast enough to load this "
                "cluster, it is over before the queues have filled. Give a longer trace, or "
                "simulate fewer --replicas."
            )
        for finding in self.policies:
            if finding.outcome and (warning := self._warning(finding.outcome)):
                console.print(f"{finding.setup.name}: {warning}")

    def _warning(self, outcome: Outcome) -> str | None:
        if self._too_short(outcome):
            return None
        if self.speed is None and outcome.speed >= fastest_tried(self.trace, self.scenario):
            return "no faster replay was tried, so the capacity may be higher."
        share = outcome.set_aside / len(self.trace.requests)
        if share >= _NOTABLE_SHARE:
            return (
                f"at this speed it is overloaded, and lets the largest {share:.0%} of the requests "
                "wait (see p99). To size for lasting load, use --routing-policy kvmesh-no-triage."
            )
        return None

    def _table(self) -> Table:
        table = Table(box=None, pad_edge=False)
        table.add_column("Policy", no_wrap=True)
        first = "Capacity" if self.speed is None else "On time"
        for heading in (first, "Hits", "Pulled", "First\np50", "token\np90", "p99", "Gap\np99"):
            table.add_column(heading, justify="right")
        for finding in self.policies:
            table.add_row(finding.setup.name, *self._cells(finding.outcome))
        if self.ablations:
            table.add_row("\nParts of kvmesh", style="bold")
        for finding in self.ablations:
            table.add_row(finding.setup.name, *self._cells(finding.outcome))
        return table

    def _cells(self, outcome: Outcome | None) -> list[str]:
        if outcome is None:
            return ["none"]
        if self._too_short(outcome):
            return ["too short"]
        first_token = (outcome.first_token_p50, outcome.first_token_p90, outcome.first_token_p99)
        return [
            f"{outcome.speed:#.3g}×" if self.speed is None else f"{outcome.attainment:.1%}",
            f"{outcome.hit_rate:.1%}",
            f"{outcome.pull_rate:.1%}",
            *(f"{seconds:.{2 if seconds < 10 else 0}f} s" for seconds in first_token),
            f"{outcome.token_gap_p99 * 1000:.0f} ms",
        ]
