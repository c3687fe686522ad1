"""What Ray Serve and the gateway cost, with a fake engine at 10 ms a step.

`start` is the exception: it times `kvmesh serve` with the default model, up to its first answer.
CPU time is summed over every process of the cluster; the client's is left out. HAProxy mode listens
on every interface, so run that one in a network namespace or behind a firewall.

    python -m benchmarks.overhead --mode start
    python -m benchmarks.overhead --mode local
    python -m benchmarks.overhead --mode proxy
    unshare -rn sh -c 'ip link set lo up && python -m benchmarks.overhead --mode haproxy'
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import logging
import os
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import httpx
import psutil

import kvmesh
from benchmarks.plain import NO_DRAFTS
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.local.ports import free_port
from kvmesh.local.private_ray import prepare_environment, private_ray, short_temp_folder
from kvmesh.local.reaper import reaped
from kvmesh.serve.shared_port import SharedPort

HAPROXY_MODE = {
    "RAY_SERVE_ENABLE_HA_PROXY": "1",
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "1",
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
}


class Stream(asyncio.Protocol):
    """Notes when each token arrives. An HTTP library would cost more than the server under test."""

    def __init__(self, tokens: int) -> None:
        body = json.dumps({"prompt": [*range(100, 228)], "max_tokens": tokens, "stream": True})
        head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json"
        self.request = f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        self.received = bytearray()
        self.arrivals: list[float] = []
        self.done = asyncio.Event()
        self.sent = 0.0

    def data_received(self, data: bytes) -> None:
        self.received += data
        if b" the" in data:
            self.arrivals.append(time.perf_counter())
        if self.received.endswith(b"\r\n0\r\n\r\n") or not self.received.startswith(
            b"HTTP/1.1 200"
        ):
            self.done.set()

    def connection_lost(self, error: Exception | None) -> None:
        self.done.set()


async def stream(port: int, tokens: int) -> Stream:
    loop = asyncio.get_running_loop()
    transport, reply = await loop.create_connection(lambda: Stream(tokens), "127.0.0.1", port)
    reply.sent = time.perf_counter()
    transport.write(reply.request)
    await reply.done.wait()
    transport.close()
    if reply.received.count(b" the") != tokens:
        raise RuntimeError(f"a stream was cut short: {bytes(reply.received[-300:])!r}")
    return reply


def cpu_seconds() -> float:
    return sum(
        sum(process.cpu_times()[:2]) for process in psutil.Process().children(recursive=True)
    )


async def measure(port: int, step: float, tokens: int) -> dict[str, float]:
    await asyncio.gather(*(stream(port, 20) for _ in range(32)))
    before = cpu_seconds()
    await asyncio.sleep(5)
    figures = {"idle, % of a core": 100 * (cpu_seconds() - before) / 5}

    lone = [await stream(port, 1) for _ in range(50)]
    delay = statistics.median(reply.arrivals[0] - reply.sent - step for reply in lone)
    figures["a lone request's first token, ms late"] = 1000 * delay

    for count in (32, 256):
        before, started = cpu_seconds(), time.perf_counter()
        replies = await asyncio.gather(*(stream(port, tokens) for _ in range(count)))
        wall, cpu = time.perf_counter() - started, cpu_seconds() - before
        gaps = [b - a for reply in replies for a, b in itertools.pairwise(reply.arrivals)]
        last_begun = max(reply.arrivals[0] for reply in replies) - started
        figures |= {
            f"{count} streams, the last one's first token, ms": 1000 * last_begun,
            f"{count} streams, µs of CPU a token": 1e6 * cpu / (count * tokens),
            f"{count} streams, 99% of gaps, ms": 1000 * statistics.quantiles(gaps, n=100)[-1],
            f"{count} streams, % of the engine's rate": 100 * tokens * step / wall,
        }
    return figures


def time_start() -> dict[str, float]:
    started = time.perf_counter()
    with kvmesh.local_cluster(speculative_config=NO_DRAFTS) as cluster:
        body = {"prompt": "Hello", "max_tokens": 1}
        httpx.post(f"{cluster.url}/v1/completions", json=body, trust_env=False).raise_for_status()
        return {"to the first answer, s": time.perf_counter() - started}


@contextlib.contextmanager
def fake_cluster(mode: str) -> Iterator[int]:
    folder, port = short_temp_folder(), free_port()
    prepare_environment()
    os.environ |= HAPROXY_MODE if mode == "haproxy" else {}
    os.environ |= {"PYTHONPATH": str(Path(__file__).parents[1]), "RAY_LOG_TO_DRIVER": "0"}
    with reaped(folder) as mark:
        os.environ |= mark
        with private_ray(folder, use_gpus=False):
            from ray import serve

            from benchmarks.fake_engine import FakeGroup
            from kvmesh.serve.app import bind
            from kvmesh.serve.resources import Capacity

            logging.getLogger("ray.serve").setLevel(logging.ERROR)
            port_at = None
            if mode == "local":
                shared = SharedPort("127.0.0.1", port)
                shared.offer(folder)
                port_at = shared.offered_at
            serve.start(
                proxy_location="Disabled" if port_at else "HeadOnly",
                http_options={"port": port},
                logging_config={"enable_access_log": False},
            )
            serve.run(bind(ServeConfig(), Capacity.of_cluster(), port_at, FakeGroup))
            time.sleep(3)  # for the proxy's routes, and the gateway's link to the group
            yield port


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mode", choices=["start", "local", "proxy", "haproxy"], default="local")
    parser.add_argument("--repeats", type=int, default=3, choices=range(1, 100), metavar="N")
    parser.add_argument("--tokens", type=int, default=1000, help="in each stream")
    options = parser.parse_args()
    repeats = range(options.repeats)
    if options.mode == "start":
        runs = [time_start() for _ in repeats]
    else:
        with fake_cluster(options.mode) as port:
            from benchmarks.fake_engine import STEP_SECONDS

            runs = [asyncio.run(measure(port, STEP_SECONDS, options.tokens)) for _ in repeats]
    for name in runs[0]:
        values = [run[name] for run in runs]
        print(f"{name}: {statistics.median(values):.1f} ({min(values):.1f} to {max(values):.1f})")


if __name__ == "__main__":
    main()
