"""Throughput at ten times capacity, beside the peak of the same server.

The peak is the best of two closed loops. Then requests arrive at ten times that rate, whether or
not earlier ones have ended. Each must get an answer or a 429.

    python -m benchmarks.overload --seconds 60
"""

import argparse
import asyncio
import random
import statistics
import sys
import time
from collections import Counter

import aiohttp

import kvmesh
from benchmarks.plain import NO_DRAFTS
from kvmesh.cluster.config.model import DEFAULT_MODEL

BATCH = 16
PROMPT_TOKENS = 128
OUTPUT_TOKENS = (64, 192)  # varied, so that requests do not end in waves
WARM_UP_SHARE = 0.25


class Traffic:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self.outcomes: Counter[str] = Counter()
        self.refusal_seconds: list[float] = []
        self._session = session
        self._chance = random.Random(0)

    async def request(self) -> None:
        body = {
            "prompt": self._chance.choices(range(100, 40_000), k=PROMPT_TOKENS),
            "max_tokens": self._chance.randint(*OUTPUT_TOKENS),
            "temperature": 0,
            "ignore_eos": True,
        }
        started = time.monotonic()
        try:
            async with self._session.post("/v1/completions", json=body) as response:
                reply = await response.json()
        except (aiohttp.ClientError, TimeoutError) as error:
            self.outcomes[repr(error)] += 1
            return
        if response.status == 429 and "retry-after" in response.headers:
            self.outcomes["429"] += 1
            self.refusal_seconds.append(time.monotonic() - started)
        elif response.status == 200 and reply["usage"]["completion_tokens"] == body["max_tokens"]:
            self.outcomes["answered"] += 1
        else:
            self.outcomes[f"bad reply ({response.status})"] += 1

    async def closed_loop(self, users: int, seconds: float) -> float:
        async def user() -> None:
            while not meter.done():
                await self.request()

        meter = asyncio.create_task(self._tokens_a_second(seconds))
        await asyncio.gather(*(user() for _ in range(users)))
        return await meter

    async def open_loop(self, rate: float, seconds: float) -> float:
        meter, due = asyncio.create_task(self._tokens_a_second(seconds)), time.monotonic()
        # Not until the meter ends: its own requests wait behind a backlog that this load feeds.
        end = due + seconds * (1 + WARM_UP_SHARE)
        async with asyncio.TaskGroup() as requests:
            while due < end:
                requests.create_task(self.request())
                due += self._chance.expovariate(rate)
                await asyncio.sleep(due - time.monotonic())
        return await meter

    async def _tokens_a_second(self, seconds: float) -> float:
        await asyncio.sleep(seconds * WARM_UP_SHARE)
        before, started = await self._generated(), time.monotonic()
        await asyncio.sleep(seconds)
        return (await self._generated() - before) / (time.monotonic() - started)

    async def _generated(self) -> float:
        async with self._session.get("/metrics") as response:
            lines = (await response.text()).splitlines()
        return sum(float(line.split()[-1]) for line in lines if "decode_tokens_total{" in line)


async def measure(url: str, seconds: float) -> bool:
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=900)
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as session:
        traffic = Traffic(session)
        peak = max([await traffic.closed_loop(users, seconds) for users in (BATCH, 2 * BATCH)])
        capacity = peak / statistics.mean(OUTPUT_TOKENS)
        print(f"peak: {peak:.0f} tokens/s, {capacity:.2f} requests/s")
        traffic.outcomes.clear()
        overloaded = await traffic.open_loop(10 * capacity, seconds)
    print(f"at ten times that: {overloaded:.0f} tokens/s, {overloaded / peak:.0%} of the peak")
    print("requests:", dict(traffic.outcomes))
    if traffic.refusal_seconds:
        print(f"median time to a 429: {1000 * statistics.median(traffic.refusal_seconds):.0f} ms")
    return set(traffic.outcomes) == {"answered", "429"} and overloaded >= 0.9 * peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--seconds", type=float, default=60, help="of each of the three loads")
    options = parser.parse_args()
    settings = {"max_num_seqs": BATCH, "max_waiting": 2 * BATCH, "log_level": "warning"}
    with kvmesh.local_cluster(options.model, speculative_config=NO_DRAFTS, **settings) as cluster:
        passed = asyncio.run(measure(cluster.url, options.seconds))
    print("passed" if passed else "FAILED")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
