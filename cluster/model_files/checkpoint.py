"""Finds a model's files: in a folder, in this node's hub cache, or on the hub."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from kvmesh.cluster.config.model import ModelSettings
from kvmesh.cluster.errors import StartupError
from kvmesh.cluster.model_files.agreement import Agree
from kvmesh.cluster.model_files.hub import Repository, Wanted, note_commit
from kvmesh.cluster.model_files.sentence_files import MODULES, sentence_files

Settings = TypeVar("Settings", bound=ModelSettings)

_VOCABULARIES = ("tokenizer.json", "tiktoken.model", "tekken.json")  # the first that is there
_TEXT = Wanted(
    names=(
        *_VOCABULARIES,
        "tokenizer_config.json",
        "special_tokens_map.json",
        "added_tokens.json",
        "chat_template.jinja",
        "chat_template.json",
        "additional_chat_templates/tool_use.jinja",
    ),
    pattern="additional_chat_templates/*",
    essential=(_VOCABULARIES,),
    stand_ins=(_VOCABULARIES[0], _VOCABULARIES[1:]),
)
ADAPTER_CONFIG = "adapter_config.json"
_METADATA = replace(
    _TEXT,
    names=(
        "config.json",
        "generation_config.json",
        "hf_quant_config.json",
        MODULES,
        ADAPTER_CONFIG,
        *_TEXT.names,
    ),
    essential=(("config.json", ADAPTER_CONFIG), _VOCABULARIES),
)
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"


def is_folder(config: ModelSettings) -> bool:
    return Path(config.model).expanduser().is_dir()


def repository(config: ModelSettings) -> Repository:
    return Repository(config.model, config.download_dir)


def fetch_metadata(config: ModelSettings) -> Path:
    """The folder with the model's config and tokenizer. It downloads no weights."""
    if is_folder(config):
        folder = Path(config.model).expanduser().resolve()
    elif config.model.startswith(("/", ".", "~")) or Path(config.model).exists():
        raise StartupError(f"the model {config.model!r} is not a folder")
    else:
        folder = repository(config).snapshot(config.revision, _METADATA)
        if more := sentence_files(folder):
            wanted = replace(_METADATA, names=(*_METADATA.names, *more))
            folder = repository(config).snapshot(folder.name, wanted)
    if (folder / ADAPTER_CONFIG).is_file():
        raise StartupError(
            f"the model {config.model!r} holds {ADAPTER_CONFIG}, so it is an adapter: serve its "
            "base model and list this in --lora-modules, or remove that file to serve its weights"
        )
    if not (folder / "config.json").is_file():
        raise StartupError(f"the model {config.model!r} has no config.json")
    return folder


def fetch_tokenizer(config: ModelSettings) -> Path:
    """The folder with the tokenizer and its chat template."""
    name = config.tokenizer
    if name is None or name == config.model:
        return fetch_metadata(config)
    if (path := Path(name).expanduser()).is_dir():
        folder = path.resolve()
    elif name.startswith(("/", ".", "~")) or path.exists():
        raise StartupError(f"the tokenizer {name!r} is not a folder")
    else:
        folder = _tokenizer_snapshot(config, None)
    if vocabulary_file(folder) is None:
        raise StartupError(f"the tokenizer {name!r} has no tokenizer.json")
    return folder


def vocabulary_file(folder: Path) -> Path | None:
    return next((folder / name for name in _VOCABULARIES if (folder / name).is_file()), None)


def tokenizer_files(folder: Path) -> list[Path]:
    """All that the tokenizer and the chat templates are read from."""
    found = (path for pattern in (*_TEXT.names, _TEXT.pattern) for path in folder.glob(pattern))
    used = vocabulary_file(folder)
    return [path for path in found if path.name not in _VOCABULARIES or path == used]


