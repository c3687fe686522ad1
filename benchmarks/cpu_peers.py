"""kvmesh over HTTP beside OpenVINO GenAI and llama.cpp in process, and beside the machine's limits.

    python -m benchmarks.cpu_peers [--model NAME] [--weights int8 ...] [--loads single batch ...]

Each figure is the wall time until all users finish. The servers take turns, on the same prompts.
The first run installs the peers, each in an environment of its own under build/.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.cpu import machine
from benchmarks.cpu.gguf_file import write_gguf
from benchmarks.cpu.loads import WARM_UP, Limits, Load, Prompts, Shape
from benchmarks.cpu.peers import LLAMA_CPP, OPENVINO, WIDTHS, Peer, Setting
from benchmarks.cpu.serving import serving
from benchmarks.spread import spread
from kvmesh.cluster.config.model import DEFAULT_MODEL
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.model_files.checkpoint import fetch_metadata, fetch_weights

LOADS = (
    Load("single", 1, 0, 128, 128),
    Load("batch", 16, 0, 256, 128),
    Load("prefill", 4, 0, 2048, 1),
    Load("shared", 16, 1536, 64, 64),
)
_GRACE_SECONDS = 3  # a peer is stopped once it has taken this much longer than another
Generate = Callable[[Prompts, int, float | None], float]  # the last is the patience, in seconds


@dataclass(frozen=True, eq=False)
class Entrant:
    name: str
    width: str
    start: Callable[[], AbstractContextManager[Generate]]
    times: dict[Load, list[float]]

    def run(self, shape: Shape, run: int, rivals: Sequence["Entrant"]) -> None:
        """Start it afresh, and add one time to each of its loads, or drop a load that it loses."""
        left = list(self.times)
        while left:
            with self.start() as generate:
                generate(WARM_UP.prompts(shape.vocab_size, 0), WARM_UP.output, None)
                while left and self._time(generate, left.pop(0), shape, run, rivals):
                    pass

    def _time(
        self, generate: Generate, load: Load, shape: Shape, run: int, rivals: Sequence["Entrant"]
    ) -> bool:
        known = [seconds for rival in rivals for seconds in rival.times.get(load, ())]
        patience = min(known) + _GRACE_SECONDS if known else None
        try:
            seconds = generate(load.prompts(shape.vocab_size, run), load.output, patience)
        except TimeoutError:
            del self.times[load]
            print(f"{self.name}, {self.width}, {load.name}: over {patience:.0f} s", flush=True)
            return False
        self.times[load].append(seconds)
        print(f"{self.name}, {self.width}, {load.name}: {seconds:.2f} s", flush=True)
        return True


@contextmanager
def kvmesh_server(model: str, ranks: int, width: str) -> Iterator[Generate]:
    with serving(model, ranks, "auto" if width == "bfloat16" else width) as server:
        yield lambda prompts, output, _: server.generate(prompts, output)[0]


@contextmanager
def peer_server(peer: Peer, home: Path, weights: Path, setting: Setting) -> Iterator[Generate]:
    with peer.running(home, weights, setting) as process:
        yield process.generate


def take_turns(
    ours: Sequence[Entrant], peers: Sequence[Entrant], shape: Shape, rounds: int
) -> Limits:
    """Each round starts every server in turn, so that a slow spell of the machine hits them all.

    After the first round, each load of each width stays only with the peer that was fastest at it.
    Returns the medians of the machine's limits, which are measured as each round begins.
    """
    limits = []
    for run in range(rounds):
        limits.append(astuple(machine.measure_limits()))
        for entrant in sorted([*ours, *peers], key=lambda each: WIDTHS.index(each.width)):
            alike = [each for each in peers if each.width == entrant.width]
            entrant.run(shape, run, alike if entrant in alike and run == 0 else ())
        for width, load in {(each.width, load) for each in peers for load in each.times}:
            rivals = [each for each in peers if each.width == width and load in each.times]
            for slower in sorted(rivals, key=lambda each: each.times[load])[1:]:
                del slower.times[load]
    return Limits(*map(median, zip(*limits, strict=True)))


def report_peers(ours: Sequence[Entrant], peers: Sequence[Entrant]) -> None:
    print("\n| Weights | Load | kvmesh, s | The faster peer, s | Which | Speed over its |")
    print("|---" * 6 + "|")
    for entrant in ours:
        for load, times in entrant.times.items():
            (peer,) = (each for each in peers if each.width == entrant.width and load in each.times)
            cells = [entrant.width, f"`{load.name}`", spread(times, 2), spread(peer.times[load], 2)]
            cells += [peer.name, f"{median(peer.times[load]) / median(times):.2f}×"]
            print("|", " | ".join(cells), "|")


def report_limits(one: Entrant, two: Entrant | None, shape: Shape, limits: Limits) -> None:
    print(f"\nLimits: {limits.bytes_per_second / 1e9:.1f} GB/s, {limits.flops / 1e9:.0f} GFLOP/s\n")
    print("| Load | Floor, s | Share of the limit | Two ranks, s | Their speed |")
    print("|---" * 5 + "|")
    for load, times in one.times.items():
        seconds, floor = median(times), shape.floor(load, limits)
        cells = [f"`{load.name}`", f"{floor:.2f}", f"{floor / seconds:.0%}"]
        split = two.times[load] if two else None
        cells += [spread(split, 2), f"{seconds / median(split):.0%}"] if split else ["not run"] * 2
        print("|", " | ".join(cells), "|")


def main() -> None:
    names = [load.name for load in LOADS]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Llama checkpoint")
    parser.add_argument("--repeats", type=int, default=3, choices=range(1, 100), metavar="N")
    parser.add_argument("--loads", nargs="+", default=names, choices=names)
    parser.add_argument("--weights", nargs="+", default=WIDTHS, choices=WIDTHS)
    parser.add_argument("--one-rank", action="store_true", help="leave out the run on two ranks")
    parser.add_argument("--peers", type=Path, default=Path("build/peers"), metavar="FOLDER")
    options = parser.parse_args()

    def entrant(name: str, width: str, start: Callable[..., object], *arguments: object) -> Entrant:
        times: dict[Load, list[float]] = {load: [] for load in LOADS if load.name in options.loads}
        return Entrant(name, width, partial(start, *arguments), times)

    for peer in OPENVINO, LLAMA_CPP:
        peer.install(options.peers)
    config = ServeConfig(model=options.model)
    folder = fetch_metadata(config)
    fetch_weights(config, folder, print)
    shape = Shape.read(folder)
    print(f"{options.model} on {machine.describe()}", flush=True)

    ours = {w: entrant("kvmesh", w, kvmesh_server, options.model, 1, w) for w in options.weights}
    split = None
    if "bfloat16" in ours and not options.one_rank:
        split = entrant("two ranks", "bfloat16", kvmesh_server, options.model, 2, "bfloat16")
    peers = []
    with tempfile.TemporaryDirectory() as scratch:
        for width in ours:
            weights = Path(scratch, f"{width}.gguf")
            write_gguf(folder, weights, width)
            for peer in LLAMA_CPP, OPENVINO:
                for setting in peer.settings(width):
                    name = f"{peer.name} ({', '.join(setting)})"
                    start = peer_server, peer, options.peers, weights, setting
                    peers.append(entrant(name, width, *start))
        limits = take_turns([*ours.values(), *filter(None, [split])], peers, shape, options.repeats)
    report_peers(list(ours.values()), peers)
    if "bfloat16" in ours:
        report_limits(ours["bfloat16"], split, shape, limits)


if __name__ == "__main__":
    main()
