"""The passes over a rank's whole shard of the logits, batched in torch for any device.

They take float32 [n, columns], never wait for the device, and leave their input as it is.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from worker.sampling.noise import Key, gumbel, token_codes
from worker.sampling.shard import Shard


class Scan:
    """A winner is (logit, noise times temperature, token id); its score is the first two summed.

    A row that holds a NaN has a winner whose logit is NaN. Of equal scores the lowest id wins.
    """

    def __init__(self, shard: Shard) -> None:
        self.shard = shard
        self.codes = shard.upload(token_codes(shard.vocab_size), np.int32)

    def greedy(self, logits: Tensor, rows: list[int]) -> Tensor:
        """[len(rows), 3] winners."""
        best, columns = self.shard.take(logits, rows).max(1)
        return torch.stack([best, torch.zeros_like(best), columns + self.shard.ids.start], 1)

    def race(
        self, logits: Tensor, rows: list[int], temperatures: Sequence[float], keys: Sequence[Key]
    ) -> Tensor:
        """[len(rows), 3] winners."""
        shard = self.shard
        logits = shard.take(logits, rows)
        noise = gumbel(self.codes[shard.ids.start : shard.ids.stop], shard.upload(keys, np.int32))
        noise *= shard.upload(temperatures, np.float32)[:, None]
        # Measured from the peak, or a low temperature's noise would be rounded away.
        peak = logits.amax(1, keepdim=True).nan_to_num_()
        columns = (logits - peak).add_(noise).argmax(1, keepdim=True)
        winners = [logits.gather(1, columns), noise.gather(1, columns), columns + shard.ids.start]
        return torch.cat(winners, 1)

    def top(self, logits: Tensor, count: int) -> Tensor:
        """[n, count] ascending columns of the largest logits. Any of a tie may come last."""
        return logits.topk(count, sorted=False).indices.sort().values

    def mass(self, logits: Tensor, peaks: Tensor, temperatures: Tensor) -> Tensor:
        """[n, 1] sums of exp((logit - peak) / temperature)."""
        return (logits - peaks).div_(temperatures).exp_().sum(1, keepdim=True)

    def order(self, logits: Tensor) -> Tensor:
        """[n, columns] columns by falling logit, and ascending where logits are equal."""
        return logits.argsort(dim=1, descending=True, stable=True)
