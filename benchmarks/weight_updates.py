"""How long new weights take to reach a request: by an update, and by a restart.

    python -m benchmarks.weight_updates [--rounds 5]

Each time runs from when the weights are ready, in a folder or in the trainer's memory, until a
request has been answered with them. The model is served in float32.
"""

import argparse
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
from safetensors.torch import load_file, save_file

import kvmesh
from kvmesh.cluster.config.model import DEFAULT_MODEL
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.model_files.checkpoint import fetch_metadata, fetch_weights

SETTINGS = {"dtype": "float32", "kv_cache_tokens": 4096, "served_model_name": "policy"}


def measure(base: Path, folder: Path, ranks: int, rounds: int) -> dict[str, list[float]]:
    tensors = {name: each.float() for name, each in load_file(base / "model.safetensors").items()}
    seconds: dict[str, list[float]] = defaultdict(list)
    versions = set()

    def post(path: str, **body: object) -> dict:
        return httpx.post(url + path, json=body, timeout=600).raise_for_status().json()

    def train(save: bool) -> None:
        tensors["model.norm.weight"] *= 1.01
        if save:
            save_file(tensors, folder / "model.safetensors")

    @contextmanager
    def timed(name: str, is_new: bool = True) -> Iterator[None]:
        began = time.perf_counter()
        yield
        version = post("/v1/completions", prompt="Hello", max_tokens=1)["system_fingerprint"]
        seconds[name].append(time.perf_counter() - began)
        assert (version not in versions) is is_new
        versions.add(version)

    with ExitStack() as server:
        for _ in range(3):
            server.close()
            train(save=True)
            with timed("start"):
                cluster = kvmesh.local_cluster(folder, tensor_parallel_size=ranks, **SETTINGS)
                url = server.enter_context(cluster).url
        sender = server.enter_context(kvmesh.WeightSender(url))
        for _ in range(rounds):
            train(save=True)
            with timed("from a folder"):
                post("/update_weights_from_disk", model_path=str(folder))
            train(save=False)
            with timed("from a trainer"):
                sender.send(tensors.items())
            with timed("sleep and wake", is_new=False):
                post("/sleep")
                post("/wake_up")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=DEFAULT_MODEL, help="with its weights in one file")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    options = parser.parse_args()
    config = ServeConfig(model=options.model)
    fetch_weights(config, base := fetch_metadata(config), print)
    with tempfile.TemporaryDirectory() as parent:
        folder = shutil.copytree(base, Path(parent, "policy"))
        for ranks in options.ranks:
            seconds = measure(base, folder, ranks, options.rounds)
            start = statistics.median(seconds["start"])
            for name, each in seconds.items():
                median = statistics.median(each)
                spread = f"{min(each):.2f} to {max(each):.2f}"
                print(f"{ranks} rank(s), {name}: {median:.2f} s ({spread}), {median / start:.0%}")


if __name__ == "__main__":
    main()
