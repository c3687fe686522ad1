"""The loads, their prompts, and the least time that a machine's limits allow for each."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

Prompts = list[list[int]]
_FIRST_PLAIN_TOKEN = 1000  # lower ids include special tokens


@dataclass(frozen=True)
class Load:
    name: str
    users: int
    shared: int  # tokens that all prompts begin with
    own: int
    output: int

    def prompts(self, vocab_size: int, run: int) -> Prompts:
        """The same for every server, but new for every run, so that none is found cached."""
        generator = random.Random(f"{self.name} {run}")

        def tokens(count: int) -> list[int]:
            return generator.choices(range(_FIRST_PLAIN_TOKEN, vocab_size), k=count)

        prefix = tokens(self.shared)
        return [prefix + tokens(self.own) for _ in range(self.users)]


WARM_UP = Load("warm-up", 4, 0, 160, 16)


@dataclass(frozen=True)
class Limits:
    bytes_per_second: float
    flops: float


@dataclass(frozen=True)
class Shape:
    """What a token costs in a Llama model with 16-bit weights and cache."""

    vocab_size: int
    layer_weights: int  # of all layers
    head_weights: int
    last_mlp_weights: int  # of those of the layers; a prompt needs them for its last token only
    key_flops: int  # for one query to attend to one position, in all layers
    key_bytes: int

    @classmethod
    def read(cls, folder: Path) -> "Shape":
        config = json.loads((folder / "config.json").read_text())
        hidden, layers = config["hidden_size"], config["num_hidden_layers"]
        heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        dim = config.get("head_dim") or hidden // heads
        layer = hidden * (2 * (heads + kv_heads) * dim + 3 * config["intermediate_size"])
        return cls(
            vocab_size=config["vocab_size"],
            layer_weights=layers * layer,
            head_weights=hidden * config["vocab_size"],
            last_mlp_weights=3 * hidden * config["intermediate_size"],
            key_flops=4 * layers * heads * dim,
            key_bytes=4 * layers * kv_heads * dim,
        )

    def floor(self, load: Load, limits: Limits) -> float:
        """Seconds, if the shared prefix is computed and read once, prefill runs at the matrix
        rate, and each decode step takes the longer of its reading and its arithmetic."""
        users, prompt = load.users, load.shared + load.own
        tokens = load.shared + users * load.own
        pairs = sum(range(load.shared + 1)) + users * sum(range(load.shared + 1, prompt + 1))
        flops = 2 * (tokens * self.layer_weights + users * self.head_weights)
        flops -= 2 * (tokens - users) * self.last_mlp_weights
        seconds = (flops + pairs * self.key_flops) / limits.flops
        weights = self.layer_weights + self.head_weights
        for step in range(1, load.output):
            read = 2 * weights + (tokens + users * step) * self.key_bytes
            flops = users * (2 * weights + (prompt + step) * self.key_flops)
            seconds += max(read / limits.bytes_per_second, flops / limits.flops)
        return seconds
