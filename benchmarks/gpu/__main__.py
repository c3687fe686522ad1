"""Checks and measures kvmesh on this host's GPU: what tells the most first, for ten minutes.

Every stage is a process with a deadline: it gives its GPU memory back, and a failure or a hang
costs only its own results. The exit status is 1 if a stage failed or ran out of time. A speed that
falls short of its goal shows in the table, and is no failure.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from benchmarks.gpu.plan import Plan
from benchmarks.gpu.table import speed_table

_ROOT = Path(__file__).parents[2]
_KERNEL_TESTS = ("prefixes", "narrow", "delta", "experts", "quantized", "models", "rowwise")
_KERNEL_TESTS += ("expanded", "low_rank", "self_check")
# Attention's tests compile the most, so each type has a stage. These are pytest's `-k`.
_ATTENTION_TESTS = {
    "float32": "float32",
    "float16": "not float32 and not bfloat16",
    "bfloat16": "bfloat16",
}
_CHECKS = (
    "checks.logits",
    "checks.int8_logits",
    "checks.fp8_logits",
    "checks.two_groups",
    "speculation.same_text",
)
# In this order, each with the card to itself. The engine's start checks its kernels, so the first
# few tell the most, and come before the other checks.
_FIRST = ("speed.card", "speed.engine", "features.fp8_weights")
_LAST = (
    "checks.two_ranks",
    "features.int4_weights",
    "features.int8_kv",
    "speculation.speed",
    "features.overlap",
    "features.adapters",
    "speed.gateway",
    "speed.host_tier",
    "checks.sleep",
    "attention.decode",
    "products.quantized",
    "features.fp8_kv",
    "speed.peer",
)
_MOST_OF_THE_TIME = 0.4  # that one stage, or all those that run together, may take


@dataclass(frozen=True)
class Stage:
    name: str
    arguments: list[str]  # of Python

    def run(self, folder: Path, timeout: float) -> bool:
        if timeout <= 0:
            print(f"{self.name}: FAILED, no time was left", flush=True)
            return False
        started, log = time.monotonic(), folder / f"{self.name}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, *self.arguments], cwd=_ROOT, stdout=output, stderr=output
            )
        try:
            outcome = f"FAILED, see {log}" if process.wait(timeout) else "ok"
        except subprocess.TimeoutExpired:
            outcome = f"FAILED, out of time, see {log}"
        finally:
            if process.poll() is None:
                _kill_tree(process.pid)
                process.wait()
        print(f"{self.name}: {outcome} ({time.monotonic() - started:.0f} s)", flush=True)
        return outcome == "ok"


def _kill_tree(pid: int) -> None:
    root = psutil.Process(pid)
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):  # it went with its parent
            process.kill()


def _report(plan: Plan, stages: list[Stage]) -> str:
    lines, samples = [], {}
    for stage in stages:
        path = plan.folder / f"{stage.name}.jsonl"
        for name, value in map(json.loads, path.read_text().splitlines() if path.exists() else []):
            if isinstance(value, str):
                lines.append(f"{name}: {value}")
            else:
                samples[name] = value
    return "\n".join([*lines, speed_table(plan, samples)])


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes on the CPU")
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the stages' names")
    parser.add_argument("--minutes", type=float, default=9.5, help="the deadline for all stages")
    options = parser.parse_args()
    if options.rehearse == torch.cuda.is_available():
        parser.error(
            "hide the GPU with CUDA_VISIBLE_DEVICES= to rehearse"
            if options.rehearse
            else "torch sees no GPU; --rehearse tries this command on the CPU"
        )

    folder = Path(tempfile.mkdtemp(prefix="kvmesh-gpu-"))
    plan = Plan.rehearsal(folder) if options.rehearse else Plan(folder)
    plan.write_models()

    def own(name: str) -> Stage:
        rehearse = ["rehearse"] if options.rehearse else []
        return Stage(name, ["-m", "benchmarks.gpu.stage", name, str(folder), *rehearse])

    def wanted(stage: Stage) -> bool:
        return any(part in stage.name for part in options.only)

    def tests(name: str, file: str, *arguments: str) -> Stage:
        path = f"tests/worker/kernels/cuda/test_{file}.py"
        return Stage(f"kernels.{name}", ["-m", "pytest", path, *arguments])

    attention = [
        tests(f"attention.{dtype}", "attention", "-k", chosen)
        for dtype, chosen in _ATTENTION_TESTS.items()
        if dtype != "bfloat16" or not options.rehearse
    ]
    others = [tests(name, name) for name in _KERNEL_TESTS]
    together = list(filter(wanted, [*attention, *map(own, _CHECKS), *others]))
    first, last = (list(filter(wanted, map(own, names))) for names in (_FIRST, _LAST))
    if not first + together + last:
        parser.error(f"no stage's name holds {' or '.join(options.only)}")

    deadline = time.monotonic() + 60 * options.minutes

    def run(stage: Stage) -> bool:
        most = 60 * options.minutes * _MOST_OF_THE_TIME
        return stage.run(folder, min(most, deadline - time.monotonic()))

    passed = [run(stage) for stage in first]
    # The checks mostly wait for Triton's compiler, on one core each.
    with ThreadPoolExecutor(max(1, (psutil.cpu_count() or 1) // 2)) as pool:
        passed += pool.map(run, together)
    passed += [run(stage) for stage in last]
    report = _report(plan, first + together + last)
    (folder / "report.md").write_text(report + "\n")
    print(f"\n{report}\n\nLogs and samples are in {folder}")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
