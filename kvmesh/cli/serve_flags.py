"""The flags of `kvmesh serve`, made from the configuration model and from the table of vLLM's.

Values stay text: the model checks them, as it does for files and `build_app`.
"""

import inspect
import json
import os
from collections import deque
from collections.abc import Iterator, Mapping
from functools import reduce
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo
from rich.markup import escape

from kvmesh.cli.options import Command
from kvmesh.cluster.config.file import read_settings
from kvmesh.cluster.config.model import DEFAULT_MODEL
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.config.sizes import format_size
from kvmesh.cluster.config.sources import flag_name
from kvmesh.cluster.config.values import json_object
from kvmesh.cluster.config.vllm_flags import SHORT_FLAGS, VLLM_FLAGS, Takes
from kvmesh.cluster.errors import StartupError

# The panels of the help. Each lists the settings that open its runs of the model's fields.
_PANELS = {
    "Where": ["host"],
    "Model": ["model", "dtype", "models"],
    "Replies": ["chat_template", "seed", "logprobs_mode"],
    "Each group": ["tensor_parallel_size"],
    "Scaling and routing": ["replicas"],
    "Prefill groups": ["prefill_replicas"],
    "Adapters": ["enable_lora"],
    "Cache": ["block_size"],
    "Access": ["api_key"],
    "Logs": ["log_level"],
}
_METAVARS = {
    name: metavar
    for metavar, names in {
        "HOST": "host",
        "PORT": "port",
        "ADDRESS": "address",
        "NAME": "revision tokenizer tool_call_parser reasoning_parser generation_config",
        "NAME...": "served_model_name models",
        "NAME=PATH...": "lora_modules",
        "ORIGIN...": "allowed_origins",
        "JSON": "hf_overrides default_chat_template_kwargs override_generation_config "
        "speculative_config",
        "FILE": "chat_template tenants",
        "DIR": "download_dir disk_cache",
        "SIZE": "host_cache disk_cache_size response_store_size",
        "SHARE": "gpus_per_rank gpu_memory_utilization",
        "KEY...": "api_key",
        "KEY": "admin_key",
        "SECONDS": "upscale_delay downscale_delay drain_timeout health_timeout response_store_age",
    }.items()
    for name in names.split()
}
_FIELDS = ServeConfig.model_fields
_OBJECTS = {name for name, field in _FIELDS.items() if get_origin(field.annotation) is dict}
_OBJECTS |= {
    "speculative_config",
    "rope_scaling",
    "limit_mm_per_prompt",
    "structured_outputs_config",
}
_TAKES: dict[str, Takes] = {
    **{name: "nothing" if field.annotation is bool else "one" for name, field in _FIELDS.items()},
    **{name: flag.takes for name, flag in VLLM_FLAGS.items()},
    "served_model_name": "many",
    "allowed_origins": "many",
    "lora_modules": "many",
    "models": "many",
    "api_key": "many",
    "config": "one",
    "gpu_size": "one",  # of `kvmesh check`
}
_LONG_FLAGS = ["--help", *(f"--{name.replace('_', '-')}" for name in _TAKES)]
_SHORT_NAMES = {flag: name for name, flag in SHORT_FLAGS.items()}


class ServeCommand(Command):
    """Takes its words as `vllm serve` does."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, _plain_words(args))


def panels() -> dict[str, str]:
    """Each setting's panel, in the order of the help."""
    opened = {name: panel for panel, names in _PANELS.items() for name in names}
    found, panel = {}, ""
    for name in _FIELDS:
        found[name] = panel = opened.get(name, panel)
    return dict(sorted(found.items(), key=lambda item: [*_PANELS].index(item[1])))


def parameters() -> Iterator[inspect.Parameter]:
    """For Typer. `settings_of` takes what it then passes, less `config`."""
    text = f"{_FIELDS['model'].description} Default: {DEFAULT_MODEL}."
    yield _parameter("model", str, typer.Argument(metavar="MODEL", help=text))
    yield _parameter("model_flag", str, typer.Option("--model", hidden=True))
    for name, panel in panels().items():
        if name != "model":
            field = _FIELDS[name]
            choice = get_origin(field.annotation) is Literal
            metavar = "NAME" if choice else _METAVARS.get(name, "N")
            yield _option(name, help=_help(field, metavar), metavar=metavar, rich_help_panel=panel)
    for name in VLLM_FLAGS:
        if name not in _FIELDS:
            yield _option(name, hidden=True)
    text = "A YAML or JSON file of these settings. Flags win over it."
    yield _parameter(
        "config", Path, typer.Option(help=text, metavar="FILE", rich_help_panel="Where")
    )


