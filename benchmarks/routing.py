"""Live routing: two groups whose caches hold the documents only together, against round-robin.

    python -m benchmarks.routing

Each policy gets its own `kvmesh serve` and the same requests. The simulator then replays them, at
the times they were sent, to show how well it predicts the hit rate.
"""

import argparse
import asyncio
import math

from benchmarks.plain import NO_DRAFTS
from kvmesh.bench.client import Measurement, Target, drive, first_model
from kvmesh.bench.summary import Summary
from kvmesh.bench.workloads import Workload
from kvmesh.client.connection import ServerClient
from kvmesh.cluster.config.serve import DEFAULT_MODEL, RoutingPolicyName, ServeConfig
from kvmesh.router.routing import create_policy
from kvmesh.simulate.replay import Replay, Setup
from kvmesh.simulate.scenario import Scenario
from kvmesh.simulate.trace import Trace, TraceLine
from tests.support.server import running_server

GROUPS = 2
POOL_TOKENS = 7168
DOCUMENTS, DOCUMENT_TOKENS, QUESTION_TOKENS, ANSWER_TOKENS = 14, 768, 16, 2
BLOCK = ServeConfig().block_size


def measure(
    policy: RoutingPolicyName, trace: Trace, model: str, concurrency: int
) -> list[Measurement]:
    flags = f"--replicas {GROUPS} --kv-cache-tokens {POOL_TOKENS} --host-cache 0 -sc {NO_DRAFTS}"
    with running_server(model, *flags.split(), "--routing-policy", policy) as server:
        server.wait_for_groups(GROUPS)
        connection = ServerClient(server.url, None)
        target = Target(connection, first_model(connection))
        return asyncio.run(drive(target, trace, 0, concurrency))


def simulated_hit_rate(
    policy: RoutingPolicyName, trace: Trace, samples: list[Measurement]
) -> float:
    """With the server's block size and eviction, at the speeds of its quickest requests."""
    stride = BLOCK // trace.block_size
    lines = [
        TraceLine(1000 * s.sent, r.input_length, r.output_length, r.blocks[stride - 1 :: stride])
        for r, s in zip(trace.requests, samples, strict=True)
    ]
    cold = [s for s in samples if (s.cached_tokens or 0) < BLOCK]
    scenario = Scenario(
        groups=GROUPS,
        device_tokens=POOL_TOKENS,
        host_tokens=0,
        step_seconds=min((s.ended - s.sent) / s.output_tokens for s in samples),
        prefill_rate=max(s.prompt_tokens / (s.chunks[0] - s.sent) for s in cold),
    )
    setup = Setup(policy, create_policy(policy), lru=False)
    outcome = Replay(Trace.of(lines, BLOCK), scenario, setup, speed=1).run()
    assert outcome is not None
    return outcome.hit_rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="must be on disk already")
    parser.add_argument("--requests", type=int, default=112)
    parser.add_argument("--concurrency", type=int, default=2)
    options = parser.parse_args()
    shape = (DOCUMENTS, DOCUMENT_TOKENS, QUESTION_TOKENS, ANSWER_TOKENS)
    trace = Workload("documents", options.requests, *shape, rate=math.inf).trace()

    print(f"{'policy':<12}{'mean first token':>18}{'hit rate':>10}{'simulated':>11}")
    policies: list[RoutingPolicyName] = ["kvmesh", "round-robin"]
    means = []
    for policy in policies:
        samples = measure(policy, trace, options.model, options.concurrency)
        summary = Summary.of(samples)
        if summary.errors or summary.first_token is None:
            raise SystemExit(f"requests failed: {summary.errors}")
        means.append(summary.first_token.mean)
        simulated = simulated_hit_rate(policy, trace, samples)
        print(f"{policy:<12}{means[-1]:>16.3f} s{summary.hit_rate:>10.1%}{simulated:>11.1%}")
    print(f"kvmesh's first token comes {means[1] / means[0]:.1f} times sooner")


if __name__ == "__main__":
    main()
