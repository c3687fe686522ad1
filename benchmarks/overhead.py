"""What Ray Serve and the gateway cost, with a fake engine at 10 ms a step.

CPU time is summed over every process of the cluster; the client's is left out. HAProxy mode listens
on every interface, so run that one in a network namespace or behind a firewall.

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

import psutil

from cluster.config import ServeConfig
from kvmesh.local import free_port
from kvmesh.private_ray import prepare_environment, private_ray, short_temp_folder
from kvmesh.reaper import reaped
from kvmesh.shared_port import SharedPort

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


async def measure(port: int, step: float, tokens: int) -> None:
    await asyncio.gather(*(stream(port, 20) for _ in range(32)))
    before = cpu_seconds()
    await asyncio.sleep(5)
    print(f"idle: {(cpu_seconds() - before) / 5:.3f} of a core")

    lone = [await stream(port, 1) for _ in range(50)]
    delay = statistics.median(reply.arrivals[0] - reply.sent - step for reply in lone)
    print(f"a lone request's first token: {1000 * delay:.1f} ms late at the median")

    for count in (32, 256):
        before, started = cpu_seconds(), time.perf_counter()
        replies = await asyncio.gather(*(stream(port, tokens) for _ in range(count)))
        wall, cpu = time.perf_counter() - started, cpu_seconds() - before
        gaps = [b - a for reply in replies for a, b in itertools.pairwise(reply.arrivals)]
        print(
            f"{count} streams: {1e6 * cpu / (count * tokens):.0f} µs of CPU a token, "
            f"99% of gaps under {1000 * statistics.quantiles(gaps, n=100)[-1]:.1f} ms, "
            f"{tokens * step / wall:.0%} of the engine's rate"
        )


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
            from kvmesh.app import bind
            from kvmesh.capacity import Capacity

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
    parser.add_argument("--mode", choices=["local", "proxy", "haproxy"], default="local")
    parser.add_argument("--tokens", type=int, default=1000, help="in each stream")
    options = parser.parse_args()
    with fake_cluster(options.mode) as port:
        from benchmarks.fake_engine import STEP_SECONDS

        asyncio.run(measure(port, STEP_SECONDS, options.tokens))


if __name__ == "__main__":
    main()
