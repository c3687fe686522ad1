"""kvmesh over HTTP beside OpenVINO GenAI in process, and against the machine's limits.

    python -m benchmarks.cpu_openvino [--model NAME] [--repeats N] [--loads single batch ...]

Each figure is the wall time until all users finish. The servers run one after the other on the same
prompts. The first run installs the peer, in an environment of its own under build/.
"""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from benchmarks.cpu import machine, peer
from benchmarks.cpu.gguf_file import write_gguf
from benchmarks.cpu.loads import WARM_UP, Limits, Load, Shape
from benchmarks.cpu.serving import serving
from cluster.checkpoint import fetch_metadata, fetch_weights
from cluster.config import DEFAULT_MODEL, ServeConfig

# Each load, and the speed over the peer's that it should reach.
TARGETS = {
    Load("single", 1, 0, 128, 128): 1.2,
    Load("batch", 16, 0, 256, 128): 1.2,
    Load("prefill", 4, 0, 2048, 1): 1.0,
    Load("shared", 16, 1536, 64, 64): 4.0,
}
TRIAL = Load("trial", 4, 0, 384, 32)  # picks the peer's setting

Times = dict[Load, list[float]]


def time_loads(
    name: str, generate: peer.Generate, loads: Sequence[Load], shape: Shape, repeats: int
) -> Times:
    generate(WARM_UP.prompts(shape.vocab_size, 0), WARM_UP.output)
    times = {}
    for load in loads:
        runs = [load.prompts(shape.vocab_size, run) for run in range(repeats)]
        times[load] = [generate(prompts, load.output) for prompts in runs]
        print(f"{name}, {load.name}: {spread(times[load])} s", flush=True)
    return times


def time_kvmesh(model: str, ranks: int, loads: Sequence[Load], shape: Shape, repeats: int) -> Times:
    with serving(model, ranks) as server:
        name = f"kvmesh on {ranks} rank{'s' * (ranks > 1)}"
        return time_loads(name, lambda *work: server.generate(*work)[0], loads, shape, repeats)


def time_peer(
    python: Path, folder: Path, loads: Sequence[Load], shape: Shape, repeats: int
) -> Times:
    with tempfile.TemporaryDirectory() as scratch:
        weights = Path(scratch, "model.gguf")
        write_gguf(folder, weights)

        def run(setting: peer.Setting, loads: Sequence[Load], repeats: int) -> Times:
            with peer.running(python, weights, setting) as generate:
                name = "OpenVINO in {} with its cache in {}".format(*setting)
                return time_loads(name, generate, loads, shape, repeats)

        best = min(peer.settings(), key=lambda setting: min(run(setting, [TRIAL], 2)[TRIAL]))
        return run(best, loads, repeats)


def spread(times: list[float]) -> str:
    return f"{median(times):.2f} ({min(times):.2f} to {max(times):.2f})"


def report(ours: Times, theirs: Times, two_ranks: Times, shape: Shape, limits: Limits) -> None:
    print(
        "\n| Load | kvmesh, s | OpenVINO, s | Speed over its | Target | Floor, s "
        "| Share of the limit | Two ranks, s | Speed over one rank's |\n" + "|---" * 9 + "|"
    )
    for load, times in ours.items():
        seconds, floor = median(times), shape.floor(load, limits)
        cells = [load.name, spread(times), spread(theirs[load])]
        cells += [f"{median(theirs[load]) / seconds:.2f}×", f"{TARGETS[load]}×"]
        cells += [f"{floor:.2f}", f"{floor / seconds:.0%}"]
        split = two_ranks.get(load)
        cells += [spread(split), f"{seconds / median(split):.0%}"] if split else ["not run"] * 2
        print("|", " | ".join(cells), "|")


def main() -> None:
    names = [load.name for load in TARGETS]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Llama checkpoint")
    parser.add_argument("--repeats", type=int, default=3, choices=range(1, 100), metavar="N")
    parser.add_argument("--loads", nargs="+", default=names, choices=names)
    parser.add_argument("--one-rank", action="store_true", help="leave out the run on two ranks")
    parser.add_argument("--peer-venv", type=Path, default=Path("build/openvino-venv"))
    options = parser.parse_args()
    loads = [load for load in TARGETS if load.name in options.loads]

    python = peer.install(options.peer_venv)
    config = ServeConfig(model=options.model)
    folder = fetch_metadata(config)
    fetch_weights(config, folder, print)
    shape, limits = Shape.read(folder), machine.measure_limits()
    print(f"{options.model} in bfloat16 on {machine.describe()}")
    print(f"Limits: {limits.bytes_per_second / 1e9:.1f} GB/s, {limits.flops / 1e9:.0f} GFLOP/s")

    work = loads, shape, options.repeats
    ours = time_kvmesh(options.model, 1, *work)
    theirs = time_peer(python, folder, *work)
    two_ranks = {} if options.one_rank else time_kvmesh(options.model, 2, *work)
    report(ours, theirs, two_ranks, shape, limits)


if __name__ == "__main__":
    main()
