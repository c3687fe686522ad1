"""One rank's columns of the vocabulary, and the way host data reaches their device."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from kvmesh.worker.uploads import upload


@dataclass(frozen=True)
class VocabShard:
    vocab_size: int  # of the logits, over all ranks
    ids: range
    device: torch.device

    def columns(self, tokens: Iterable[int]) -> NDArray[np.int64]:
        """The columns of those of `tokens` that this rank holds, in their order."""
        columns = np.fromiter(tokens, np.int64) - self.ids.start
        return columns[(columns >= 0) & (columns < len(self.ids))]

    def upload(self, data: Any, dtype: DTypeLike) -> Tensor:
        return upload(data, dtype, self.device)
