"""Speculative decoding beside plain decoding, and beside OpenVINO GenAI's prompt lookup.

    python -m benchmarks.speculation [--loads edit agent ...] [--arms ngram openvino ...]

All is greedy and in bfloat16. In each round of a load the servers take turns on the same requests.
Without --arms, each load gets the methods that it is meant for, and OpenVINO.
"""

import argparse
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.cpu import machine
from benchmarks.cpu.peers import OPENVINO
from benchmarks.speculation import ours, theirs
from benchmarks.speculation.loads import LOADS, Load
from benchmarks.speculation.outcome import Outcome
from benchmarks.speculation.report import Row, print_table
from kvmesh.cluster.config.model import DEFAULT_MODEL
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.model_files.checkpoint import fetch_metadata, fetch_weights

_METHODS = ("ngram", "suffix", "draft_model")
_PEER = "openvino"
_TRIAL_ROUND = -1  # in which OpenVINO's settings are chosen
_TRIAL_OUTPUT = 128


def contest(
    load: Load, plain_url: str, url: str, arms: Sequence[str], peer: theirs.OpenVino | None, n: int
) -> list[Row]:
    """`n` rounds. The order of kvmesh's arms is reversed in every other one."""
    plain: list[Outcome] = []
    rows = [Row(load, f"`{arm}`", plain) for arm in arms]
    turns: list[tuple[str, list[Outcome], Callable[[int], Outcome]]] = [
        ("plain", plain, partial(ours.measure, plain_url, load, "plain")),
        *(
            (arm, row.rounds, partial(ours.measure, url, load, arm))
            for arm, row in zip(arms, rows, strict=True)
        ),
    ]
    last = []
    if peer is not None:
        output = load.talks(0)[0].output
        trial = ours.measure(plain_url, load.shortened(_TRIAL_OUTPUT), "plain", _TRIAL_ROUND)
        lookup = peer.best_lookup(trial, min(output, _TRIAL_OUTPUT))
        rows.append(Row(load, "OpenVINO, {} tokens after {}-grams".format(*lookup), plain))
        last = [(_PEER, rows[-1].rounds, lambda run: peer.measure(plain[run], output, lookup))]
    for run in range(n):
        for name, outcomes, measure in (*(reversed(turns) if run % 2 else turns), *last):
            outcomes.append(done := measure(run))
            print(f"{load.name}, {name}: {done.seconds:.2f} s, {done.rate:.1f} tok/s", flush=True)
    return rows


def parse_options() -> argparse.Namespace:
    names = [load.name for load in LOADS]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft-model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 100), metavar="N")
    parser.add_argument("--loads", nargs="+", default=names, choices=names)
    parser.add_argument("--arms", nargs="+", choices=[*_METHODS, "prediction", _PEER])
    parser.add_argument("--tokens", type=int, metavar="N", help="num_speculative_tokens")
    parser.add_argument("--peers", type=Path, default=Path("build/peers"), metavar="FOLDER")
    options = parser.parse_args()
    if options.arms == [_PEER]:
        parser.error("--arms needs one of kvmesh's methods too")
    return options


def main() -> None:
    options = parse_options()
    loads = [load for load in LOADS if load.name in options.loads]
    wanted = {load.name: list(options.arms or load.arms) for load in loads}
    config = ServeConfig(model=options.model)
    fetch_weights(config, folder := fetch_metadata(config), print)
    print(f"{options.model} on {machine.describe()}", flush=True)
    rows = []
    with ExitStack() as stack:
        peer = None
        if any(_PEER in arms for arms in wanted.values()):
            OPENVINO.install(options.peers)
            peer = stack.enter_context(theirs.running(folder, options.peers))
        plain_url = stack.enter_context(ours.serving(options.model, {"num_speculative_tokens": 0}))
        for method in _METHODS:
            served = {method, "prediction"} if method == "ngram" else {method}
            if not (due := [load for load in loads if served.intersection(wanted[load.name])]):
                continue
            speculative = {"method": method, "num_speculative_tokens": options.tokens}
            speculative["model"] = options.draft_model if method == "draft_model" else None
            with ours.serving(options.model, speculative) as url:
                for load in due:
                    left = wanted[load.name]
                    arms, rival = [a for a in left if a in served], peer if _PEER in left else None
                    wanted[load.name] = [arm for arm in left if arm != _PEER]
                    rows += contest(load, plain_url, url, arms, rival, options.rounds)
    print_table(sorted(rows, key=lambda row: loads.index(row.load)))


if __name__ == "__main__":
    main()
