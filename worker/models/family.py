"""The base of every family: the config.json fields that all decoders have, and the usual layer."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt

from kvmesh.worker.kernels.interface import Activation
from kvmesh.worker.models.layers import Attention, Norm, Residual
from kvmesh.worker.models.layers.block import Sublayer
from kvmesh.worker.models.layers.head import Head
from kvmesh.worker.models.layers.layer_inputs import LayerInputs
from kvmesh.worker.models.rope import Rope, effective_rope

Entry = TypeVar("Entry")


class Family(BaseModel):
    """A subclass declares its further fields, with transformers' defaults, and writes `layer`.

    Type a field as a `Literal` to refuse the values that the family cannot run.
    """

    model_config = ConfigDict(frozen=True)

    norm_offset: ClassVar[float] = 0.0  # 1 if norms store their weight minus one
    renames: ClassVar[Mapping[str, str]] = {}  # parts of stored tensor names -> the usual ones
    # Inherited fields that transformers does not read for this family. They keep their defaults.
    ignored: ClassVar[frozenset[str]] = frozenset()
    partial_rope: ClassVar[bool] = False  # it can rotate only a part of each head
    layered_rope: ClassVar[bool] = False  # each type of layer has its own
    learned_positions: ClassVar[str | None] = None  # a table that is added to the embeddings
    usual_rope: ClassVar[Mapping[str, Any] | None] = None  # if the config has none

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 32768
    rms_norm_eps: PositiveFloat = 1e-6
    hidden_act: Literal["silu", "swish", "gelu_pytorch_tanh", "gelu_new"] = "silu"
    tie_word_embeddings: bool = False
    rope_theta: float = 10_000.0
    partial_rotary_factor: float = 1.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    is_causal: Literal[True] = True
    per_layer_config: dict[str, Any] | None = Field(None, max_length=0)

    @classmethod
    def read(cls, fields: Mapping[str, Any]) -> Self:
        """The model that transformers makes of a config's fields."""
        kept = {key: value for key, value in fields.items() if key not in cls.ignored}
        if cls.usual_rope and kept.get("rope_parameters") is None:
            kept["rope_parameters"] = dict(cls.usual_rope)
        return cls.model_validate(effective_rope(kept, cls.partial_rope, cls.layered_rope))

    @abstractmethod
    def layer(self, index: int) -> list[Residual]: ...

    def layers(self) -> list[list[Residual]]:
        return [self.layer(index) for index in range(self.num_hidden_layers)]

    def final_norm(self) -> Norm:
        return self.norm("norm")

    def layer_inputs(self) -> LayerInputs | None:
        return None

    def head(self) -> Head | None:
        """The MTP head that checkpoints may hold; the first, if they hold several."""
        return None

    def unused(self) -> tuple[str, ...]:
        """How the names begin of tensors that checkpoints may hold, and the model never reads."""
        return ()

    def logit_cap(self) -> float | None:
        """If given, logits become `cap * tanh(logits / cap)`."""
        return None

    @property
    def activation(self) -> Activation:
        return "gelu_tanh" if self.hidden_act.startswith("gelu") else "silu"

    @property
    def max_positions(self) -> int:
        """The context, unless `--max-model-len` sets it."""
        return max([self.max_position_embeddings, *(rope.reach for rope in self.ropes())])

    @property
    def most_positions(self) -> int:
        """The most that `--max-model-len` can ask for."""
        return max([self.max_positions, *(rope.furthest for rope in self.ropes())])

    def fixed_by(self, positions: int) -> dict[str, list[int]]:
        """What a context of that length adds to the config in the fingerprint; mostly nothing."""
        lengths = [rope.tuned_length(positions) for rope in self.ropes()]
        return {"kvmesh_rope_lengths": lengths} if any(lengths) else {}

    def norm(self, name: str) -> Norm:
        return Norm(name, self.rms_norm_eps, self.norm_offset)

    def rope(self) -> Rope:
        return Rope.parse(
            self.rope_scaling or self.rope_parameters,
            self.max_position_embeddings,
            rope_theta=self.rope_theta,
            partial_rotary_factor=self.partial_rotary_factor,
        )

    def ropes(self) -> list[Rope]:
        return [self.rope()]

    def attention(self, head_norms: bool = False, **options: Any) -> Attention:
        """Attention of the config's shape; `options` are further fields of `Attention`."""
        usual: dict[str, Any] = {
            "heads": self.num_attention_heads,
            "kv_heads": self.num_key_value_heads or self.num_attention_heads,
            "head_dim": self.head_dim or self.hidden_size // self.num_attention_heads,
            "rope": self.rope(),
        }
        if head_norms:
            usual |= {"q_norm": self.norm("q_norm"), "k_norm": self.norm("k_norm")}
        return Attention(**usual | options)

    def blocks(self, mixer: Sublayer, feed_forward: Sublayer) -> list[Residual]:
        """The usual layer, with a norm before each half."""
        return [
            Residual(self.norm("input_layernorm"), mixer),
            Residual(self.norm("post_attention_layernorm"), feed_forward),
        ]

    def layer_type(
        self, listed: Sequence[Entry] | None, index: int, otherwise: Entry, key: str = "layer_types"
    ) -> Entry:
        """An entry of the config's list for that key, if it has one."""
        if listed is not None and len(listed) < self.num_hidden_layers:
            raise ValueError(f"{key} has {len(listed)} of {self.num_hidden_layers} layers")
        return otherwise if listed is None else listed[index]
