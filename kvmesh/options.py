"""The flags that `kvmesh bench` and `kvmesh simulate` share."""

import math
from typing import Annotated, Any

import typer


def _above_zero(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise typer.BadParameter(f"must be a number above 0, not {value}")
    return value


def positive(text: str, panel: str | None = None, metavar: str = "N") -> Any:
    """An option that must be finite and above zero. Typer's own ranges include their ends."""
    return typer.Option(help=text, callback=_above_zero, metavar=metavar, rich_help_panel=panel)


TraceBlockSize = Annotated[int, positive("Tokens that each of the trace's hash_ids stands for.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")]
