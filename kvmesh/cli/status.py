"""`kvmesh status`: each model, with tables of its groups and adapters."""

import json
import time
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import typer
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from kvmesh.cli.client_options import DEFAULT_URL, AdminKey, Url
from kvmesh.client.errors import ServerError

_WATCH_SECONDS = 1.0
_STATE_STYLES = {"ready": "green", "starting": "yellow", "draining": "yellow"}


def status(
    url: Url = DEFAULT_URL,
    api_key: AdminKey = None,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Refresh every second.")] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print /admin/cluster; with --watch, one line a second.")
    ] = False,
    link: Annotated[
        bool, typer.Option("--link", help="Print the live page's link, with the made admin key.")
    ] = False,
) -> None:
    """Show a running server's models, groups and adapters."""
    if link:
        print(_link(url))
        return
    fetch, console = partial(_fetch, url, api_key), Console(markup=False, highlight=False)
    cluster = fetch()
    if not watch:
        if as_json:
            print(json.dumps(cluster, indent=2))
        else:
            console.print(_describe(cluster), crop=False)
        return
    try:
        _watch(fetch, console, as_json)
    except KeyboardInterrupt:
        return


def _link(url: str) -> str:
    from kvmesh.client.connection import ServerClient
    from kvmesh.local.admin_key import find_key

    url = ServerClient(url, None).url
    if (made := find_key(url)) is None:
        raise ServerError(f"no `kvmesh serve` of yours on this machine has made a key for {url}")
    return made.link


def _fetch(url: str, key: str | None) -> Any:
    from kvmesh.client.connection import ServerClient
    from kvmesh.local.admin_key import find_key

    connection = ServerClient(url, key)
    # Asked each time: a restarted server has a new key, and its successor must not get the old one.
    if made := find_key(connection.url):
        connection = ServerClient(made.url, made.key, direct=True)
    cluster = connection.get("/admin/cluster")
    if not (isinstance(cluster, dict) and {"models", "groups", "scaling"} <= cluster.keys()):
        raise ServerError(f"{connection.url} does not answer like a kvmesh server")
    return cluster


def _watch(fetch: Callable[[], Any], console: Console, as_json: bool) -> None:
    """Outlasts a server that restarts."""
    view: RenderableType
    live = Live(console=console, auto_refresh=False)
    if console.is_terminal and not as_json:
        live.start()
    try:
        while True:
            try:
                cluster = fetch()
            except ServerError as error:
                cluster, view = {"error": str(error)}, Text(str(error), "red")
            else:
                view = _describe(cluster)
            if as_json:
                print(json.dumps(cluster), flush=True)
            elif live.is_started:
                live.update(view, refresh=True)
            else:
                console.print(view, "")
            time.sleep(_WATCH_SECONDS)
    finally:
        live.stop()


def _describe(cluster: Any) -> RenderableType:
    parts: list[RenderableType] = []
    for model in cluster["models"]:
        groups = [group for group in cluster["groups"] if group["id"] in model["groups"]]
        parts += (Text(), _describe_model(model, groups), *_adapter_table(model["adapters"]))
    return Group(*parts[1:]) if parts else Text("The server has no model yet.")


def _adapter_table(adapters: list[Any]) -> list[RenderableType]:
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0), header_style="dim")
    for name in ("Adapter", "Version", "Rank", "In the slots of"):
        table.add_column(name, overflow="fold")
    for each in adapters:
        groups = ", ".join(each["groups"]) or "-"
        table.add_row(Text(each["name"]), each["digest"][:8], str(each["rank"]), Text(groups))
    return [Text(), table] if adapters else []


