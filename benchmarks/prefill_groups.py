"""One prefill and one decode group, beside two plain groups: gaps between tokens, and first tokens.

Every group has one core. Both servers run throughout and take turns. In a turn, steady streams
decode while long prompts arrive, at the same moments for both. The rate is a share of what the
prefill group can do beside those streams, so both set-ups sustain it.

    python -m benchmarks.prefill_groups
"""

import argparse
import asyncio
import random
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import pairwise

import aiohttp
from numpy import percentile

import kvmesh
from benchmarks.plain import NO_DRAFTS
from kvmesh.cluster.config.model import DEFAULT_MODEL

PLAIN, SPLIT = "2 plain groups", "1 prefill + 1 decode"
SETUPS = {PLAIN: {"replicas": 2}, SPLIT: {"replicas": 1, "prefill_replicas": 1}}
GAP_GOAL, FIRST_TOKEN_GOAL = 3.0, 1.5
STREAM_PROMPT, STREAM_OUTPUT = 32, 400  # a stream that ends is replaced, so contexts stay alike
LONG_OUTPUT = 8
JITTER = 0.25  # of the time between two long prompts, either way


@dataclass
class Reply:
    sent: float = field(default_factory=time.perf_counter)
    tokens: list[float] = field(default_factory=list)  # when each came
    handed_over: bool = False

    @property
    def first_token(self) -> float:
        return self.tokens[0] - self.sent


@dataclass
class Findings:
    gaps: list[float] = field(default_factory=list)
    long: list[Reply] = field(default_factory=list)
    backlogs: list[float] = field(default_factory=list)  # each turn's last first-token time


class Traffic:
    def __init__(
        self, session: aiohttp.ClientSession, options: argparse.Namespace, seed: int = 0
    ) -> None:
        self.findings = Findings()
        self._session = session
        self._options = options
        self._words = random.Random(seed)

    async def request(self, reply: Reply, prompt_tokens: int, output_tokens: int) -> Reply:
        body = {
            "prompt": self._words.choices(range(100, 40_000), k=prompt_tokens),
            "max_tokens": output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "logprobs": 0,  # so that a token with no text has an event too
        }
        async with self._session.post("/v1/completions", json=body) as response:
            response.raise_for_status()
            reply.handed_over = "x-kvmesh-prefill-group" in response.headers
            async for line in response.content:
                if line.startswith(b'data: {"error"'):
                    raise RuntimeError(line.decode())
                if line.startswith(b"data: {"):
                    reply.tokens.append(time.perf_counter())
        return reply

    async def long_prompt(self, delay: float = 0.0) -> Reply:
        await asyncio.sleep(delay)
        return await self.request(Reply(), self._options.prompt_tokens, LONG_OUTPUT)

    async def turn(self, arrivals: list[float]) -> None:
        replies: list[Reply] = []

        async def stream(output_tokens: int) -> None:
            while True:
                replies.append(reply := Reply())
                await self.request(reply, STREAM_PROMPT, output_tokens)
                output_tokens = STREAM_OUTPUT

        count = self._options.streams
        async with asyncio.TaskGroup() as tasks:
            lengths = [STREAM_OUTPUT * (count + n) // (2 * count) for n in range(count)]
            streams = [tasks.create_task(stream(length)) for length in lengths]
            while len(replies) < count or not all(reply.tokens for reply in replies):
                await asyncio.sleep(0.05)
            began = time.perf_counter()
            long = await asyncio.gather(*map(self.long_prompt, arrivals))
            for task in streams:
                task.cancel()
        for reply in (*replies, *long):
            self.findings.gaps += [b - a for a, b in pairwise(reply.tokens) if a >= began]
        self.findings.long += long
        self.findings.backlogs.append(long[-1].first_token)


async def measure(urls: dict[str, str], options: argparse.Namespace) -> dict[str, Findings]:
    timeout = aiohttp.ClientTimeout(total=300)
    async with (
        aiohttp.ClientSession(urls[PLAIN], timeout=timeout) as plain,
        aiohttp.ClientSession(urls[SPLIT], timeout=timeout) as split,
    ):
        traffic = {PLAIN: Traffic(plain, options), SPLIT: Traffic(split, options)}
        for each in traffic.values():  # every group's first steps are slow
            await asyncio.gather(each.long_prompt(), each.long_prompt())
        trial = Traffic(split, options, seed=1)
        await trial.turn([0.0])
        alone = trial.findings.long[0].first_token
        interval = alone / options.load
        print(
            f"{options.streams} streams. A prompt of {options.prompt_tokens} tokens takes "
            f"{alone:.2f} s, and one arrives every {interval:.2f} s."
        )
        chance, count = random.Random(1), max(1, int(options.seconds / interval))
        for turn in range(options.turns):
            arrivals = [
                interval * (n + JITTER + chance.uniform(-JITTER, JITTER)) for n in range(count)
            ]
            for name in list(traffic)[:: -1 if turn % 2 else 1]:
                await traffic[name].turn(arrivals)
    return {name: each.findings for name, each in traffic.items()}


def report(findings: dict[str, Findings]) -> bool:
    print(f"{'':22}{'gap p50':>9}{'p99':>9}{'p99.9':>9}{'first p50':>11}{'last':>8}  handed over")
    gap, first = {}, {}
    for name, found in findings.items():
        usual, gap[name], rare = 1000 * percentile(found.gaps, [50, 99, 99.9])
        first[name] = percentile([reply.first_token for reply in found.long], 50)
        handed = sum(reply.handed_over for reply in found.long)
        print(
            f"{name:22}{usual:6.0f} ms{gap[name]:6.0f} ms{rare:6.0f} ms{first[name]:9.2f} s"
            f"{max(found.backlogs):6.2f} s  {handed} of {len(found.long)}"
        )
    shorter, later = gap[PLAIN] / gap[SPLIT], first[SPLIT] / first[PLAIN]
    print("`last` is the slowest first token of a turn's last prompt; a growing queue shows there.")
    print(f"The 99th percentile gap is {shorter:.1f}x shorter (goal: at least {GAP_GOAL:g}).")
    print(
        f"The median first token takes {later:.2f}x as long (goal: at most {FIRST_TOKEN_GOAL:g})."
    )
    return bool(shorter >= GAP_GOAL and later <= FIRST_TOKEN_GOAL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--prompt-tokens", type=int, default=1024)
    parser.add_argument("--step-tokens", type=int, default=512, help="max_num_batched_tokens")
    parser.add_argument("--load", type=float, default=0.7, help="the share of one group's prefill")
    parser.add_argument("--seconds", type=float, default=30, help="of each turn")
    parser.add_argument("--turns", type=int, default=2, help="of each set-up")
    options = parser.parse_args()
    common = {"cpus_per_rank": 1, "kv_cache_tokens": 32768, "speculative_config": NO_DRAFTS}
    common["max_num_batched_tokens"] = options.step_tokens
    with ExitStack() as servers:
        urls = {
            name: servers.enter_context(
                kvmesh.local_cluster(options.model, log_level="warning", **common, **setup)
            ).url
            for name, setup in SETUPS.items()
        }
        passed = report(asyncio.run(measure(urls, options)))
    print("passed" if passed else "FAILED")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
