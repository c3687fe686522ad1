"""The adapters that the settings list, in any of the forms that vLLM takes."""

import json
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict

from kvmesh.cluster.config.values import check_showable, json_object

_LONGEST_NAME = 256


def _showable(name: str) -> str:
    if not 0 < len(name) <= _LONGEST_NAME:
        raise ValueError(f"an adapter's name must have from 1 to {_LONGEST_NAME} characters")
    check_showable(name)
    return name


AdapterName = Annotated[str, AfterValidator(_showable)]


class LoraModule(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    name: AdapterName
    path: str


def _module(given: Any) -> Any:
    if isinstance(given, str) and not given.lstrip().startswith("{"):
        name, _, path = given.partition("=")
        given = {"name": name.strip(), "path": path.strip()}
    elif isinstance(given, str):
        given = json_object(given)
    if not isinstance(given, dict):
        return given
    if not (given.get("name") and given.get("path")):
        raise ValueError(f"each adapter needs a name and a path, as in NAME=PATH; got {given}")
    return {key: value for key, value in given.items() if key != "base_model_name"}


def _modules(given: Any) -> Any:
    if isinstance(given, str):
        given = json.loads(given) if given.lstrip().startswith("[") else [given]
    elif isinstance(given, dict):
        pairs = [{"name": name, "path": path} for name, path in given.items()]
        given = [given] if {"name", "path"} <= given.keys() else pairs
    return [*map(_module, given)] if isinstance(given, list | tuple) else given


def _distinct(modules: tuple[LoraModule, ...]) -> tuple[LoraModule, ...]:
    names = [module.name for module in modules]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"two adapters are named {twice[0]!r}")
    return modules


LoraModules = Annotated[
    tuple[LoraModule, ...], BeforeValidator(_modules), AfterValidator(_distinct)
]
