"""`kvmesh simulate`. Every `kvmesh --help` imports this, so the simulator is imported late."""

import json
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from kvmesh.cli.options import AsJson, TraceBlockSize, positive
from kvmesh.cli.plots import check_plot, writing_plot
from kvmesh.cluster.config.serve import RoutingPolicyName
from kvmesh.cluster.errors import StartupError
from kvmesh.simulate.scenario import Scenario
from kvmesh.simulate.trace import BLOCK_SIZE, read_trace

_CLUSTER, _TIMING, _TARGETS = "Cluster", "Timing", "Targets"


def simulate(
    trace: Annotated[Path, typer.Option(metavar="FILE", help="A trace in Mooncake's format.")],
    trace_block_size: TraceBlockSize = BLOCK_SIZE,
    compare: Annotated[
        bool, typer.Option("--compare", help="Run every policy, and kvmesh less each part.")
    ] = False,
    routing_policy: Annotated[RoutingPolicyName, typer.Option(help="The policy.")] = "kvmesh",
    speed: Annotated[
        float | None, positive("Replay this many times as fast, and find no capacity.")
    ] = None,
    size: Annotated[
        bool, typer.Option("--size", help="Find the fewest groups, and the least host cache.")
    ] = False,
    as_json: AsJson = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the answer, as PNG, SVG or PDF.")
    ] = None,
    replicas: Annotated[int, positive("Groups.", _CLUSTER)] = Scenario.groups,
    prefill_replicas: Annotated[
        int,
        typer.Option(
            min=0, metavar="N", help="Groups that only prefill.", rich_help_panel=_CLUSTER
        ),
    ] = 0,
    tensor_parallel_size: Annotated[
        int, positive("Ranks of a group, whose pool and speeds the other flags give.", _CLUSTER)
    ] = 1,
    prefill_tensor_parallel_size: Annotated[
        int | None,
        positive("Ranks of a prefill group; its pool and rate grow with them.", _CLUSTER),
    ] = None,
    kv_cache_tokens: Annotated[
        int, positive("A group's device pool.", _CLUSTER)
    ] = Scenario.device_tokens,
    host_cache_tokens: Annotated[
        int, typer.Option(min=0, metavar="N", help="A group's host tier.", rich_help_panel=_CLUSTER)
    ] = Scenario.host_tokens,
    max_num_seqs: Annotated[
        int, positive("Running sequences in a group.", _CLUSTER)
    ] = Scenario.max_num_seqs,
    max_num_batched_tokens: Annotated[
        int, positive("Prefill tokens in a step.", _CLUSTER)
    ] = Scenario.max_num_batched_tokens,
    block_size: Annotated[
        int | None, positive("Tokens in a cache block; by default it suits the trace.", _CLUSTER)
    ] = None,
    step_ms: Annotated[float, positive("A step's fixed time.", _TIMING)] = 6,
    context_ns: Annotated[
        float, positive("Added to a step by each context token that is decoding.", _TIMING)
    ] = 44,
    prefill_rate: Annotated[float, positive("Tokens a second.", _TIMING)] = Scenario.prefill_rate,
    promotion_rate: Annotated[
        float, positive("Tokens a second from the host.", _TIMING)
    ] = Scenario.promotion_rate,
    pull_rate: Annotated[
        float, positive("Tokens a second from a peer.", _TIMING)
    ] = Scenario.pull_rate,
    event_delay_ms: Annotated[float, positive("How late a group's reports are.", _TIMING)] = 10,
    first_token_ms: Annotated[
        float | None, positive("Time to a short prompt's first token: 1000.", _TARGETS)
    ] = None,
    prompt_token_ms: Annotated[float, positive("More, for each prompt token.", _TARGETS)] = 0.1,
    token_ms: Annotated[float, positive("Mean time for each later token.", _TARGETS)] = 200,
) -> None:
    """Find how much traffic a cluster can serve, or what cluster a trace needs. No model runs."""
    requests = read_trace(trace, trace_block_size)
    if size and compare:
        raise StartupError("--size answers for one --routing-policy; it excludes --compare")
    if speed is None and not (requests.seconds or size):
        raise StartupError(
            f"all requests of {trace} arrive at once, so it has no capacity to find; give --speed 1"
        )
    block = block_size or trace_block_size
    if kv_cache_tokens < block:
        raise StartupError(f"--kv-cache-tokens must be at least one block of {block}")
    if prefill_tensor_parallel_size and not prefill_replicas:
        raise StartupError("--prefill-tensor-parallel-size needs --prefill-replicas")
    prefill_size = (prefill_tensor_parallel_size or tensor_parallel_size) / tensor_parallel_size
    if kv_cache_tokens * prefill_size < block:
        raise StartupError(f"a prefill group's pool must be at least one block of {block}")
    if plot:
        check_plot(plot)
    first_token = first_token_ms and first_token_ms / 1e3
    scenario = Scenario(
        groups=replicas,
        prefill_groups=prefill_replicas,
        prefill_group_size=prefill_size,
        device_tokens=kv_cache_tokens,
        host_tokens=host_cache_tokens,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_num_batched_tokens,
        step_seconds=step_ms / 1e3,
        context_seconds=context_ns / 1e9,
        prefill_rate=prefill_rate,
        promotion_rate=promotion_rate,
        pull_rate=pull_rate,
        event_delay=event_delay_ms / 1e3,
        fair_first_token_seconds=first_token or Scenario.fair_first_token_seconds,
        first_token_seconds=first_token or Scenario.first_token_seconds,
        prompt_token_seconds=prompt_token_ms / 1e3,
        token_seconds=token_ms / 1e3,
        block_size=block_size,
    )
    from kvmesh.simulate.questions import Question, answer

    report = answer(Question(requests, scenario, routing_policy, compare, size, speed, as_json))
    if as_json:
        print(json.dumps(report.as_json(), indent=2))
    else:
        report.print(Console(highlight=False))
    if plot:
        from kvmesh.simulate.plot import save_plot

        with writing_plot(plot):
            save_plot(report.tried, report.shown, size, plot)
