"""Where a product keeps the LoRA factors of every adapter that its rank holds.

A product has parts, such as queries, keys and values. Each reads `inputs` columns of the product's
input, and adds `scale * up(down(x))` to its own columns of the result.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Part(NamedTuple):
    first_input: int
    first_output: int
    outputs: int


class Pair(NamedTuple):
    """On the CPU. No magnitude is above 1, so that they keep their precision in float16."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float


class Selection(NamedTuple):
    """Which slot each token uses. Both are int32, on the device."""

    rows: Tensor  # [T]
    row_slots: Tensor  # by row of the block tables; -1 is no adapter


class LowRankStore(Protocol):
    def write(self, slot: int, pairs: Sequence[Pair | None]) -> None:
        """One for each part. It may run on another thread, during steps that use other slots."""


class DenseLowRank:
    """A `LowRankStore` of plain tensors. Past a part's rank they hold anything."""

    def __init__(
        self,
        slots: int,
        rank: int,
        inputs: int,
        parts: Sequence[Part],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.parts = tuple(parts)
        outputs = max(part.first_output + part.outputs for part in parts)
        self.down = torch.zeros((slots, len(parts), rank, inputs), dtype=dtype, device=device)
        self.up = torch.zeros((slots, rank, outputs), dtype=dtype, device=device)
        self.ranks = torch.zeros((slots, len(parts)), dtype=torch.int32, device=device)
        self.scales = torch.zeros((slots, len(parts)), dtype=torch.float32, device=device)
        self.places = torch.tensor(self.parts, dtype=torch.int32).to(device)

    def write(self, slot: int, pairs: Sequence[Pair | None]) -> None:
        for place, (part, pair) in enumerate(zip(self.parts, pairs, strict=True)):
            if pair is not None:
                rank, dtype = len(pair.down), self.down.dtype
                self.down[slot, place, :rank] = pair.down.to(dtype)
                self.up[slot, :rank].narrow(1, *part[1:]).copy_(pair.up.T.to(dtype))
        self.ranks[slot] = torch.tensor([len(pair.down) if pair else 0 for pair in pairs])
        self.scales[slot] = torch.tensor([pair.scale if pair else 0.0 for pair in pairs])
