"""How long a device stands idle between decode steps, for want of the host.

A stand-in runs each decode step for 5 ms on its own, in the order of their launches. All else
is a real group with the host code of a GPU: its graphs' inputs, its sampler and its stream to a
client in another process. The vocabulary is 16 tokens, so that the sampler has little arithmetic.

    python -m benchmarks.device_idle
"""

import argparse
import multiprocessing
import os
import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

from benchmarks.gpu.plan import Shape
from benchmarks.plain import NO_DRAFTS
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.protocol.messages import GroupInfo, Submit
from kvmesh.worker.executor.executor import Executor, Ticket
from kvmesh.worker.kernels.cpu.kernels import CpuKernels
from kvmesh.worker.kernels.cuda.graphs import ReplayedForward
from kvmesh.worker.rank import execution
from kvmesh.worker.serve.garbage import collect_seldom
from tests.support.groups import Client, request, running_group

STEP_SECONDS = 0.005
VOCABULARY, PROMPT, OUTPUT = 16, 512, 1024
SAMPLING: dict[str, dict[str, float]] = {
    "greedy": {},
    "top-p and penalties": {
        "temperature": 0.8,
        "top_p": 0.9,
        "repetition_penalty": 1.1,
        "frequency_penalty": 0.2,
    },
}


@dataclass
class Step:
    sequences: int
    start: float
    end: float
    host_seconds: float  # the loop thread's CPU time so far, less its waits for the device


class StandInDevice:
    """A step starts when it is launched and the device is free. It cannot end before `sample`."""

    def __init__(self) -> None:
        self.steps: dict[int, Step] = {}
        self._free_at = self._waited = 0.0
        self._launched_at: float | None = None

    def record(self, step: Callable[[], Any]) -> Callable[[], Any]:
        result = step().clone()

        def replay() -> Any:
            self._launched_at = time.perf_counter()
            return result

        return replay

    def sampled(self, ticket: Ticket) -> None:
        if self._launched_at is not None:  # or it had a prefill, which the CPU really ran
            start = max(self._launched_at, self._free_at)
            self._free_at = max(start + STEP_SECONDS, time.perf_counter())
            self._launched_at = None
            step = Step(
                len(ticket.samplers), start, self._free_at, time.thread_time() - self._waited
            )
            self.steps[ticket.number] = step

    def wait(self, ticket: Ticket) -> None:
        """It spins without the interpreter lock, as CUDA's wait for an event does."""
        began = time.thread_time()
        while (step := self.steps.get(ticket.number)) and time.perf_counter() < step.end:
            os.sched_yield()
        self._waited += time.thread_time() - began

    def install(self, stack: ExitStack) -> None:
        sample, collect = Executor.sample, Executor.collect
        patches = [
            (Executor, "sample", lambda e, ticket: sample(e, ticket) or self.sampled(ticket)),
            (Executor, "collect", lambda e, ticket: self.wait(ticket) or collect(e, ticket)),
            (CpuKernels, "accelerate", lambda _, *given: ReplayedForward(*given, self.record)),
            (
                execution,
                "create_batch_sampler",
                partial(execution.create_batch_sampler, device_path=True),
            ),
        ]
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))


def send_load(info: GroupInfo, users: int, sampling: dict[str, float]) -> None:
    """Prompts differ in length, so that sequences fill their blocks in different steps."""
    rng = random.Random(0)
    prompts = [rng.choices(range(VOCABULARY), k=PROMPT + user) for user in range(users)]
    client = Client(info)
    client.send(*(Submit(request(p, OUTPUT, seed=n, **sampling)) for n, p in enumerate(prompts)))
    while client.socket.recv(2**20):  # unread, since a gateway would have cores of its own
        pass


def measure(
    model: Path, users: int, depth: int, sampling: dict[str, float], client: ProcessPoolExecutor
) -> tuple[float, float]:
    """While all the users decode: the device's idle share, and the host's seconds for a step."""
    config = ServeConfig(
        model=str(model),
        load_format="dummy",
        dtype="bfloat16",
        max_num_batched_tokens=2**14,
        speculative_config=NO_DRAFTS,
    )
    device = StandInDevice()
    with ExitStack() as stack:
        device.install(stack)
        group = stack.enter_context(running_group(config, depth=depth))
        collect_seldom()  # as a rank's actor does
        sending = client.submit(send_load, group.info, users, sampling)
        while group.load().counters.generated_tokens < users * OUTPUT and not sending.done():
            time.sleep(0.5)
    sending.result()
    first, *_, last = full = [step for step in device.steps.values() if step.sequences == users]
    busy = len(full) * STEP_SECONDS / (last.end - first.start)
    return 1 - busy, (last.host_seconds - first.host_seconds) / (len(full) - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--users", type=int, default=256)
    parser.add_argument("--depths", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn) as client:
        model = Path(folder, "model")
        Shape(16, 16, 1, 1, 1, 16, VOCABULARY).write(model)
        for depth in options.depths:
            for name, sampling in SAMPLING.items():
                run = partial(measure, model, options.users, depth, sampling, client)
                idle, host = zip(*(run() for _ in range(options.repeats)), strict=True)
                print(
                    f"depth {depth}, {name}: idle {median(idle):.2%} ({min(idle):.2%} to "
                    f"{max(idle):.2%}), host {1000 * median(host):.2f} ms a step",
                    flush=True,
                )


if __name__ == "__main__":
    main()
