"""Fills the configuration from arguments, the environment and a file, in that order of priority."""

import difflib
import json
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource

from kvmesh.cluster.config.file import read_settings
from kvmesh.cluster.config.serve import ENDPOINT_SETTINGS, ServeConfig
from kvmesh.cluster.config.speculative import IDLE_KEYS
from kvmesh.cluster.config.values import json_object
from kvmesh.cluster.config.vllm_flags import VLLM_FLAGS, translate
from kvmesh.cluster.errors import StartupError

log = logging.getLogger(__name__)

# Only the keys: Kubernetes sets KVMESH_PORT, to a URL, beside any service named kvmesh.
_VARIABLES = {"KVMESH_API_KEY": "api_key", "KVMESH_ADMIN_KEY": "admin_key"}
_VLLM_KEY = "VLLM_API_KEY"
KEY_VARIABLES = (*_VARIABLES, _VLLM_KEY)
_IN_PARTS = ("hf_overrides", "speculative_config")  # some of vLLM's flags are keys of these


def flag_name(setting: str) -> str:
    return "MODEL" if setting == "model" else "--" + setting.replace("_", "-")


class _Source(PydanticBaseSettingsSource):
    """The settings from one place, each with how its user wrote its name there."""

    def __init__(self, where: str = "") -> None:
        super().__init__(BaseSettings)
        self.where = where
        self.entries: list[_Source] = []  # of its `models`
        self.values: dict[str, Any] = {}
        self.labels: dict[str, str] = {}

    def add(self, name: str, value: Any, label: str) -> None:
        if name in _IN_PARTS and name in self.values:
            old, new = (_named(label, json_object, each) for each in (self.values[name], value))
            value = old | new
            if name == "speculative_config":
                if clash := [key for key in old if old[key] != value[key]]:
                    raise StartupError(
                        f"{self.labels[name]} and {label} both set {clash[0]}; leave one out"
                    )
                label = f"{self.labels[name]} with {label}"
        elif name in self.values and self.values[name] != value:
            raise StartupError(f"{self.labels[name]} and {label} both set {name}; leave one out")
        self.values[name], self.labels[name] = value, label

    def get_field_value(self, field: FieldInfo, field_name: str) -> tuple[Any, str, bool]:
        return self.values.get(field_name), field_name, False

    def __call__(self) -> dict[str, Any]:
        return self.values


def load_config(
    arguments: Mapping[str, Any],
    file: Path | None = None,
    spell: Callable[[str], str] = str,
    note: Callable[[str], None] = log.warning,
    environment: Mapping[str, str] = os.environ,
) -> ServeConfig:
    """None means unset everywhere. `spell` writes an argument's name as its user would.

    `note` gets a line for each of vLLM's settings that is accepted and changes nothing.
    """
    notes: list[str] = []
    sources = [_source(arguments.items(), "", spell, notes), _variables(environment, _VARIABLES)]
    if file is not None:
        sources.append(_source(read_settings(file), f"{file}: ", str, notes))
    if environment.get(_VLLM_KEY):  # as in vLLM, it gives way to a file, and may be empty
        sources.append(_variables(environment, {_VLLM_KEY: "api_key"}))
    _check_models(sources)
    config = _merged(sources)
    for line in notes:
        note(line)
    return config


def load_model_config(arguments: Mapping[str, Any]) -> ServeConfig:
    """The settings of one model, without an endpoint."""
    config = load_config(arguments, environment={})
    if shared := sorted(config.model_fields_set & ENDPOINT_SETTINGS):
        raise StartupError(f"{shared[0]} is the same for all models; set it in the endpoint's args")
    return config


def with_absolute_paths(config: ServeConfig) -> ServeConfig:
    """The same configuration for processes that run in another folder."""
    if config.tenants is not None:
        config = config.model_copy(update={"tenants": _absolute(config.tenants, True)})
    if config.models is not None:
        entries = tuple(
            with_absolute_paths(each).model_dump(exclude_unset=True, exclude=ENDPOINT_SETTINGS)
            for each in config.served
        )
        return config.model_copy(update={"models": entries})
    changes: dict[str, Any] = {"served_model_name": config.served_model_name or config.model}
    folders = ["download_dir", "disk_cache"]
    if config.generation_config not in ("auto", "vllm"):
        folders.append("generation_config")
    # The others may also be a hub name or a template's text.
    for name in (*folders, "model", "tokenizer", "chat_template"):
        if value := getattr(config, name):
            changes[name] = _absolute(value, name in folders)
    if (speculative := config.speculative_config) and speculative.model:
        draft = {"model": _absolute(speculative.model)}
        changes["speculative_config"] = speculative.model_copy(update=draft)
    changes["lora_modules"] = tuple(
        module.model_copy(update={"path": _absolute(module.path)}) for module in config.lora_modules
    )
    return config.model_copy(update=changes)


def _absolute(value: str, always_a_path: bool = False) -> str:
    path = os.path.abspath(os.path.expanduser(value))
    return path if always_a_path or os.path.exists(path) else value


