"""Agents at 80% of a cluster's capacity, while ranks, replicas and nodes are killed and scaled.

Every answer must equal that of an undisturbed run, and nothing may be left over at the end.

    python -m benchmarks.chaos --minutes 60 --seed 1
"""

import argparse
import asyncio
import itertools
import os
import random
import signal
import sys
import time
from collections import Counter

import aiohttp

from benchmarks.chaos.leaks import LONG_LIVED, leaks, memory
from benchmarks.chaos.traffic import Traffic
from tests.support.adapters import peft_adapter
from tests.support.checkpoints import tiny_checkpoint
from tests.support.gateway import scrape
from tests.support.nodes import Nodes, running_nodes
from tests.support.server import Server, running_server, wait_until

LOAD = 0.8
RANKS, NODES, USERS, CONVERSATIONS = 2, 4, 16, 30
FAULTS = ("kill rank", "kill replica", "kill node", "freeze rank", "retire", "add")
ALLOWED_GROWTH = 0.05
FLAGS = f"""--dtype float32 --pipeline-parallel-size {RANKS} --cpus-per-rank 1 --replicas 2
    --max-replicas 3 --prefill-replicas 1 --block-size 16 --kv-cache-tokens 65536 --host-cache 32MB
    --max-num-seqs 16 --health-timeout 15 --served-model-name base"""
# Each must have been at work. A group's counters end with it.
FEATURES = (
    *("handover_tokens", "spec_decode_num_accepted_tokens", "adapter_loads"),
    *("transfers", "evictions", "failovers"),
)


class Chaos:
    def __init__(self, nodes: Nodes, server: Server, traffic: Traffic, seed: int) -> None:
        self.faults: Counter[str] = Counter()
        self.halfway: dict[str, int] = {}  # memory
        self._counted: dict[tuple[str, str], float] = {}
        self._nodes, self._server, self._traffic = nodes, server, traffic
        self._chance = random.Random(seed)

    @property
    def features(self) -> dict[str, int]:
        counted = self._counted.items()
        return {n: int(sum(v for (name, _), v in counted if name == n)) for n in FEATURES}

    def run(self, seconds: float) -> None:
        """One fault at a time: the next comes when the backlog of the last has been worked off."""
        chance, started = self._chance, time.monotonic()
        for fault in itertools.chain.from_iterable(
            chance.sample(FAULTS, len(FAULTS)) for _ in itertools.count()
        ):
            time.sleep(chance.uniform(5, 15))
            wait_until(lambda: self._traffic.under_way <= 2 * USERS, timeout=900)
            self._count()
            if (elapsed := time.monotonic() - started) > seconds:
                return
            if elapsed > seconds / 2 and not self.halfway:
                self.halfway = memory(self._nodes)
            held = sum(memory(self._nodes).values()) / 1e6
            print(
                f"{elapsed:4.0f} s {held:.0f} MB {dict(self._traffic.outcomes)}", fault, flush=True
            )
            self._disturb(fault)
            self.faults[fault] += 1

    def _count(self) -> None:
        for sample in scrape(self._server.url).samples:
            name = sample.name.removeprefix("kvmesh_").removesuffix("_total")
            self._counted[name, str(sample.labels)] = sample.value

    def _disturb(self, fault: str) -> None:
        """And wait until the cluster has mended it."""
        server, groups = self._server, self._server.groups("ready")
        if fault in ("retire", "add"):
            for replicas in (1 if fault == "retire" else 3, 2):
                server.scale(replicas)
                server.wait_for_groups(replicas + 1)
            return
        victim = self._chance.choice(groups)
        rank = self._chance.choice(victim["ranks"])
        if fault == "kill node":
            self._nodes.kill_node(rank["node"])
            self._nodes.add_node(cpus=RANKS)
        elif fault == "kill replica":
            os.kill(victim["pid"], signal.SIGKILL)
        else:
            os.kill(rank["pid"], signal.SIGSTOP if fault == "freeze rank" else signal.SIGKILL)
        server.wait_for_groups(len(groups), without=[victim["id"]])


async def run(nodes: Nodes, server: Server, models: list[str], seconds: float, seed: int) -> bool:
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=900)
    async with aiohttp.ClientSession(server.url, connector=connector, timeout=timeout) as session:
        traffic = Traffic(session, random.Random(seed))
        await traffic.rehearse(CONVERSATIONS, models)
        capacity = await traffic.capacity(USERS, min(60, seconds / 4))
        print(f"capacity: {capacity:.2f} requests/s", flush=True)
        chaos, before, started = (
            Chaos(nodes, server, traffic, seed),
            traffic.ended,
            time.monotonic(),
        )
        faults = asyncio.create_task(asyncio.to_thread(chaos.run, seconds))
        await traffic.offer(LOAD * capacity, until=faults)
        await faults
    elapsed, late = time.monotonic() - started, memory(nodes)
    early, settled_by = chaos.halfway or late, time.monotonic() + 60
    wait_until(lambda: not any(leaks(nodes, server).values()) or time.monotonic() > settled_by)
    leaked, outcomes = leaks(nodes, server), traffic.outcomes

    print(f"\n{elapsed:.0f} s at {(traffic.ended - before) / elapsed / capacity:.0%} of capacity")
    print("requests:", {n: outcomes[n] for n in ("right", "hung up", "429", "wrong", "lost")})
    print("faults:", dict(chaos.faults))
    print("counted:", chaos.features)
    print(f"longest pause in a stream: {traffic.longest_pause:.1f} s")
    print("leaked:", leaked)
    for name in LONG_LIVED:
        print(f"memory of {name}: {early[name] / 1e6:.0f} MB halfway, {late[name] / 1e6:.0f} MB")
    flat = all(late[name] <= (1 + ALLOWED_GROWTH) * early[name] for name in LONG_LIVED)
    sound = not (outcomes["wrong"] or outcomes["lost"] or any(leaked.values()))
    return flat and sound and all(chaos.features.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    model = tiny_checkpoint(max_position_embeddings=8192)
    adapters = {f"adapter-{seed}": peft_adapter(model, seed) for seed in range(2)}
    modules = [f"{name}={folder}" for name, folder in adapters.items()]
    with running_nodes() as nodes:
        for _ in range(NODES):
            nodes.add_node(cpus=RANKS)
        flags = [model, "--address", nodes.address, *FLAGS.split(), "--lora-modules", *modules]
        with running_server(*flags, env=nodes.environment) as server:
            models, seconds = ["base", "base", *adapters], 60 * options.minutes
            try:
                passed = asyncio.run(run(nodes, server, models, seconds, options.seed))
            finally:
                lines = server.output().splitlines()
                print(*[line for line in lines if " INFO " not in line], sep="\n", file=sys.stderr)
    print("passed" if passed else "FAILED")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
