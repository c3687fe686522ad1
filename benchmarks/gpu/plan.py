"""The model and the sizes of the loads: the real ones, and tiny ones for a rehearsal on the CPU."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from kvmesh.cluster.config.serve import ServeConfig

# What a stage yields: a name, with samples of a measurement or the words for a check that passed.
Findings = Iterator[tuple[str, list[float] | str]]

ITEMSIZE = 2
# The quantised weights that are timed: their code, and how many inputs share a scale.
WEIGHTS = {"int4": 128, "fp4": 32, "int8": 2**16, "fp8": 128}


class CheckFailed(Exception):
    """A result is wrong, or a measurement did not measure what it claims to."""


def require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise CheckFailed(otherwise)


@dataclass(frozen=True)
class Shape:
    """A Llama, under the names that config.json uses."""

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    vocab_size: int

    @property
    def layer_weights(self) -> int:
        """Of all layers' matrices."""
        heads = 2 * (self.num_attention_heads + self.num_key_value_heads)
        width = heads * self.head_dim + 3 * self.intermediate_size
        return self.num_hidden_layers * self.hidden_size * width

    @property
    def kv_bytes(self) -> int:
        """For each token."""
        return self.num_hidden_layers * self.attention_bytes("auto")

    def attention_bytes(self, kv: str) -> int:
        """What one layer keeps of a token. An 8-bit vector has a float32 scale."""
        vector = self.head_dim * ITEMSIZE if kv == "auto" else self.head_dim + 4
        return 2 * self.num_key_value_heads * vector

    def decode_bytes(self, users: int, context: int) -> int:
        """The least that a step reads: the layers, the output head, and every user's keys."""
        weights = self.layer_weights + self.vocab_size * self.hidden_size
        return weights * ITEMSIZE + users * context * self.kv_bytes

    def prefill_operations(self, tokens: int) -> int:
        """Two for each multiply-add. Attention counts only the causal half, and the last layer's
        feed-forward only the last token."""
        heads = self.num_hidden_layers * self.num_attention_heads
        unneeded = (tokens - 1) * 3 * self.hidden_size * self.intermediate_size
        return 2 * (tokens * (self.layer_weights + heads * self.head_dim * tokens) - unneeded)

    def write(self, folder: Path) -> None:
        """A checkpoint with no weights, whose tokenizer has a word for every id."""
        folder.mkdir()
        fixed = {"model_type": "llama", "max_position_embeddings": 2**17, "rope_theta": 500000.0}
        fixed |= {"rms_norm_eps": 1e-5, "tie_word_embeddings": False, "eos_token_id": 0}
        (folder / "config.json").write_text(json.dumps(asdict(self) | fixed))
        words = sorted(pre_tokenizers.ByteLevel.alphabet())
        words += [f"Ġw{number}" for number in range(len(words), self.vocab_size)]
        tokenizer = Tokenizer(models.BPE({word: id for id, word in enumerate(words)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.save(str(folder / "tokenizer.json"))


@dataclass(frozen=True)
class Plan:
    folder: Path
    device: str = "cuda"
    dtype: str = "bfloat16"
    shape: Shape = Shape(4096, 14336, 32, 32, 8, 128, 128256)
    users: int = 256
    context: int = 1024  # the mean over a decode run
    output: int = 128
    prefill: int = 8192
    restored: int = 32000
    checked_prompt: int = 1500
    repeats: int = 3
    long_users: int = 64  # for attention alone
    long_context: int = 4096

    @classmethod
    def rehearsal(cls, folder: Path) -> "Plan":
        shape = Shape(32, 64, 2, 4, 2, 16, 512)
        return cls(folder, "cpu", "float16", shape, 4, 128, 64, 256, 1024, 40, 2, 3, 200)

    @property
    def shared_context(self) -> int:
        """How much of `context` all users have in common, in the load that shares a prefix."""
        return (self.context - self.output) * 7 // 8

    @property
    def speculating_users(self) -> list[int]:
        return sorted({1, min(16, self.users // 2), self.users})

    @property
    def model(self) -> Path:
        return self.folder / "model"

    @property
    def short_model(self) -> Path:
        """The same shape with two layers, for checks that load it more than once."""
        return self.folder / "short"

    def write_models(self) -> None:
        self.shape.write(self.model)
        replace(self.shape, num_hidden_layers=2).write(self.short_model)

    def config(self, **settings: object) -> ServeConfig:
        common = {"model": str(self.model), "load_format": "dummy", "max_num_seqs": self.users}
        common |= {"device": self.device, "dtype": self.dtype, "host_cache": 0}
        return ServeConfig.model_validate(common | settings)

    def flags(self, **settings: object) -> list[str]:
        """`config`, for `kvmesh serve`."""
        given = self.config(**settings).model_dump(exclude_unset=True)
        model = given.pop("model")
        return [model, *(f"--{name.replace('_', '-')}={value}" for name, value in given.items())]
