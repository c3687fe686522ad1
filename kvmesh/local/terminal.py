"""What `kvmesh serve` prints: a line for each step of the start, then how to use the server."""

import contextlib
import io
import json
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from kvmesh.cluster.config.addresses import http_url
from kvmesh.cluster.config.roles import Role
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.config.sizes import format_size
from kvmesh.cluster.protocol.messages import GroupInfo, GroupState

if TYPE_CHECKING:
    from kvmesh.local.readiness import ModelStart


_NAMED_ADAPTERS = 8


def base_url(config: ServeConfig) -> str:
    return http_url(config.host, config.port)


class Terminal:
    """On a terminal, progress is one spinning line. In a log, each kind of message is a line."""

    def __init__(self) -> None:
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._spinner: Spinner | None = None
        self._stderr, self._held = sys.stderr, io.StringIO()
        self._shown: set[str] = set()

    def holding_logs(self) -> contextlib.AbstractContextManager[object]:
        """Keep the cluster's log lines back until `ready`, so a failed start shows one line."""
        return contextlib.redirect_stderr(self._held)

    @contextlib.contextmanager
    def step(self, text: str) -> Iterator[None]:
        if not self._console.is_terminal:
            self._console.print(text)
            yield
            return
        self._spinner = Spinner("dots", Text(text))
        try:
            with Live(self._spinner, console=self._console, transient=True, redirect_stderr=False):
                yield
        finally:
            self._spinner = None

    def progress(self, text: str) -> None:
        text = text[:1].upper() + text[1:]
        if self._spinner is not None:
            self._spinner.update(text=Text(text))
            return
        # A download counts up: keep one line for every tenth of it.
        percent = re.search(r"(\d+)%", text)
        kind = re.sub(r"[\d.,]+ ?(?:[kKMGT]?i?B\b)?", "", text)
        kind += str(int(percent[1]) // 10) if percent else ""
        if kind not in self._shown:
            self._shown.add(kind)
            self._console.print(text)

    def warn(self, text: str) -> None:
        self._console.print(f"warning: {' '.join(text.split())}", style="yellow")

    def admin_link(self, link: str, page: Path | None) -> str | None:
        """What may be shown of a `link` with a key in it: a log gets a `page` that leads there."""
        # Not the console's opinion, which FORCE_COLOR changes.
        if self._console.file.isatty():
            return link
        return page.as_uri() if page else None

    def ready(self, config: ServeConfig, models: Sequence["ModelStart"], link: str | None) -> None:
        from kvmesh.router.http.access import admin_is_closed

        rows = [row for model in models for row in _model_rows(model)]
        if link:
            rows.append(("Live page", link))
        self._console.print()
        for name, value in rows:
            self._console.print(Text.assemble((f"  {name:<10}", "dim"), value))
        self._console.print()
        if admin_is_closed(config):
            self.warn(
                f"anyone who can reach {config.host} can use this server, and /admin is closed; "
                "set KVMESH_API_KEY"
            )
        self._console.print(Text.assemble("Serving at ", (base_url(config), "bold green")))
        if sound := [model.config.model_name for model in models if not model.failure]:
            self._console.print(f"\n  {_curl_line(config, sound[0])}\n")
        sys.stderr = self._stderr
        sys.stderr.write(self._held.getvalue())


def _model_rows(model: "ModelStart") -> list[tuple[str, str]]:
    config, groups = model.config, model.in_state(GroupState.READY)
    rows = [("Model", config.model_name)]
    if model.failure:
        return [*rows, ("Failed", " ".join(model.failure.split()))]
    prefill = [g.listing.info for g in groups if g.listing.role is Role.PREFILL]
    groups = [group for group in groups if group.listing.role is Role.BOTH]
    if groups and (info := groups[0].listing.info):
        ranks = _count(len(info.ranks), "rank")
        size = " in ".join(filter(None, (format_size(info.pool_bytes), info.layout.format.kv_type)))
        types = info.dtype + (f", with {info.quantization} weights" * bool(info.quantization))
        rows += [
            ("Groups", f"{len(groups)} of {ranks} each, on {info.device} in {types}"),
            *_layout_rows(info),
            ("Kernels", info.kernels),
            ("Drafts", _drafts(config, info.speculation)),
            (
                "KV cache",
                f"{info.pool_tokens:,} tokens a group ({size}); "
                f"context up to {info.max_model_len:,}",
            ),
        ]
    least, most = config.replica_bounds
    if config.replicas is None and least != most:
        rows.append(("Scaling", f"{least} to {most} groups"))
    if own := config.roles.get(Role.PREFILL):
        text = f"{_count(len(prefill), 'group')} of {_count(own.group_size, 'rank')} each"
        least, most = own.replica_bounds
        scales = own.replicas is None and least != most
        rows.append(("Prefill", text + f", scaling from {least} to {most}" * scales))
    if config.adapter_slots:
        names = ", ".join(module.name for module in config.lora_modules[:_NAMED_ADAPTERS])
        more = len(config.lora_modules) - _NAMED_ADAPTERS
        slots = f"{_count(config.adapter_slots, 'slot')} of rank {config.max_lora_rank}"
        rows.append(
            ("Adapters", f"{names or 'none yet'}{f' and {more} more' * (more > 0)}; {slots}")
        )
    return rows


def _layout_rows(info: GroupInfo) -> Iterator[tuple[str, str]]:
    layout = info.layout
    if layout.stages > 1:
        runs = sorted({(rank.layers[0], rank.layers[-1]) for rank in info.ranks if rank.layers})
        layers = ", ".join(f"{first}-{last}" for first, last in runs)
        yield "Stages", f"{layout.stages} of {_count(layout.tensor_ranks, 'rank')}: layers {layers}"
    if layout.expert_parallel:
        yield "Experts", f"whole, over the {_count(layout.tensor_ranks, 'rank')} of a stage"


def _drafts(config: ServeConfig, method: str | None) -> str:
    if method is None:
        return "none; speculative decoding is off"
    model = config.speculative_config and config.speculative_config.model
    return f"by {method}" + (f", from {model}" if model else "")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _curl_line(config: ServeConfig, model: str) -> str:
    body = {
        "model": model,
        "messages": [{"role": "user", "content": "Say hello."}],
        "max_tokens": 64,
    }
    url = shlex.quote(f"{base_url(config)}/v1/chat/completions")
    key = ' -H "Authorization: Bearer $KVMESH_API_KEY"' if config.needs_key else ""
    return f"curl {url}{key} -H 'Content-Type: application/json' -d {shlex.quote(json.dumps(body))}"
