"""What the ranks tell each other about their logits: one method for each `LogitsReturnPolicy`.

Each is one collective, and gives every rank the same result. Token ids travel as float32, which is
exact for any vocabulary under 16 million.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvmesh.cluster.cache.layout import split
from kvmesh.worker.distributed.collectives import Collectives
from kvmesh.worker.sampling.scan import Scan


@dataclass(frozen=True)
class Candidates:
    """The best tokens of each whole row, by falling logit and then rising id."""

    logits: Tensor  # [n, count]
    tokens: Tensor  # [n, count]
    peaks: Tensor  # [n, 1]: the largest logit, or NaN if the row holds one
    mass: Tensor  # [n, 1]: the row's sum of exp((logit - peak) / temperature), if asked for


class CandidateExchange:
    def __init__(self, scan: Scan, collectives: Collectives) -> None:
        self.scan = scan
        self.shard = scan.shard
        self.collectives = collectives
        size = collectives.size
        self._widths = [len(split(self.shard.vocab_size, rank, size)) for rank in range(size)]
        self.widest = self._widths[0]

    def one_each(self, own: Tensor) -> Tensor:
        """A few numbers for each row -> [ranks, n, numbers]."""
        return self.collectives.all_gather(own)

    def best(self, winners: Tensor) -> Tensor:
        """Each rank's [n, 3] winners -> those of the whole rows."""
        if self.collectives.size == 1:
            return winners
        every = self.one_each(winners)
        # argmax takes a NaN if there is one, and else the first of equals, which has the lowest id.
        ranks = every[..., :2].sum(2, keepdim=True, dtype=torch.float64).argmax(0, keepdim=True)
        return every.gather(0, ranks.expand(1, -1, 3))[0]

    def top(self, logits: Tensor, count: int, temperatures: Tensor | None) -> Candidates:
        """The best `count` or more of each row, with its mass if given [n, 1] temperatures."""
        if count >= min(self._widths):
            return self.full(logits, temperatures)
        columns = self.scan.top(logits, count)
        peaks = logits.amax(1, keepdim=True)
        own = [
            logits.gather(1, columns),
            columns + self.shard.ids.start,
            peaks,
            self._mass(logits, peaks, temperatures),
        ]
        gathered = self.collectives.all_gather(torch.cat(own, 1)).transpose(0, 1)  # [n, ranks, *]
        values, tokens, rank_peaks, masses = (
            part.flatten(1) for part in gathered.split([count, count, 1, 1], 2)
        )
        peaks = rank_peaks.amax(1, keepdim=True)
        if temperatures is not None:
            masses = masses * ((rank_peaks - peaks) / temperatures).exp()
        order = self.scan.order(values)[:, :count]
        mass = masses.sum(1, keepdim=True)
        return Candidates(values.gather(1, order), tokens.gather(1, order).long(), peaks, mass)

    def full(self, logits: Tensor, temperatures: Tensor | None) -> Candidates:
        logits = self.whole(logits)
        order = self.scan.order(logits)
        peaks = logits.amax(1, keepdim=True)
        mass = self._mass(logits, peaks, temperatures)
        return Candidates(logits.gather(1, order), order, peaks, mass)

    def whole(self, logits: Tensor) -> Tensor:
        """This rank's [n, columns] -> [n, vocabulary]."""
        if len(self._widths) == 1:
            return logits
        missing = self.widest - logits.shape[1]
        shards = self.collectives.all_gather(pad(logits, (0, missing)) if missing else logits)
        return torch.cat([shards[r, :, :width] for r, width in enumerate(self._widths)], 1)

    def _mass(self, logits: Tensor, peaks: Tensor, temperatures: Tensor | None) -> Tensor:
        if temperatures is None:
            return torch.ones_like(peaks)
        # A shard whose tokens are all forbidden has a peak of -inf.
        return self.scan.mass(logits, peaks.nan_to_num(), temperatures)
