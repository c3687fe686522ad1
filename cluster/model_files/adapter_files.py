"""Reads a LoRA adapter's folder, as PEFT saves it.

Whatever would make PEFT compute something else than `base(x) + scale * B(A(x))` is refused by name.
"""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError
from safetensors import SafetensorError, safe_open

from kvmesh.cluster.errors import StartupError
from kvmesh.cluster.model_files.checkpoint import ADAPTER_CONFIG, read_json

ADAPTER_WEIGHTS = "adapter_model.safetensors"

# Keys that only steer training, or that the tensors' names and shapes repeat.
_IDLE_KEYS = frozenset(
    [
        *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode"),
        *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
        *("lora_dropout", "fan_in_fan_out", "megatron_config", "megatron_core", "runtime_config"),
        *("qalora_group_size", "ensure_weight_tying", "eva_config", "velora_config"),
        # These count only with their `init_lora_weights`.
        *("loftq_config", "corda_config", "astra_config", "lora_ga_config"),
    ]
)
# The other ways to initialise also change the base model's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_ONLY = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    "init_lora_weights": _PLAIN_STARTS,
}
_FEATURES = {
    "use_dora": "DoRA",
    "modules_to_save": "whole trained modules",
    "trainable_token_indices": "added tokens",
    "target_parameters": "adapted experts",
    "alora_invocation_tokens": "activated LoRA",
    "init_lora_weights": "changed base weights; have PEFT convert it to plain LoRA as it saves",
}
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_HEAD_COPY = "lm_head.base_layer.weight"  # PEFT saves the frozen head beside its factors
_FLOATS = ("F32", "F16", "BF16", "F64")


@dataclass(frozen=True)
class Factors:
    """One adapted layer."""

    down: str  # the tensors' names: A is [rank, in], and B is [out, rank]
    up: str
    shape: tuple[int, int]  # [out, in]
    rank: int
    scale: float


class AdapterConfig(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    r: PositiveInt = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[re.Pattern[str], PositiveInt] = {}
    alpha_pattern: dict[re.Pattern[str], float] = {}

    @classmethod
    def read(cls, folder: Path) -> Self:
        fields = {k: v for k, v in read_json(folder / ADAPTER_CONFIG).items() if v is not None}
        for key, value in fields.items():
            known = key in cls.model_fields or key in _IDLE_KEYS
            if not (known or (value in _ONLY[key] if key in _ONLY else not value)):
                meaning = f" ({_FEATURES[key]})" if key in _FEATURES else ""
                setting = f"{key!s:.60} = {json.dumps(value):.80}"
                raise StartupError(f"it has {setting}, which is not supported{meaning}")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            fault = error.errors()[0]
            raise StartupError(f"its {fault['loc'][0]} is invalid: {fault['msg']}") from None
        except (OverflowError, RecursionError) as error:  # `re` raises these too
            raise StartupError(f"one of its patterns is invalid: {error}") from None

    def rank_of(self, module: str) -> int:
        return int(_first_match(self.rank_pattern, module, self.r))

    def scale_of(self, module: str) -> float:
        rank, alpha = (
            self.rank_of(module),
            _first_match(self.alpha_pattern, module, self.lora_alpha),
        )
        return float(alpha / (math.sqrt(rank) if self.use_rslora else rank))


def _first_match(patterns: dict[re.Pattern[str], Any], module: str, otherwise: float) -> Any:
    """A pattern must match all of the name from one of its dots on."""
    starts = [0, *(dot.end() for dot in re.finditer(r"\.", module))]
    for pattern, value in patterns.items():
        if any(pattern.fullmatch(module, start) for start in starts):
            return value
    return otherwise


def read_factors(folder: Path) -> dict[str, Factors]:
    """By the names that transformers gives the layers. It reads no tensor's values."""
    config, shapes = AdapterConfig.read(folder), _shapes(folder / ADAPTER_WEIGHTS)
    pairs: dict[str, dict[str, str]] = {}
    for name in shapes:
        if found := _FACTOR.fullmatch(name):
            pairs.setdefault(found[1], {})[found[2]] = name
        elif not name.endswith(_HEAD_COPY):
            tokens = re.search(r"embed|wte|lm_head", name)
            what = "added tokens and adapted embeddings are" if tokens else "that is"
            raise StartupError(f"it has the tensor {name:.200}; {what} not supported")
    factors = {}
    for module, pair in pairs.items():
        down, up = (shapes.get(pair.get(which, ""), ()) for which in "AB")
        rank = config.rank_of(module)
        if not (len(down) == len(up) == 2 and down[0] == up[1] == rank):
            raise StartupError(
                f"its config gives {module:.200} rank {rank}, but lora_A is {[*down] or 'missing'} "
                f"and lora_B is {[*up] or 'missing'}"
            )
        shape, scale = (up[0], down[1]), config.scale_of(module)
        factors[module] = Factors(pair["A"], pair["B"], shape, rank, scale)
    if not factors:
        raise StartupError("it adapts no layer")
    return factors


def _shapes(path: Path) -> dict[str, tuple[int, ...]]:
    try:
        with safe_open(path, "numpy") as file:
            parts = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            for name, part in parts.items():
                if part.get_dtype() not in _FLOATS:
                    raise StartupError(f"its tensor {name:.200} is {part.get_dtype()}")
            return {name: tuple(part.get_shape()) for name, part in parts.items()}
    except (SafetensorError, OSError) as error:
        raise StartupError(f"its {path.name} cannot be read as safetensors: {error}") from error
