"""`kvmesh run-batch`. Every `kvmesh --help` imports this, so the rest is imported late."""

import math
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from kvmesh.cli.client_options import DEFAULT_URL, ApiKey, Url
from kvmesh.cli.options import positive


def run_batch(
    input_file: Annotated[
        Path, typer.Option("--input-file", "-i", metavar="FILE", help="In OpenAI's batch format.")
    ],
    output_file: Annotated[
        Path,
        typer.Option(
            "--output-file", "-o", metavar="FILE", help="Rows that it has are not run again."
        ),
    ],
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    model: Annotated[
        str | None,
        typer.Option("--model", metavar="MODEL", help="Start a cluster for it, in place of --url."),
    ] = None,
    config: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The same, with the settings of kvmesh serve."),
    ] = None,
    max_concurrency: Annotated[int, positive("Rows under way at once.")] = 64,
) -> None:
    """Answer a file of requests, with each prefix computed once. After a kill, run it again."""
    import asyncio

    from kvmesh.batch.ledger import open_ledger
    from kvmesh.batch.runner import Runner
    from kvmesh.client.connection import ServerClient
    from kvmesh.cluster.config.sources import load_config
    from kvmesh.local.child import local_cluster

    errors = Console(stderr=True, markup=False, highlight=False, emoji=False)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    bar = Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal)
    own = load_config({"model": model}, config, environment={}) if model or config else None
    with open_ledger(input_file, output_file) as ledger, bar, ExitStack() as running:
        reading = bar.add_task("Reading", total=input_file.stat().st_size)
        ledger.read(lambda size: bar.advance(reading, size))
        bar.remove_task(reading)
        before, rows = ledger.done, bar.add_task("Rows", total=ledger.total, completed=ledger.done)
        if ledger.done < ledger.total:
            server = ServerClient(url, api_key)
            if own is not None:
                bar.update(rows, description="Starting the cluster")
                cluster = running.enter_context(local_cluster(own, start_timeout=math.inf))
                server = ServerClient(
                    cluster.url, cluster.api_key or cluster.admin_key, direct=True
                )
                bar.update(rows, description="Rows")
            server.get("/v1/models")
            runner = Runner(
                server, ledger, max_concurrency, lambda: bar.update(rows, completed=ledger.done)
            )
            asyncio.run(runner.run())
    earlier = f", {before:,} of them from an earlier run" if before else ""
    errors.print(
        f"{output_file} has {ledger.total:,} rows{earlier}; {ledger.failed:,} failed.",
        soft_wrap=True,
    )
