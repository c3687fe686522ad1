"""`kvmesh bench`. Every `kvmesh --help` imports this, so the client is imported late."""

import json
import math
import secrets
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from kvmesh.bench.workloads import Workload, WorkloadName, scaled
from kvmesh.cli.client_options import DEFAULT_URL, ApiKey, Url
from kvmesh.cli.options import AsJson, TraceBlockSize, positive
from kvmesh.cli.plots import check_plot, writing_plot
from kvmesh.cluster.errors import StartupError
from kvmesh.simulate.trace import BLOCK_SIZE, read_trace

_NAMED, _TRACE = "Named workloads", "Traces"
_REQUESTS = 64
_CONCURRENCY = 8


def bench(
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    model: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="By default, the server's first. Repeat it for a mix."),
    ] = None,
    adapters: Annotated[
        bool, typer.Option("--adapters", help="Mix all of the model's adapters, in its place.")
    ] = False,
    endpoint: Annotated[
        Literal["completions", "chat"], typer.Option(help="The route to call.")
    ] = "completions",
    num_prompts: Annotated[
        int | None, positive(f"Requests to send. By default {_REQUESTS}, or a whole trace.")
    ] = None,
    max_concurrency: Annotated[
        int | None,
        positive(f"Requests under way at once. By default {_CONCURRENCY}, unless they are timed."),
    ] = None,
    seed: Annotated[
        int | None,
        typer.Option(metavar="N", help="Fixes the words. By default new, so a run starts cold."),
    ] = None,
    timeout: Annotated[float, positive("For one request.", metavar="SECONDS")] = 600,
    as_json: AsJson = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the run, as PNG, SVG or PDF.")
    ] = None,
    workload: Annotated[
        WorkloadName | None, typer.Option(help="By default, chat.", rich_help_panel=_NAMED)
    ] = None,
    request_rate: Annotated[
        float | None, positive("Requests a second, at random moments.", _NAMED)
    ] = None,
    num_prefixes: Annotated[int, positive("Documents, or chats open at once.", _NAMED)] = 16,
    prefix_len: Annotated[int, positive("Tokens of a document or system prompt.", _NAMED)] = 512,
    input_len: Annotated[int, positive("New prompt tokens in a request.", _NAMED)] = 64,
    output_len: Annotated[int, positive("Tokens to generate.", _NAMED)] = 32,
    trace: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A trace in Mooncake's format.", rich_help_panel=_TRACE),
    ] = None,
    speed: Annotated[float, positive("Replay this many times as fast.", _TRACE)] = 1,
    length_scale: Annotated[float, positive("Multiplies prompts and outputs.", _TRACE)] = 1,
    trace_block_size: TraceBlockSize = BLOCK_SIZE,
) -> None:
    """Measure any OpenAI-compatible server, with a named workload or a trace."""
    import asyncio

    from kvmesh.bench.client import Target, adapters_of, drive, first_model
    from kvmesh.bench.summary import Summary
    from kvmesh.client.connection import ServerClient

    if trace and (workload or request_rate):
        raise StartupError(
            "--trace gives the requests and their times; it excludes --workload and --request-rate"
        )
    if plot:
        check_plot(plot)
    if trace:
        requests = read_trace(trace, trace_block_size)
    else:
        shape = (num_prefixes, prefix_len, input_len, output_len)
        count, rate = num_prompts or _REQUESTS, request_rate or math.inf
        requests = Workload(workload or "chat", count, *shape, rate).trace()
        max_concurrency = max_concurrency or (None if request_rate else _CONCURRENCY)
    requests = scaled(requests, num_prompts, speed, length_scale)
    seed = secrets.randbits(32) if seed is None else seed
    connection = ServerClient(url, api_key)
    models = model or [first_model(connection)]
    mix = adapters_of(connection, models) if adapters else models
    target = Target(connection, mix, endpoint, timeout)

    errors = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal) as bar:
        task = bar.add_task("Requests", total=len(requests.requests))
        run = drive(target, requests, seed, max_concurrency, lambda _: bar.advance(task))
        samples = asyncio.run(run)

    summary = Summary.of(samples)
    if as_json:
        print(json.dumps({"model": models[0], "seed": seed, **asdict(summary)}, indent=2))
    else:
        summary.print(Console(markup=False, highlight=False, emoji=False))
    if plot:
        from kvmesh.bench.plot import save_plot

        with writing_plot(plot):
            save_plot(samples, plot)
    if not summary.completed:
        raise StartupError(f"no request was completed: {next(iter(summary.errors))}")
