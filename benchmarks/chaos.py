"""Mixed traffic on a three-node Ray cluster while ranks, replicas and nodes are killed and scaled.

Every answer must equal that of an undisturbed run, and nothing may be left over at the end.

    python -m benchmarks.chaos --minutes 10 --seed 1
"""

import argparse
import contextlib
import itertools
import os
import random
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import psutil

from tests.support.checkpoints import tiny_checkpoint
from tests.support.nodes import Nodes, running_nodes
from tests.support.server import Server, pids_of, running_server, wait_until

RANKS = 2
FAULTS = ("kill rank", "kill replica", "kill node", "freeze rank", "scale", "scale")
LONG_LIVED = ("Gateway", "ProxyActor", "ServeController", "gcs_server")
ALLOWED_GROWTH = 0.1


class HangUp(Exception):
    pass


@dataclass
class Tally:
    outcomes: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    pauses: list[float] = field(default_factory=list)


def make_cases(chance: random.Random, count: int) -> list[dict[str, Any]]:
    """Greedy, seeded and grammar-bound requests, most of them on one of a few shared prefixes."""
    prefixes = [chance.choices(range(100, 40_000), k=length) for length in (0, 90, 200, 400)]
    kinds: list[dict[str, Any]] = [
        {},
        {"temperature": 1.0, "top_p": 0.9},
        {"temperature": 1.0, "structured_outputs": {"regex": "([a-z]{3,9} [0-9]{2};){200}"}},
    ]
    return [
        {
            "prompt": chance.choice(prefixes) + chance.choices(range(100, 40_000), k=150),
            "max_tokens": chance.randint(10, 200),
            "seed": number,
            **kinds[number % len(kinds)],
        }
        for number in range(count)
    ]


def user(
    server: Server,
    cases: list[tuple[dict[str, Any], str]],
    chance: random.Random,
    done: threading.Event,
    tally: Tally,
) -> None:
    while not done.wait(chance.uniform(0, 0.5)):
        case, expected = chance.choice(cases)
        patience = chance.randint(1, 5) if chance.random() < 0.15 else None

        def listen(chunks: int, group: str, patience: int | None = patience) -> None:
            if chunks == patience:
                raise HangUp

        try:
            reply = server.complete(**case, on_chunk=listen)
        except HangUp:
            tally.outcomes.append("hung up")
        except Exception as error:
            print(f"lost: {error!r}", flush=True)
            tally.outcomes.append("lost")
        else:
            tally.outcomes.append("right" if reply.text == expected else "wrong")
            tally.pauses.append(reply.longest_pause)


def disturb(fault: str, nodes: Nodes, server: Server, chance: random.Random) -> None:
    """One fault, and the wait until the cluster has mended it."""
    groups = server.groups("ready")
    if fault == "scale":
        server.hold(chance.choice([count for count in (1, 2, 3) if count != len(groups)]))
        return
    victim = chance.choice(groups)
    rank = chance.choice(victim["ranks"])
    if fault == "kill node":
        nodes.kill_node(rank["node"])
        nodes.add_node(cpus=RANKS)
    elif fault == "kill replica":
        os.kill(victim["pid"], signal.SIGKILL)
    else:
        os.kill(rank["pid"], signal.SIGSTOP if fault == "freeze rank" else signal.SIGKILL)
    server.wait_for_groups(len(groups), without=[victim["id"]])


def memory(nodes: Nodes) -> dict[str, int]:
    found = {}
    for process in nodes.processes():
        try:
            title = " ".join(process.cmdline()[:1])
            found |= {name: process.memory_info().rss for name in LONG_LIVED if name in title}
        except psutil.NoSuchProcess:
            continue
    return found


def shared_memory(pids: Iterable[int]) -> set[str]:
    """The ranks' segments that those processes map. With no file, nothing else keeps one."""
    segments = set()
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            segments |= {
                m.path for m in psutil.Process(pid).memory_maps() if "memfd:kvmesh" in m.path
            }
    return segments


def leaks(nodes: Nodes, server: Server) -> dict[str, int]:
    groups = server.groups()
    listed = {pid for group in groups for pid in pids_of(group)}
    mapped = shared_memory(process.pid for process in nodes.processes())
    actors = nodes.pids_named("RankActor") | nodes.pids_named(":Group")
    return {
        "blocks": sum(group["blocks"]["leased"] for group in groups),
        "sequences": sum(group["running"] + group["waiting"] for group in groups),
        "processes": len(actors - listed),
        "placement groups": nodes.placement_groups() - len(groups),
        "shared memory segments": len(mapped - shared_memory(listed)),
    }


def run(nodes: Nodes, server: Server, minutes: float, seed: int, users: int) -> bool:
    chance, tally, done = random.Random(seed), Tally(), threading.Event()
    cases = [(case, server.complete(**case).text) for case in make_cases(chance, 48)]
    faults = itertools.chain.from_iterable(
        chance.sample(FAULTS, len(FAULTS)) for _ in itertools.count()
    )
    started, early = time.monotonic(), None
    with ThreadPoolExecutor(users) as pool:
        for number in range(users):
            pool.submit(user, server, cases, random.Random(f"{seed} {number}"), done, tally)
        try:
            while (elapsed := time.monotonic() - started) < 60 * minutes:
                time.sleep(chance.uniform(2, 6))
                if early is None and elapsed > 12 * minutes:  # a fifth of the run is warm-up
                    early = memory(nodes)
                tally.faults.append(next(faults))
                print(f"{elapsed:4.0f} s  {tally.faults[-1]}", flush=True)
                disturb(tally.faults[-1], nodes, server, chance)
        finally:
            done.set()
    elapsed, late = time.monotonic() - started, memory(nodes)
    early = early or late
    settled_by = time.monotonic() + 60
    wait_until(lambda: not any(leaks(nodes, server).values()) or time.monotonic() > settled_by)
    leaked = leaks(nodes, server)

    outcomes = Counter(tally.outcomes)
    print(f"\n{elapsed:.0f} s, seed {seed}, {users} users")
    print("requests:", {name: outcomes[name] for name in ("right", "hung up", "wrong", "lost")})
    print("faults:", dict(Counter(tally.faults)))
    print(f"longest pause in a stream: {max(tally.pauses):.1f} s")
    print("leaked:", leaked)
    for name in LONG_LIVED:
        print(f"memory of {name}: {early[name] / 1e6:.0f} MB, then {late[name] / 1e6:.0f} MB")
    flat = sum(late.values()) <= (1 + ALLOWED_GROWTH) * sum(early.values())
    return flat and not (outcomes["wrong"] or outcomes["lost"] or any(leaked.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--users", type=int, default=4)
    options = parser.parse_args()
    flags = f"--dtype float32 -tp {RANKS} --cpus-per-rank 1 --replicas 2 --max-replicas 3"
    flags += " --block-size 16 --kv-cache-tokens 4096 --host-cache 4MB --health-timeout 10"
    with running_nodes() as nodes:
        deploy_flags = [tiny_checkpoint(), "--address", nodes.address, *flags.split()]
        for _ in range(3):
            nodes.add_node(cpus=RANKS)
        with running_server(*deploy_flags, env=nodes.environment) as server:
            passed = run(nodes, server, options.minutes, options.seed, options.users)
    print("passed" if passed else "FAILED")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