def _describe_model(model: Any, groups: list[Any]) -> RenderableType:
    prefill = [group for group in groups if group.get("role") == "prefill"]
    others = [group for group in groups if group not in prefill]
    summary = _counts(others, "groups", model["scaling"])
    if model["awaiting_group"]:
        summary.append(f"{model['awaiting_group']} waiting for a group")
    if speculation := _speculation(groups):
        summary.append(speculation)
    name = Text(model["name"], "bold", no_wrap=True, overflow="ignore")
    heading = [name, Text(", ".join(summary))]
    if model["failure"]:
        what = "failed" if model["state"] == "failed" else "its update failed"
        heading.append(Text(f"{what}: {model['failure']}", "red"))
    if scaling := model["prefill_scaling"]:
        handed = sum(group["counters"]["handover_tokens"] for group in others)
        incoming = sum(group["incoming"] for group in others)
        parts = _counts(prefill, "prefill groups", scaling)
        parts += (f"{handed:,} tokens handed over", f"{incoming:,} sequences on their way")
        heading.append(Text(", ".join(parts)))
    refusals = [Text(group["refusal"], "yellow") for group in groups if group.get("refusal")]
    if not groups:
        return Group(*heading)
    return Group(*heading, Text(), _table(others + prefill), *_rank_table(groups), *refusals)


def _counts(groups: list[Any], noun: str, scaling: Any) -> list[str]:
    least, most = scaling["min_replicas"], scaling["max_replicas"]
    parts = [f"{sum(g['state'] == 'ready' for g in groups)} of {len(groups)} {noun} ready"]
    if scaling["held"] is not None:
        parts.append(f"held at {scaling['held']}")
    elif least != most:
        parts.append(f"autoscaling from {least} to {most}")
    return parts


def _rank_table(groups: list[Any]) -> list[RenderableType]:
    """Only for groups with stages or expert ranks, since the others' ranks are all alike."""
    axes = ("pipeline_rank", "tensor_parallel_rank", "expert_parallel_rank")
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0), header_style="dim")
    for name in ("Group", "Rank", "Stage", "Tensor", "Expert", "Layers", "Node"):
        table.add_column(name, overflow="fold")
    for group in groups:
        for rank in group["ranks"]:
            stage, _, expert = places = [rank.get(axis) for axis in axes]
            if stage is not None or expert is not None:
                layers = rank["layers"]
                table.add_row(
                    Text(group["id"]),
                    *("-" if place is None else str(place) for place in (rank["rank"], *places)),
                    f"{layers[0]}-{layers[-1]}" if layers else "-",
                    Text(rank["node"]),
                )
    return [Text(), table] if table.row_count else []


def _speculation(groups: list[Any]) -> str | None:
    methods = {name for group in groups if (name := (group["engine"] or {}).get("speculation"))}
    if not methods:
        return None
    text = f"{' and '.join(sorted(methods))} speculation"
    if drafted := sum(group["counters"]["draft_tokens"] for group in groups):
        accepted = sum(group["counters"]["accepted_draft_tokens"] for group in groups)
        text += f" ({accepted / drafted:.0%} of {drafted:,} draft tokens accepted)"
    return text


def _table(groups: list[Any]) -> Table:
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0), header_style="dim")
    roles = any(group.get("role") == "prefill" for group in groups)
    for name in ("Group", *["Role"] * roles, "State"):
        table.add_column(name, no_wrap=True)
    for name in ("Ranks", "Running", "Waiting", "In use", "Cached", "Free", "Host", "Disk", "Hits"):
        table.add_column(name, justify="right", overflow="fold")
    for group in groups:
        blocks, counters = group["blocks"], group["counters"]
        reused = sum(tokens for name, tokens in counters.items() if name.endswith("_hit_tokens"))
        prompted = reused + counters["prefill_tokens"]
        numbers = (
            *(len(group["ranks"]), group["running"], group["waiting"]),
            *(blocks["leased"], blocks["cached"], blocks["free"]),
            *(group["host_blocks"], group["disk_blocks"]),
        )
        table.add_row(
            Text(group["id"]),
            *([Text(group["role"])] if roles else []),
            Text(group["state"], _STATE_STYLES.get(group["state"], "")),
            *(f"{number:,}" if group["engine"] else "-" for number in numbers),
            f"{reused / prompted:.0%}" if prompted else "-",
        )
    return table
