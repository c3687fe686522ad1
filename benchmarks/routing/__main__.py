"""Live routing: two groups, and agents whose contexts overflow both device pools.

    python -m benchmarks.routing

Each policy gets its own `kvmesh serve` and the same requests at the same moments. The simulator
predicts each run from the trace, and from the speeds of a few probes before and after it.
"""

import argparse
import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from benchmarks.plain import NO_DRAFTS
from benchmarks.routing.load import agents
from benchmarks.routing.timings import Probes
from kvmesh.bench.client import Target, drive, first_model
from kvmesh.bench.summary import Summary
from kvmesh.bench.workloads import scaled
from kvmesh.client.connection import ServerClient
from kvmesh.cluster.config.model import DEFAULT_MODEL
from kvmesh.cluster.config.serve import RoutingPolicyName
from kvmesh.router.routing import create_policy
from kvmesh.simulate.bounds import work_limit
from kvmesh.simulate.outcome import Outcome
from kvmesh.simulate.replay import Replay, Setup
from kvmesh.simulate.scenario import Scenario
from tests.support.server import running_server

POLICIES: list[RoutingPolicyName] = ["kvmesh", "lmetric", "overlap-cost"]
CLUSTER = Scenario(
    groups=2,
    device_tokens=6144,
    host_tokens=3 * 6144,
    max_num_batched_tokens=512,
    block_size=64,
    lag=0,
)
TOKEN_BYTES = 23_076  # in the default model's cache


@contextmanager
def serving(policy: RoutingPolicyName, host_tokens: int) -> Iterator[tuple[Target, Probes]]:
    """A server that has been probed once, with an empty cache."""
    flags = (
        f"--replicas {CLUSTER.groups} --kv-cache-tokens {CLUSTER.device_tokens} "
        f"--host-cache {host_tokens * TOKEN_BYTES} --routing-policy {policy} "
        f"--max-num-batched-tokens {CLUSTER.max_num_batched_tokens} -sc {NO_DRAFTS}"
    )
    with running_server(DEFAULT_MODEL, *flags.split()) as server:
        server.wait_for_groups(CLUSTER.groups)
        connection = ServerClient(server.url, None)
        target = Target(connection, [first_model(connection)])
        probes = Probes(target, CLUSTER.groups)
        probes.run()
        server.post("/admin/cache/clear")
        yield target, probes


def show(policy: RoutingPolicyName, summary: Summary, predicted: Outcome) -> None:
    first = summary.first_token
    if summary.errors or first is None:
        raise SystemExit(f"requests failed under {policy}: {summary.errors}")
    rows = (
        (policy, first.mean, first.p50, first.p99, summary.hit_rate),
        (
            "  predicted",
            predicted.first_token_mean,
            predicted.first_token_p50,
            predicted.first_token_p99,
            predicted.hit_rate,
        ),
    )
    for name, *seconds, hits in rows:
        print(f"{name:<14}" + "".join(f"{each:>8.2f} s" for each in seconds) + f"{hits:>10.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=200)
    parser.add_argument("--load", type=float, default=0.45, help="a share of the work limit")
    parser.add_argument("--host-tokens", type=int, default=CLUSTER.host_tokens)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    cluster = replace(CLUSTER, host_tokens=options.host_tokens)
    trace, speed = agents(options.requests, options.seed), None

    print(f"{'first token':<14}{'mean':>10}{'p50':>10}{'p99':>10}{'hit rate':>10}")
    for policy in POLICIES:
        with serving(policy, cluster.host_tokens) as (target, probes):
            speed = speed or options.load * work_limit(trace, probes.timed(cluster))
            samples = asyncio.run(drive(target, scaled(trace, None, speed, 1), 0, None))
            probes.run()
        setup = Setup(policy, create_policy(policy))
        predicted = Replay(trace, probes.timed(cluster), setup, speed).run()
        assert predicted is not None
        show(policy, Summary.of(samples), predicted)
    print(f"{speed:.2f} requests a second")


if __name__ == "__main__":
    main()
