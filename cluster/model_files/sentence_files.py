"""What a checkpoint's sentence-transformers files say: how it pools, or scores a pair."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

T = TypeVar("T")

MODULES = "modules.json"
_MODEL, _TRANSFORMER = "config_sentence_transformers.json", "sentence_bert_config.json"
_OLDER_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_MODES = ("lasttoken", "mean", "mean_sqrt_len_tokens", "weightedmean", "max")
_CONFIGURED = ("Pooling", "LogitScore")


class _Module(Struct):
    path: str
    type: str

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2]

    @property
    def config(self) -> str:
        if not self.path.replace("_", "").isalnum():
            raise ValueError(f"{MODULES} has a module in {self.path!r}, which is no plain name")
        return f"{self.path}/config.json"


class _LogitScore(Struct):
    true_token_id: int
    false_token_id: int | None = None


class _Model(Struct):
    prompts: dict[str, str] = {}
    default_prompt_name: str | None = None
    activation_fn: str | None = None


class _Transformer(Struct):
    modality_config: dict[str, dict[str, Any]] = {}
    processing_kwargs: dict[str, dict[str, Any]] = {}
    do_lower_case: bool = False


@dataclass
class SentenceModel:
    """The defaults are for a checkpoint that has no such files."""

    described: bool = False
    pools: bool = False  # it has a pooling module
    mode: str = "lasttoken"
    include_prompt: bool = True
    normalized: bool = True
    answers: tuple[int, int] | None = None  # the tokens for "relevant" and for "not"
    sigmoid: bool = True
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    lower_case: bool = False
    # None unless inputs go through the chat template; then its variables.
    template_variables: dict[str, Any] | None = None
    in_parts: bool = False  # the template takes content as a list
    problem: str | None = None  # why it can neither embed nor rerank as its files say


def sentence_files(folder: Path) -> list[str]:
    """Those that are read, whether they are there or not."""
    try:
        configs = [each.config for each in _modules(folder) if each.kind in _CONFIGURED]
    except (OSError, ValueError):
        configs = []  # `read_sentence_model` tells why
    return [MODULES, _MODEL, _TRANSFORMER, *configs] if (folder / MODULES).is_file() else []


def read_sentence_model(folder: Path) -> SentenceModel:
    found = SentenceModel()
    if (folder / MODULES).is_file():
        try:
            _read(folder, found)
        except OSError as error:
            found.problem = f"{Path(error.filename).relative_to(folder)}: {error.strerror}"
        except ValueError as error:
            found.problem = str(error)
    return found


def _read(folder: Path, found: SentenceModel) -> None:
    modules = _modules(folder)
    kinds = [each.kind for each in modules]
    found.described, found.pools, found.normalized = True, "Pooling" in kinds, "Normalize" in kinds
    model = _parsed(folder, _MODEL, _Model) if (folder / _MODEL).is_file() else _Model()
    has_own = (folder / _TRANSFORMER).is_file()
    text = _parsed(folder, _TRANSFORMER, _Transformer) if has_own else _Transformer()
    found.prompts, found.lower_case = model.prompts, text.do_lower_case
    found.default_prompt = model.prompts.get(model.default_prompt_name or "", "")
    if (message := text.modality_config.get("message")) is not None:
        found.template_variables = text.processing_kwargs.get("chat_template", {})
        found.in_parts = message.get("format") == "structured"
    for module in modules:
        if module.kind == "Pooling":
            _read_pooling(_parsed(folder, module.config, dict[str, Any]), found)
        elif module.kind == "LogitScore":
            score = _parsed(folder, module.config, _LogitScore)
            activation = (model.activation_fn or "Sigmoid").rpartition(".")[2]
            if score.false_token_id is None or activation not in ("Sigmoid", "Identity"):
                raise ValueError("LogitScore needs a false_token_id, and Sigmoid or Identity")
            found.answers = score.true_token_id, score.false_token_id
            found.sigmoid = activation == "Sigmoid"
        elif module.kind not in ("Transformer", "Normalize"):
            raise ValueError(f"the module {module.kind} is not supported")


def _read_pooling(fields: dict[str, Any], found: SentenceModel) -> None:
    older = [mode for key, mode in _OLDER_MODES.items() if fields.get(key)]
    given = fields.get("pooling_mode") or older or "mean"
    mode = given[0] if isinstance(given, list) and len(given) == 1 else given
    if mode not in _MODES:
        raise ValueError(f"the pooling mode {mode} is not supported, but only {', '.join(_MODES)}")
    found.mode, found.include_prompt = mode, bool(fields.get("include_prompt", True))


def _modules(folder: Path) -> list[_Module]:
    return _parsed(folder, MODULES, list[_Module])


def _parsed(folder: Path, name: str, shape: type[T]) -> T:
    try:
        return msgspec.convert(json.loads((folder / name).read_bytes()), shape)
    except (ValueError, msgspec.ValidationError) as error:
        raise ValueError(f"{name}: {error}") from None
