"""A pipeline whose stages divide the cores, beside one rank that has them all.

    python -m benchmarks.stages [--model NAME] [--stages 2] [--rounds 5]

Both servers stay up, and take turns on the same prompts.
"""

import argparse
from statistics import median

from benchmarks.cpu import machine
from benchmarks.cpu.loads import WARM_UP, Shape
from benchmarks.cpu.serving import serving
from benchmarks.cpu_peers import LOADS
from benchmarks.spread import spread
from kvmesh.cluster.config.model import DEFAULT_MODEL
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.model_files.checkpoint import fetch_metadata


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Llama checkpoint")
    parser.add_argument("--stages", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    names = [load.name for load in LOADS]
    parser.add_argument("--loads", nargs="+", default=["batch", "prefill"], choices=names)
    options = parser.parse_args()
    vocab_size = Shape.read(fetch_metadata(ServeConfig(model=options.model))).vocab_size
    print(f"{options.model} on {machine.describe()}\n")
    print("| Load | One rank, s | The pipeline, s | Its speed |\n" + "|---" * 4 + "|", flush=True)

    with serving(options.model) as one, serving(options.model, stages=options.stages) as pipeline:
        for server in (one, pipeline):
            server.generate(WARM_UP.prompts(vocab_size, 0), WARM_UP.output)
        for load in (load for load in LOADS if load.name in options.loads):
            rounds = [
                [s.generate(load.prompts(vocab_size, run), load.output)[0] for s in (one, pipeline)]
                for run in range(options.rounds)
            ]
            whole, staged = zip(*rounds, strict=True)
            cells = spread(whole, 2), spread(staged, 2), f"{median(whole) / median(staged):.0%}"
            print(f"| `{load.name}` |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
