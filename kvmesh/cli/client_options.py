"""The flags that the client commands share."""

import os
from typing import Annotated

import typer

DEFAULT_URL = "http://127.0.0.1:8000"


def _first_key(given: str | None) -> str | None:
    """The variable may be the server's own, with several keys."""
    return given and given.split(",")[0] if given == os.environ.get("KVMESH_API_KEY") else given


Url = Annotated[str, typer.Option("--url", envvar="KVMESH_URL", metavar="URL", help="The server.")]
ApiKey = Annotated[
    str | None,
    typer.Option(
        envvar="KVMESH_API_KEY", metavar="KEY", help="The server's API key.", callback=_first_key
    ),
]
AdminKey = Annotated[
    str | None,
    typer.Option(
        "--admin-key",
        "--api-key",
        envvar=["KVMESH_ADMIN_KEY", "KVMESH_API_KEY"],
        metavar="KEY",
        help="The server's admin key. One that your own `kvmesh serve` made here is found.",
    ),
]