def pinned(config: Settings, agree: Agree) -> Settings:
    """The same settings on this node, with each hub name at the commit that all nodes `agree` on.

    Otherwise each node would take the commit that it happens to have cached.
    """
    changes: dict[str, str | None] = {}
    if not is_folder(config):
        changes["revision"] = agree("model", lambda: fetch_metadata(config).name)
        note_commit(fetch_metadata(config.model_copy(update=changes)), config.revision)
    name = config.tokenizer
    if name and name != config.model and not Path(name).expanduser().is_dir():
        folder = _tokenizer_snapshot(config, agree("text", lambda: fetch_tokenizer(config).name))
        note_commit(folder, None)
        changes["tokenizer"] = str(folder)
    return config.model_copy(update=changes)


def fetch_weights(
    config: ModelSettings, folder: Path, progress: Callable[[str], None]
) -> list[Path]:
    """The safetensors files that belong to `folder`, which came from `fetch_metadata`."""

    def fetch(name: str, label: str = "") -> bool:
        if (folder / name).is_file() or is_folder(config):
            return (folder / name).is_file()
        # The folder's name is a commit, which keeps weights and config of one version.
        return repository(config).download(
            folder.name, name, f"downloading {name}{label}", progress
        )

    return _weight_files(config, folder, fetch)


def locate_weights(config: ModelSettings, folder: Path) -> list[Path]:
    """Where `fetch_weights` would put them. Only an index is downloaded."""
    return _weight_files(config, folder, partial(_find, config, folder))


def indexed_tensors(config: ModelSettings, folder: Path) -> list[str]:
    """The names in the index of the weights; none if they are one file."""
    chosen = _file_or_index(config, folder, partial(_find, config, folder))
    return [] if chosen.endswith(".safetensors") else [*_weight_map(folder / chosen)]


def _find(config: ModelSettings, folder: Path, name: str, label: str = "") -> bool:
    if (folder / name).is_file() or is_folder(config):
        return (folder / name).is_file()
    if not name.endswith(".safetensors"):
        return repository(config).download(folder.name, name, "", lambda _: None)
    return bool(label) or repository(config).has(folder.name, name)  # a shard is read anyway


def _file_or_index(config: ModelSettings, folder: Path, fetch: Callable[..., bool]) -> str:
    named = _named_weights(folder / "config.json")
    choices = [named] if named else [_WEIGHTS, _INDEX]
    at_hand = [name for name in choices if (folder / name).is_file()]
    chosen = next(filter(fetch, at_hand or choices), None)
    if chosen is None:
        raise StartupError(
            f"the model {config.model!r} has no {' or '.join(choices)}; "
            + ("see transformers_weights" if named else "only safetensors weights are supported")
        )
    return chosen


def _weight_files(config: ModelSettings, folder: Path, fetch: Callable[..., bool]) -> list[Path]:
    chosen = _file_or_index(config, folder, fetch)
    if chosen.endswith(".safetensors"):
        return [folder / chosen]
    names = _shard_names(folder / chosen)
    for number, name in enumerate(names, 1):
        if not fetch(name, f" ({number} of {len(names)})"):
            raise StartupError(f"the model {config.model!r} lacks {name}, which its index lists")
    return [folder / name for name in names]


def read_json(path: Path) -> dict[str, Any]:
    """One of a model's JSON files."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content


def _weight_map(index: Path) -> dict[str, Any]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise StartupError(f"{index} has no weight_map")
    return places


def _shard_names(index: Path) -> list[str]:
    names = sorted({str(name) for name in _weight_map(index).values()})
    for name in names:
        _check_inside(index, name)
    return names


def _named_weights(path: Path) -> str | None:
    """The file that a config.json names in place of the usual ones."""
    name = read_json(path).get("transformers_weights")
    if name is None:
        return None
    if not (isinstance(name, str) and name.endswith((".safetensors", ".safetensors.index.json"))):
        raise StartupError(
            f"transformers_weights in {path} must name a safetensors file or index, not {name!r}"
        )
    _check_inside(path, name)
    return name


def _check_inside(source: Path, name: str) -> None:
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
        raise StartupError(f"{source} lists {name!r}, which is outside the model's folder")


def _tokenizer_snapshot(config: ModelSettings, commit: str | None) -> Path:
    source = Repository(str(config.tokenizer), config.download_dir, "tokenizer")
    return source.snapshot(commit, _TEXT)
