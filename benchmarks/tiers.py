"""The time to the first token of a 4,000-token prompt: computed, or found on the host, on disk or
on a peer. Each is measured over HTTP, against computing on the same server in the same run.

    python -m benchmarks.tiers [--model MODEL] [--tokens 4000] [--repeats 3]
"""

import argparse
import os
import random
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

import kvmesh
from kvmesh.cluster.config.model import DEFAULT_MODEL

_QUESTION = 8  # fresh tokens after the cached ones, as a follow-up has


class Server:
    def __init__(self, http: httpx.Client) -> None:
        self.http = http
        self._random = random.Random()

    def tokens(self, count: int) -> list[int]:
        return self._random.choices(range(1000, 30_000), k=count)

    def first_token(self, prompt: list[int]) -> float:
        body = {"prompt": prompt + self.tokens(_QUESTION), "max_tokens": 1, "temperature": 0}
        started = time.perf_counter()
        self.http.post("/v1/completions", json=body).raise_for_status()
        return time.perf_counter() - started

    def hit(self, prompt: list[int], tier: str) -> float:
        """Times a request, and checks that nearly all of it really came from that tier."""
        before = self._hit_tokens(tier)
        seconds = self.first_token(prompt)
        if (found := self._hit_tokens(tier) - before) < 0.9 * len(prompt):
            raise RuntimeError(f"only {found:.0f} of {len(prompt)} tokens came from the {tier}")
        return seconds

    def _hit_tokens(self, tier: str) -> float:
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.http.get("/metrics").text)
            for sample in family.samples
            if sample.name == "kvmesh_prefix_cache_hit_tokens_total"
            and sample.labels["tier"] == tier
        )


@contextmanager
def serving(model: str, **settings: Any) -> Iterator[Server]:
    with (
        kvmesh.local_cluster(model, **settings) as cluster,
        httpx.Client(base_url=cluster.url, timeout=600, trust_env=False) as http,
    ):
        server = Server(http)
        for _ in range(2):
            server.first_token(server.tokens(128))
        yield server


def forget_pages(folder: Path) -> None:
    """Have the operating system read the files from the disk again, not from its memory."""
    for path in folder.rglob("*.blocks"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def host_and_disk(model: str, length: int, repeats: int) -> None:
    """The device holds one prompt, so each hit also moves another prompt out to the host."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {"kv_cache_tokens": length + 192, "disk_cache": folder}
        with serving(model, host_cache="4GB", **settings) as server:
            prompts = [server.tokens(length) for _ in range(max(2, repeats))]
            computed = [server.first_token(prompt) for prompt in prompts]
            report("host", computed, [server.hit(prompt, "host") for prompt in prompts])
        forget_pages(Path(folder))
        with serving(model, **settings) as server:
            report("disk, restarted", computed, [server.hit(prompt, "disk") for prompt in prompts])


def peer(model: str, length: int, repeats: int) -> None:
    """The holder is busy with a long prefill, so the request goes to the other group."""
    computed, pulled = [], []
    with serving(model, replicas=2) as server:
        for _ in range(repeats):
            computed.append(server.first_token(prompt := server.tokens(length)))
            body = {"prompt": prompt + server.tokens(length), "max_tokens": 1, "stream": True}
            with server.http.stream("POST", "/v1/completions", json=body):
                time.sleep(0.5)
                pulled.append(server.hit(prompt, "peer"))
            while any(g["running"] for g in server.http.get("/admin/cluster").json()["groups"]):
                time.sleep(0.2)
    report("busy peer", computed, pulled)


def report(source: str, computed: list[float], found: list[float]) -> None:
    def figure(seconds: list[float]) -> str:
        return f"{median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"

    gain = median(computed) / median(found)
    print(
        f"{source:16} {figure(found)}, computed {figure(computed)}: {gain:.0f}× sooner", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    host_and_disk(options.model, options.tokens, options.repeats)
    peer(options.model, options.tokens, options.repeats)


if __name__ == "__main__":
    main()
