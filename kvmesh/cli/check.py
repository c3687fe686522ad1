"""`kvmesh check`: whether a model is supported, and the groups that it fits in."""

import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer
from rich.console import Console
from rich.table import Table

from kvmesh.cli import serve_flags
from kvmesh.cli.options import AsJson
from kvmesh.cluster.config.sizes import format_size, parse_size
from kvmesh.cluster.config.sources import flag_name, load_config
from kvmesh.cluster.errors import StartupError

if TYPE_CHECKING:
    from kvmesh.check.verdict import Verdict

EXAMPLES = """\
[bold]Examples[/]

kvmesh check Qwen/Qwen3-8B --quantization int4

kvmesh check openai/gpt-oss-120b --gpu-size 80GiB --tensor-parallel-size 2
"""
_GPU_SIZE = "Ask about GPUs with this much memory each, such as 80GiB. Unset: this machine."


def parameters() -> Iterator[inspect.Parameter]:
    size = Annotated[str | None, typer.Option(help=_GPU_SIZE, metavar="SIZE")]
    kind = inspect.Parameter.KEYWORD_ONLY
    yield inspect.Parameter("gpu_size", kind, default=None, annotation=size)
    yield inspect.Parameter("as_json", kind, default=False, annotation=AsJson)
    yield from serve_flags.parameters()


def check(config: Path | None, gpu_size: str | None, as_json: bool, **flags: Any) -> None:
    """Say whether a model is supported and fits, without reading its weights.

    It takes the flags of `kvmesh serve`. The exit status is 1 if that command would not start.
    """
    settings = load_config(serve_flags.settings_of(flags), config, flag_name, _print_note)
    try:
        size = None if gpu_size is None else parse_size(gpu_size)
    except ValueError as error:
        raise StartupError(f"--gpu-size: {error}") from None
    if size is not None and size < 2**20:
        raise StartupError(f"--gpu-size {gpu_size} is {size} bytes; give a unit, as in 80GiB")
    from kvmesh.check.layouts import Hardware
    from kvmesh.check.verdict import check_model

    verdicts = [check_model(each, Hardware.of(each, size)) for each in settings.served]
    if as_json:
        shown = verdicts[0] if settings.models is None else verdicts
        print(msgspec.json.format(msgspec.json.encode(shown)).decode())
    else:
        for verdict in verdicts:
            _describe(verdict, Console(markup=False, highlight=False, emoji=False, soft_wrap=True))
    raise typer.Exit(0 if all(verdict.fits for verdict in verdicts) else 1)


def _print_note(text: str) -> None:
    print(f"note: {text}", file=sys.stderr)


def _describe(verdict: "Verdict", console: Console) -> None:
    if not verdict.supported:
        console.print(f"{verdict.model} cannot be served: {verdict.reason}")
        return
    weights = verdict.quantization or verdict.dtype
    console.print(f"{verdict.model} is supported: {verdict.model_type}, with {weights} weights.")
    if chat := verdict.chat:
        calls = (
            f"in the {chat.tool_call_parser} format" if chat.tool_call_parser else "as bare JSON"
        )
        console.print(f"Chat: tool calls {calls}{', and reasoning' if chat.reasoning else ''}.")
    else:
        console.print("Chat: it has no template, so it serves only completions.")
    if verdict.speculation:
        console.print(f"Speculative decoding: {verdict.speculation}.")
    size = format_size(verdict.memory_bytes)
    place = f"GPUs of {size}" if verdict.device == "cuda" else f"this CPU, with {size} free"
    console.print(f"\nOn {place}:", _table(verdict), "", sep="\n")
    asked = f"--tensor-parallel-size {verdict.tensor_parallel_size}"
    if verdict.pipeline_parallel_size > 1:
        asked += f" --pipeline-parallel-size {verdict.pipeline_parallel_size}"
    if verdict.fits:
        console.print(f"It fits with {asked}.", style="green")
    else:
        console.print(f"It does not fit with {asked}: {verdict.reason}.", style="red")


def _table(verdict: "Verdict") -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    ranks = "Ranks a stage" if verdict.pipeline_parallel_size > 1 else "Ranks"
    for name in (ranks, "Weights a rank", "Cache a rank", "Cache tokens", "Longest request"):
        table.add_column(name, justify="right")
    for each in verdict.layouts:
        cache = format_size(each.cache_bytes), f"{each.cache_tokens:,}", f"{each.max_model_len:,}"
        table.add_row(
            str(each.tensor_parallel_size),
            format_size(each.weight_bytes),
            *(cache if each.fits else ("does not fit", "-", "-")),
            style="bold" if each.tensor_parallel_size == verdict.tensor_parallel_size else None,
        )
    return table
