"""Answers one `kvmesh simulate`, with progress bars on a terminal."""

import asyncio
from dataclasses import dataclass
from functools import partial

from rich.console import Console
from rich.progress import Progress

from kvmesh.cluster.config.serve import RoutingPolicyName
from kvmesh.simulate import study
from kvmesh.simulate.outcome import Measure
from kvmesh.simulate.report import SimulationReport
from kvmesh.simulate.scenario import Scenario
from kvmesh.simulate.sizing import find_size
from kvmesh.simulate.sizing_report import SizingReport
from kvmesh.simulate.trace import Trace
from kvmesh.simulate.trials import Trials


@dataclass(frozen=True)
class Question:
    trace: Trace
    scenario: Scenario
    policy: RoutingPolicyName
    compare: bool
    size: bool
    speed: float | None
    both_measures: bool  # which takes twice as long as fair capacity alone


def answer(question: Question) -> SimulationReport | SizingReport:
    errors = Console(stderr=True)
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as progress:
        trials = Trials(question.trace, progress)
        if question.size:
            return asyncio.run(_size(question, trials))
        return asyncio.run(_compare(question, trials, progress))


async def _size(question: Question, trials: Trials) -> SizingReport:
    (setup,), speed = study.variants(question.policy), question.speed or 1.0
    sizing = await find_size(trials, question.scenario, setup, speed)
    return SizingReport(question.trace, question.scenario, speed, sizing)


async def _compare(question: Question, trials: Trials, progress: Progress) -> SimulationReport:
    scenario, speed, compare = question.scenario, question.speed, question.compare
    names = study.COMPARED if compare else [question.policy]
    contenders = [study.variants(name, compare and speed is None) for name in names]
    contenders += [[setup] for setup in study.ABLATIONS if compare]
    bar = progress.add_task("Policies", total=len(contenders), visible=compare)
    done = partial(progress.advance, bar)
    if speed is None:
        measures = [*Measure] if question.both_measures else [Measure.FAIR_CAPACITY]
        findings = await study.capacities(trials, scenario, contenders, measures, done)
    else:
        findings = await study.replays(trials, scenario, contenders, speed, done)
    policies, ablations = findings[: len(names)], findings[len(names) :]
    return SimulationReport(question.trace, scenario, speed, policies, ablations)
