"""A sizing's answer and the clusters that were tried, for programs and for people."""

from dataclasses import asdict, dataclass

from rich.bar import Bar
from rich.console import Console
from rich.table import Table

from kvmesh.simulate.capacity import is_too_short
from kvmesh.simulate.describing import cluster_text, figures, targets_text, trace_json
from kvmesh.simulate.outcome import Measure
from kvmesh.simulate.scenario import Scenario
from kvmesh.simulate.sizing import MOST_GROUPS, Sizing
from kvmesh.simulate.trace import Trace
from kvmesh.simulate.trials import Trial

_BAR_WIDTH = 24


@dataclass(frozen=True)
class SizingReport:
    trace: Trace
    scenario: Scenario
    speed: float
    sizing: Sizing

    @property
    def shown(self) -> Trial | None:
        return self.sizing.best

    @property
    def tried(self) -> list[Trial]:
        return sorted(self.sizing.tried, key=lambda t: (t.scenario.groups, t.scenario.host_tokens))

    @property
    def _too_short(self) -> bool:
        best = self.sizing.best
        return best is not None and is_too_short(self.trace, best, Measure.FAIR_CAPACITY)

    def as_json(self) -> dict[str, object]:
        best = self.sizing.best
        return {
            "size": best and {**_size(best), "trace_too_short": self._too_short, **figures(best)},
            "tried": [
                {**_size(trial), "passed": trial.outcome is not None, "held": trial.held}
                for trial in self.tried
            ],
            "trace": trace_json(self.trace),
            "scenario": asdict(self.scenario),
        }

    def print(self, console: Console) -> None:
        trace, best = self.trace, self.sizing.best
        console.print(
            f"{len(trace.requests):,} requests over {trace.seconds:,.0f} s, at {self.speed:g}× "
            f"that speed. {self.scenario.fair_attainment:.0%} must get "
            f"{targets_text(self.scenario)}, and none may be refused or starved.\n"
        )
        table = Table("Groups", "Host cache", "The targets held", "", box=None, pad_edge=False)
        for trial in self.tried:
            bar = Bar(1, 0, trial.held, width=_BAR_WIDTH, color="green" if trial.outcome else "red")
            held = (
                "throughout" if trial.outcome else f"for {min(trial.held, 0.99):.0%} of the trace"
            )
            table.add_row(str(trial.scenario.groups), f"{trial.scenario.host_tokens:,}", bar, held)
        console.print(table)
        if best is None or (outcome := best.outcome) is None:
            console.print(
                f"\nNot even {MOST_GROUPS} groups are enough. A prompt may be too long for "
                "--kv-cache-tokens, or a group too slow for these targets."
            )
            return
        console.print(f"\n{cluster_text(best.scenario)}", style="bold")
        console.print(
            f"{outcome.fair_attainment:.1%} are on time, and {outcome.hit_rate:.1%} of the prompt "
            f"tokens are hits. First tokens take {outcome.first_token_p50:.2f} s at the median, "
            f"and {outcome.first_token_p99:.2f} s at the 99th percentile."
        )
        if self._too_short:
            console.print("The trace is over before queues fill, so lasting load may need more.")


def _size(trial: Trial) -> dict[str, object]:
    return {"replicas": trial.scenario.groups, "host_cache_tokens": trial.scenario.host_tokens}
