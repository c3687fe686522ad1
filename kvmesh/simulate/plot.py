"""A picture of a simulation. It needs matplotlib, which the `plot` extra installs."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from kvmesh.simulate.trials import Trial


def save_plot(tried: Sequence[Trial], shown: Trial | None, sizing: bool, path: Path) -> None:
    """The replays that the search tried, beside the waits in the one that is its answer."""
    panels = bool(tried) + bool(shown)
    figure = Figure(figsize=(5.5 * panels, 4), layout="constrained")
    axes = figure.subplots(1, panels, squeeze=False)[0]
    if tried:
        _draw_search(axes[0], tried, sizing)
    if shown:
        _draw_waits(axes[-1], shown)
    figure.savefig(path, dpi=120)


def _draw_search(axes: Axes, tried: Sequence[Trial], sizing: bool) -> None:
    series: defaultdict[str, list[tuple[float, float, bool]]] = defaultdict(list)
    for trial in tried:
        name = f"{trial.scenario.host_tokens:,} on the host" if sizing else trial.setup.name
        place = trial.scenario.groups if sizing else trial.speed
        series[name].append((place, 100 * trial.held, trial.outcome is not None))
    for number, (name, points) in enumerate(series.items()):
        places, held, passed = zip(*points, strict=True)
        colour, size = f"C{number}", 36 + 60 * number * sizing  # or equal sizes would hide others
        faces = [colour if each else "none" for each in passed]
        axes.scatter(places, held, size, faces, edgecolors=colour, label=name, zorder=-number)
    axes.set(
        title="Filled marks met the targets", ylabel="Held for (% of the trace)", ylim=(0, 105)
    )
    axes.set_xlabel("Groups" if sizing else "Speed (× the trace's)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=sizing))
    axes.legend()


def _draw_waits(axes: Axes, trial: Trial) -> None:
    axes.scatter([at / 60 for at, _ in trial.waits], [wait for _, wait in trial.waits], s=3)
    axes.axhline(1, color="red", linewidth=1)
    axes.set_title(f"{trial.setup.name} on {trial.scenario.groups} groups at {trial.speed:#.3g}×")
    axes.set(xlabel="In the trace (minutes)", ylabel="First token (× its target)")
