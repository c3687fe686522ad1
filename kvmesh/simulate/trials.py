"""Runs each replay in a process of its own, one on a core, so that it can be given up at once."""

import asyncio
import gc
import multiprocessing
import signal
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

from rich.progress import Progress

from kvmesh.simulate.outcome import Measure, Outcome
from kvmesh.simulate.replay import Replay, Setup
from kvmesh.simulate.scenario import Scenario
from kvmesh.simulate.trace import Trace
from kvmesh.worker.serve.cores import usable_cores


@dataclass(frozen=True)
class Trial:
    scenario: Scenario
    setup: Setup
    speed: float
    outcome: Outcome | None  # None if it failed by its measure
    held: float  # the share of the trace's requests that had come by then
    # For each request that was served: when the trace has it, and its wait over its target.
    waits: list[tuple[float, float]] = field(repr=False)


class Trials:
    def __init__(self, trace: Trace, progress: Progress) -> None:
        self.trace = trace
        self.cores = usable_cores()
        self._progress = progress
        self._free = asyncio.Semaphore(self.cores)
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload([__name__])

    async def run(
        self, scenario: Scenario, setup: Setup, speed: float, measure: Measure | None = None
    ) -> Trial:
        async with self._free:
            reader, writer = self._context.Pipe(duplex=False)
            job = writer, self.trace, scenario, setup, speed, measure
            process = self._context.Process(target=_replay, args=job, daemon=True)
            with writer:
                process.start()
            label = f"{setup.name}, {scenario.groups} groups, {speed:#.3g}×"
            bar, loop = self._progress.add_task(label, total=1), asyncio.get_running_loop()
            readable = asyncio.Event()
            loop.add_reader(reader, readable.set)
            try:
                while True:
                    await readable.wait()
                    readable.clear()
                    while reader.poll():
                        if isinstance(news := reader.recv(), Trial):
                            return news
                        self._progress.update(bar, completed=news)
            except EOFError:
                raise RuntimeError(f"the replay of {label} ended without a result") from None
            finally:
                loop.remove_reader(reader)
                self._progress.remove_task(bar)
                process.kill()
                process.join()
                reader.close()


def _replay(
    parent: Connection,
    trace: Trace,
    scenario: Scenario,
    setup: Setup,
    speed: float,
    measure: Measure | None,
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # so that Ctrl-C ends it at once, and quietly
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # and so does its parent's death
    gc.set_threshold(100_000)  # a replay makes millions of objects, and few cycles
    replay = Replay(trace, scenario, setup, speed)
    outcome = replay.run(measure, parent.send)
    parent.send(Trial(scenario, setup, speed, outcome, replay.arrived, replay.waits()))