def _check_models(sources: Sequence[_Source]) -> None:
    """Each entry with the settings around it, so that an error can say where a value stands."""
    listing = next((source for source in sources if "models" in source.values), None)
    for entry in listing.entries if listing else ():
        alone = _Source()
        alone.add("models", None, "")
        try:
            _merged([entry, alone, *sources])
        except StartupError as error:
            where = entry.where * (not str(error).startswith(entry.where))
            raise StartupError(f"{where}{error}") from None


def _merged(sources: Sequence[_Source]) -> ServeConfig:
    """Earlier sources win."""

    class Settings(ServeConfig, BaseSettings):  # type: ignore[misc]
        @classmethod
        def settings_customise_sources(cls, *_: Any, **__: Any) -> tuple[_Source, ...]:
            return tuple(sources)

    try:
        settings = Settings()
    except ValidationError as error:
        labels = {name: label for each in reversed(sources) for name, label in each.labels.items()}
        raise StartupError("; ".join(_problems(error, labels))) from None
    # As a plain ServeConfig, which reads no sources, and which other processes can unpickle.
    return ServeConfig(**settings.model_dump(exclude_unset=True))


def _variables(environment: Mapping[str, str], names: Mapping[str, str]) -> _Source:
    source = _Source()
    for variable, name in names.items():
        if variable in environment:
            value = environment[variable]
            source.add(name, value.split(",") if variable == "KVMESH_API_KEY" else value, variable)
    return source


def _source(
    pairs: Iterable[tuple[Any, Any]], where: str, spell: Callable[[str], str], notes: list[str]
) -> _Source:
    source, seen = _Source(where), set()
    for key, value in pairs:
        name = str(key).strip().lstrip("-").replace("-", "_").lower()
        if name not in ServeConfig.model_fields and name not in VLLM_FLAGS:
            nearest = difflib.get_close_matches(name, ServeConfig.model_fields, n=1, cutoff=0.5)
            hint = f"did you mean {nearest[0]}?" if nearest else "see `kvmesh serve --help`"
            raise StartupError(f"{where}unknown setting {key!r}; {hint}")
        if name in seen:
            raise StartupError(f"{where}{name} is set twice")
        seen.add(name)
        if value is None:
            continue
        label = where + spell(name)
        meant = {name: value}
        if name in VLLM_FLAGS:
            meant = _named(label, translate, name, value)
            if not meant:
                notes.append(f"{label} changes nothing: {VLLM_FLAGS[name].fact}")
        elif name == "models":
            source.entries = _entries(value, label, notes)
            meant = {name: [entry.values for entry in source.entries]}
        elif name == "speculative_config" and isinstance(value, str | Mapping):
            keys = _named(label, json_object, value) if isinstance(value, str) else value
            notes += (
                f"{label}: {key} changes nothing: {IDLE_KEYS[key]}"
                for key in keys
                if key in IDLE_KEYS
            )
        for setting, meaning in meant.items():
            source.add(setting, meaning, label)
    if isinstance(speculative := source.values.get("speculative_config"), dict):
        # As text, so that it replaces a later source's object whole.
        source.values["speculative_config"] = json.dumps(speculative, default=str)
    return source


def _entries(models: Any, label: str, notes: list[str]) -> list[_Source]:
    if isinstance(models, str):
        try:
            models = json.loads(models) if models.lstrip().startswith("[") else [models]
        except ValueError as error:
            raise StartupError(f"{label}: is not valid JSON: {error}") from None
    if not isinstance(models, list | tuple):
        raise StartupError(f"{label}: should be a list, with a model in each entry")
    entries = []
    for number, entry in enumerate(models, 1):
        where = f"{label}, entry {number}: "
        if isinstance(entry, str):
            is_json = entry.lstrip().startswith("{")
            entry = _named(where[:-2], json_object, entry) if is_json else {"model": entry}
        if not isinstance(entry, Mapping):
            raise StartupError(f"{where}should be a model's name, or its settings")
        entries.append(_source(entry.items(), where, str, notes))
    return entries


def _named(label: str, read: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
    try:
        return read(*arguments)
    except ValueError as error:
        raise StartupError(f"{label}: {error}") from None


def _problems(error: ValidationError, labels: Mapping[str, str]) -> Iterable[str]:
    told = set()
    for problem in error.errors():
        message = problem["msg"].removeprefix("Value error, ")
        if not problem["loc"]:
            yield message
        elif (name := str(problem["loc"][0])) not in told:  # a union fails once for each member
            told.add(name)
            if message.startswith("Input "):
                message = message.removeprefix("Input ").partition(", unable to")[0]
                if name not in _VARIABLES.values():  # those are the keys, which are never shown
                    message += f", not {problem['input']!r}"
            if name == "speculative_config":
                message = " ".join([*map(str, problem["loc"][1:]), message])
            yield f"{labels[name]}: {message}"
