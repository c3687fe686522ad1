"""The commands of `kvmesh`."""

import inspect
import io
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from kvmesh import __version__
from kvmesh.cli import check, process_title
from kvmesh.cli.bench import bench
from kvmesh.cli.chat import chat
from kvmesh.cli.options import Command, CommandGroup
from kvmesh.cli.run_batch import run_batch
from kvmesh.cli.serve_flags import ServeCommand, parameters, settings_of
from kvmesh.cli.simulate import simulate
from kvmesh.cli.status import status
from kvmesh.cluster.config.sources import flag_name, load_config
from kvmesh.cluster.errors import StartupError

_SERVE_EXAMPLES = """\
[bold]Examples[/]

kvmesh serve

kvmesh serve Qwen/Qwen3-8B --tensor-parallel-size 2 --max-replicas 4

kvmesh serve ./my-model --disk-cache ./kv --disk-cache-size 50GB

kvmesh serve --config kvmesh.yaml --address auto
"""


def serve(config: Path | None, **flags: Any) -> None:
    """Serve a model until interrupted, on a private local Ray or on an existing cluster.

    The flags of `vllm serve` work too. One that asks for what kvmesh cannot do is refused.
    """
    process_title.hide([*(flags["api_key"] or ()), *filter(None, [flags["admin_key"]])])
    settings = load_config(settings_of(flags), config, flag_name, _print_note)
    from kvmesh.local.launch import serve_until_stopped

    serve_until_stopped(settings)


def _print_note(text: str) -> None:
    print(f"note: {text}", flush=True)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"kvmesh {__version__}")
        raise typer.Exit


def _kvmesh(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_print_version, is_eager=True),
    ] = False,
) -> None:
    """Serve language models from a Ray cluster, with one prefix cache for all its workers."""


def build_cli() -> typer.Typer:
    cli = typer.Typer(
        cls=CommandGroup,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode="rich",
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    cli.callback()(_kvmesh)
    for with_flags, flags, examples in (
        (serve, list(parameters()), _SERVE_EXAMPLES),
        (check.check, list(check.parameters()), check.EXAMPLES),
    ):
        with_flags.__signature__ = inspect.Signature(flags)  # type: ignore[union-attr]
        with_flags.__annotations__ = {p.name: p.annotation for p in flags}
        cli.command(cls=ServeCommand, epilog=examples)(with_flags)
    for command in (chat, status, run_batch, bench, simulate):
        cli.command(cls=Command)(command)
    return cli


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may write what the locale cannot show
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        build_cli()(prog_name="kvmesh")
    except StartupError as error:
        sys.exit(
            "\n".join([f"error: {' '.join(str(error).split())}", *getattr(error, "__notes__", ())])
        )