def settings_of(given: Mapping[str, Any]) -> dict[str, Any]:
    settings = {name: value for name, value in given.items() if value not in (None, [])}
    model = settings.pop("model_flag", None)
    if model is not None and settings.setdefault("model", model) != model:
        raise StartupError(f"MODEL is {settings['model']!r}, but --model is {model!r}")
    for name, values in settings.items():
        if name in _OBJECTS:
            try:
                # As text, so that it replaces a file's object whole, as any other flag would.
                settings[name] = json.dumps(reduce(_deep_merge, map(json_object, values)))
            except ValueError as error:
                raise StartupError(f"{flag_name(name)}: {error}") from None
        elif isinstance(values, list) and len(values) == 1:
            settings[name] = values[-1]
    return settings


def _parameter(name: str, kind: Any, info: Any) -> inspect.Parameter:
    annotation = Annotated[kind | None, info]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _option(name: str, **details: Any) -> inspect.Parameter:
    flag = flag_name(name)
    kind: Any = list[str] if _TAKES[name] == "many" or name in _OBJECTS else str
    if _TAKES[name] == "nothing":
        kind, flag = bool, f"{flag}/--no-{flag[2:]}"
    short = [SHORT_FLAGS[name]] if name in SHORT_FLAGS else []
    return _parameter(name, kind, typer.Option(flag, *short, show_default=False, **details))


def _help(field: FieldInfo, metavar: str) -> str:
    text, default = escape(field.description or ""), field.default
    if get_origin(field.annotation) is Literal:
        text += f" One of: {', '.join(get_args(field.annotation))}."
    if not default:
        return text
    shown = f"{default:g}" if isinstance(default, float) else default
    return f"{text} [dim]Default: {format_size(default) if metavar == 'SIZE' else shown}.[/]"


def _plain_words(words: list[str]) -> list[str]:
    """Rewrites what Typer cannot parse: underscores, lists of words, and dotted keys."""
    rest = deque(words)
    options: list[tuple[str, str, list[str]]] = []  # each with its dotted key and its values
    others: list[str] = []
    while rest:
        word = rest.popleft()
        if word == "--":
            others += (word, *rest)
            break
        written, equals, value = word.partition("=")
        written, dot, path = written.partition(".")
        flag = written.replace("_", "-")
        flag = _unabbreviated(flag)
        name = flag[2:].replace("-", "_") if flag[:2] == "--" else _SHORT_NAMES.get(flag, "")
        if _TAKES.get(name, "nothing") == "nothing" or not (equals or rest):
            others.append(f"{flag}{dot}{path}{equals}{value}" if name else word)
            continue
        values = [value if equals else rest.popleft()]
        while _TAKES[name] == "many" and not equals and rest and not rest[0].startswith("-"):
            values.append(rest.popleft())
        options.append((name, path, values))
    if all(word.startswith("-") for word in others):
        others = _model_after_a_list(options) + others
    return [word for option in options for word in _written_out(*option)] + others


def _unabbreviated(flag: str) -> str:
    """vLLM takes any beginning that only one flag has, and `--tensor-parallel` is common."""
    begun = [each for each in _LONG_FLAGS if each.startswith(flag)]
    return begun[0] if len(begun) == 1 else flag


def _model_after_a_list(options: list[tuple[str, str, list[str]]]) -> list[str]:
    """MODEL may follow a list, where it must not pass for the list's last item."""
    given = {name: values[-1] for name, _, values in options}
    for name, _, values in options:
        last = values[-1]
        like_a_model = os.path.isdir(last) or ("/" in last and "://" not in last)
        if name == "lora_modules":
            like_a_model = "=" not in last and "{" not in last
        if (
            len(values) == 1
            or "model" in given
            or "models" in given
            or not (like_a_model or name == "served_model_name")
        ):
            continue
        if "config" not in given or "model" not in dict(read_settings(Path(given["config"]))):
            return [values.pop()]
        if like_a_model:
            raise StartupError(
                f"the last word after {flag_name(name)} may or may not be MODEL; "
                "put MODEL first, or repeat the flag for each value"
            )
    return []


def _written_out(name: str, path: str, values: list[str]) -> list[str]:
    flag = f"--{name.replace('_', '-')}"
    if path and name in _FIELDS and name not in _OBJECTS:
        raise StartupError(f"{flag} takes no JSON object, so it has no key {path!r}")
    if path:
        values = [json.dumps(_nested(path, values[0]))]
    return [f"{flag}={each}" for each in values]


def _nested(path: str, text: str) -> Any:
    """`--flag.a.b 1` is {"a": {"b": 1}}, and `--flag.a+ x,y` is {"a": ["x", "y"]}."""
    value: Any
    try:
        value = text.split(",") if path.endswith("+") else json.loads(text)
    except ValueError:
        value = text
    for key in reversed(path.removesuffix("+").split(".")):
        value = {key: value}
    return value


def _deep_merge(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _deep_merge(old.get(key), value) for key, value in new.items()}
    return old + new if isinstance(old, list) and isinstance(new, list) else new
