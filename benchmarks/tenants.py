"""A light tenant's first tokens and hits, while another sends ten times the cluster's capacity.

The light tenant asks about a few documents, which it has asked about before. The other sends
prompts that never come again. The peer is the same run with one key for both.

    python -m benchmarks.tenants --seconds 60
"""

import argparse
import asyncio
import json
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp

import kvmesh
from benchmarks.plain import NO_DRAFTS
from kvmesh.cluster.config.model import DEFAULT_MODEL

BATCH, POOL = 16, 8192
DOCUMENTS, DOCUMENT, QUESTION, ANSWER, PAUSE = 4, 384, 64, 16, 1.5
FLOOD_PROMPT, FLOOD_OUTPUT = 256, (16, 48)
RANDOM = random.Random(0)


def new_tokens(count: int) -> list[int]:
    return RANDOM.choices(range(100, 40_000), k=count)


@dataclass
class Tally:
    statuses: Counter[int] = field(default_factory=Counter)
    first_tokens: list[float] = field(default_factory=list)
    cached: int = 0

    @property
    def median(self) -> float:
        return statistics.median(self.first_tokens or [float("inf")])

    @property
    def hits(self) -> float:
        """Of all that were asked for: a refusal has none."""
        return self.cached / (DOCUMENT * self.statuses.total())


async def ask(
    session: aiohttp.ClientSession, key: str, prompt: list[int], output: int, tally: Tally
) -> None:
    body = {"prompt": prompt, "max_tokens": output, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    began, first = time.monotonic(), None
    async with session.post("/v1/completions", json=body, headers={"x-api-key": key}) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                first, last = first or time.monotonic(), line
    tally.statuses[response.status] += 1
    if first is not None:
        tally.first_tokens.append(first - began)
        cached = json.loads(last[6:])["usage"]["prompt_tokens_details"]["cached_tokens"]
        tally.cached += min(cached, DOCUMENT)


class Traffic:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._documents = [new_tokens(DOCUMENT) for _ in range(DOCUMENTS)]

    async def warm(self, key: str) -> None:
        for document in self._documents:
            await ask(self._session, key, document + new_tokens(QUESTION), ANSWER, Tally())

    async def light(self, key: str, seconds: float) -> Tally:
        tally, end = Tally(), time.monotonic() + seconds
        while time.monotonic() < end:
            prompt = RANDOM.choice(self._documents) + new_tokens(QUESTION)
            await ask(self._session, key, prompt, ANSWER, tally)
            await asyncio.sleep(RANDOM.expovariate(1 / PAUSE))
        return tally

    async def capacity(self, seconds: float) -> float:
        """Requests a second, for as many users as a batch holds."""
        tally, began = Tally(), time.monotonic()

        async def user() -> None:
            while time.monotonic() < began + seconds:
                await self._one_off(tally)
                await asyncio.sleep(0.1)

        await asyncio.gather(*(user() for _ in range(BATCH)))
        return tally.statuses[200] / (time.monotonic() - began)

    async def beside_flood(self, key: str, rate: float, seconds: float) -> tuple[Tally, float]:
        """Also gives the flood's requests a second that were answered."""

        async def later() -> Tally:
            await asyncio.sleep(seconds / 6)
            return await self.light(key, seconds)

        await self.warm(key)
        flood, began = Tally(), time.monotonic()
        async with asyncio.TaskGroup() as tasks:
            light, due = tasks.create_task(later()), began
            while not light.done():
                tasks.create_task(self._one_off(flood))
                due += RANDOM.expovariate(rate)
                await asyncio.sleep(due - time.monotonic())
            served = flood.statuses[200] / (time.monotonic() - began)
        return light.result(), served

    async def _one_off(self, tally: Tally) -> None:
        output = RANDOM.randint(*FLOOD_OUTPUT)
        await ask(self._session, "heavy", new_tokens(FLOOD_PROMPT), output, tally)


def describe(name: str, tally: Tally, idle: Tally) -> None:
    print(
        f"{name}: {tally.statuses[429]} of {tally.statuses.total()} refused, "
        f"{tally.hits:.0%} hits, first token {1000 * tally.median:.0f} ms "
        f"({tally.median / idle.median:.1f}x)"
    )


async def measure(url: str, seconds: float) -> bool:
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=900)
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as session:
        traffic = Traffic(session)
        capacity = await traffic.capacity(seconds / 2)
        print(f"capacity: {capacity:.2f} requests/s")
        await traffic.warm("light")
        describe("idle", idle := await traffic.light("light", seconds / 2), idle)
        found = {}
        for key, name in (("light", "as its own tenant"), ("heavy", "with the flood's key")):
            found[key], served = await traffic.beside_flood(key, 10 * capacity, seconds)
            describe(name, found[key], idle)
            print(f"  the flood got {served:.2f} requests/s")
    fair = found["light"]
    return set(fair.statuses) == {200} and fair.hits >= 0.9 and fair.median <= 3 * idle.median


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--seconds", type=float, default=60, help="of each flood")
    options = parser.parse_args()
    settings = {"max_num_seqs": BATCH, "kv_cache_tokens": POOL, "speculative_config": NO_DRAFTS}
    settings["first_token_ms"] = 2000  # a CPU's default would let the flood queue for minutes
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "tenants.yaml")
        file.write_text(json.dumps([{"name": n, "api_keys": [n]} for n in ("light", "heavy")]))
        with kvmesh.local_cluster(options.model, tenants=str(file), **settings) as cluster:
            passed = asyncio.run(measure(cluster.url, options.seconds))
    print("passed" if passed else "FAILED")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
