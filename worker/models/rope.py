"""Rotary position embeddings: a config's rope fields, and the table of angles that they give.

transformers picks the frequencies of `longrope` and `dynamic` by a sequence's current length, which
cached keys cannot follow. Here they are those of the longest sequence that the group serves.
"""

import math
from collections.abc import Mapping
from typing import Any, Literal, Self

import torch
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveFloat, model_validator
from torch import Tensor

_PART = "partial_rotary_factor"
_ORIGINAL = "original_max_position_embeddings"
_Type = Literal["default", "linear", "llama3", "yarn", "longrope", "dynamic", "proportional"]


class Rope(BaseModel):
    """`rope_parameters`, or the older `rope_scaling` together with `rope_theta`."""

    model_config = ConfigDict(frozen=True)

    rope_type: _Type = Field("default", validation_alias=AliasChoices("rope_type", "type"))
    rope_theta: float = Field(gt=1)
    partial_rotary_factor: float = Field(1.0, gt=0, le=1)
    factor: PositiveFloat = 1.0
    original_max_position_embeddings: int = Field(gt=0)
    # llama3
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    # yarn
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    # longrope: by how much each pair of dimensions is slowed, within the old context and beyond it
    short_factor: tuple[PositiveFloat, ...] = ()
    long_factor: tuple[PositiveFloat, ...] = ()
    llama_4_scaling_beta: float | None = None  # Mistral's `Temperature` is kept here

    @model_validator(mode="after")
    def _check_factor(self) -> Self:
        if (
            self.rope_type not in ("default", "proportional")
            and "factor" not in self.model_fields_set
        ):
            raise ValueError(f"{self.rope_type} rope scaling needs a factor")
        return self

    @classmethod
    def parse(cls, fields: dict[str, Any] | None, max_positions: int, **defaults: float) -> Self:
        given = {key: value for key, value in (fields or {}).items() if value is not None}
        if nested := [key for key, value in given.items() if isinstance(value, dict)]:
            raise ValueError(f"this family has one rope, not one for {nested[0]} layers")
        kind = given.get("rope_type", given.get("type"))
        if kind == "longrope" or (kind == "yarn" and _ORIGINAL in given):
            given.setdefault("factor", max_positions / given.get(_ORIGINAL, max_positions))
        if kind == "dynamic":
            given[_ORIGINAL] = max_positions
        return cls.model_validate({_ORIGINAL: max_positions, **defaults, **given})

    @property
    def reach(self) -> int:
        """The positions that scaling promises. YaRN is often added without raising the limit."""
        stretch = self.factor if self.rope_type == "yarn" else 1
        return int(self.original_max_position_embeddings * stretch)

    @property
    def furthest(self) -> int:
        """Past `reach`, a dynamic rope changes the angles of short sequences too."""
        return int(self.reach * (self.factor if self.rope_type == "dynamic" else 1))

    def tuned_length(self, positions: int) -> int:
        """The shortest context that has this one's frequencies; 0 if they are the config's own."""
        old = self.original_max_position_embeddings
        if positions <= old:
            return 0
        return {"longrope": old + 1, "dynamic": positions}.get(self.rope_type, 0)

    def width(self, head_dim: int) -> int:
        """How many of a head's dimensions turn."""
        dim = int(head_dim * self.partial_rotary_factor)
        if self.rope_type == "proportional" and head_dim % 2 == 0:
            dim -= dim % 2
        if dim % 2:
            raise ValueError(f"heads of size {head_dim} give the rope an odd size")
        sizes = {len(self.short_factor), len(self.long_factor)}
        if self.rope_type == "longrope" and sizes != {dim // 2}:
            raise ValueError(f"longrope's short_factor and long_factor need {dim // 2} values each")
        return dim

    def temperature(self, strength: float = 1.0) -> float:
        """YaRN's correction for the flatter attention of a stretched context."""
        return 1 + 0.1 * strength * math.log(max(self.factor, 1))

    def table(self, head_dim: int, positions: int, rows: int = 0) -> Tensor:
        """[rows or positions, R] for a context of `positions`, cosines then sines. The angles are
        float32, as in training."""
        steps = torch.arange(rows or positions, dtype=torch.float32)
        angles = torch.outer(steps, self._speeds(head_dim, positions))
        return torch.cat([angles.cos(), angles.sin()], 1).mul_(self.amplitude)

    def _speeds(self, head_dim: int, positions: int) -> Tensor:
        dim = self.width(head_dim)
        whole = head_dim if self.rope_type == "proportional" else dim  # its slowest pairs rest
        theta, beyond = self.rope_theta, positions / self.original_max_position_embeddings - 1
        if self.rope_type == "dynamic" and beyond > 0:
            theta *= (1 + self.factor * beyond) ** (dim / max(dim - 2, 1))
        periods = theta ** (torch.arange(0, dim, 2, dtype=torch.float32) / whole)
        if self.rope_type == "longrope":
            periods *= torch.tensor(self.long_factor if beyond > 0 else self.short_factor)
        speeds = 1 / periods
        return torch.lerp(speeds, speeds / self.factor, self._stretched(speeds))

    def _stretched(self, speeds: Tensor) -> Tensor:
        """How far each pair of dimensions is slowed, from 0 (not at all) to 1 (by `factor`)."""
        turns = speeds * (self.original_max_position_embeddings / math.tau)  # in the old context
        if self.rope_type == "llama3":
            band = max(self.high_freq_factor - self.low_freq_factor, 1e-6)
            return ((self.high_freq_factor - turns) / band).clamp(0, 1)
        if self.rope_type == "yarn":
            pairs = len(speeds)
            low, high = (  # the pairs that make that many turns
                pairs * math.log(float(turns[0]) / count, self.rope_theta)
                for count in (self.beta_fast, self.beta_slow)
            )
            if self.truncate:
                low, high = math.floor(low), math.ceil(high)
            low, high = max(low, 0), min(high, 2 * pairs - 1)
            return ((torch.arange(pairs) - low) / (high - low or 1e-3)).clamp(0, 1)
        return torch.full_like(speeds, self.rope_type in ("linear", "proportional"))

    @property
    def amplitude(self) -> float:
        """What a rotation multiplies a vector's length by."""
        if self.rope_type not in ("yarn", "longrope"):
            return 1.0
        if self.attention_factor is not None:
            return self.attention_factor
        if self.rope_type == "longrope":
            return math.sqrt(1 + math.log(max(self.factor, 1), self.reach))
        if self.mscale and self.mscale_all_dim:
            return self.temperature(self.mscale) / self.temperature(self.mscale_all_dim)
        return self.temperature()


def in_halves(dims: Tensor) -> Tensor:
    """Dimensions that a checkpoint turns with their neighbours, in the order that kernels turn."""
    return torch.cat([dims[..., ::2], dims[..., 1::2]], -1)


def effective_rope(config: Mapping[str, Any], partial: bool, layered: bool) -> dict[str, Any]:
    """A config whose rope fields hold what transformers takes from all their spellings.

    `partial`: the family can rotate a part of each head. `layered`: each type of layer has a rope.
    """

    def settle(rope: dict[str, Any]) -> dict[str, Any]:
        rope = dict(rope)
        kind = rope.get("rope_type", rope.get("type", "default"))
        if not partial:
            part = rope.pop(_PART, config.get(_PART))
            if kind != "default" and part not in (None, 1):
                raise ValueError(f"this family cannot have a {_PART} with {kind} rope scaling")
        if layered:
            rope.pop("truncate", None)
        elif kind in ("llama3", "yarn", "longrope") and config.get(_ORIGINAL) is not None:
            rope[_ORIGINAL] = config[_ORIGINAL]
        if rope.get("truncate", True) is None:
            rope["truncate"] = False
        if kind == "default" and rope.get("mscale_all_dim"):
            del rope["mscale_all_dim"]
        return rope

    settled = {key: value for key, value in config.items() if partial or key != _PART}
    for key in ("rope_scaling", "rope_parameters"):
        if isinstance(rope := config.get(key), dict):
            settled[key] = settle(rope) | {
                kind: settle(own) for kind, own in rope.items() if isinstance(own, dict)
            }
    return settled
