"""LoRA in plain torch: all tokens through several slots at once, each keeping only its own."""

import torch
from torch import Tensor

from kvmesh.worker.kernels.low_rank import DenseLowRank, Selection

_RANKS_AT_ONCE = 1024


def add_low_rank(out: Tensor, x: Tensor, store: DenseLowRank, selection: Selection) -> None:
    slots, _, rank, inputs = store.down.shape
    own = selection.row_slots[selection.rows, None] == torch.arange(slots, device=x.device)
    within = torch.arange(rank, device=x.device) < store.ranks[..., None]  # [slots, parts, rank]
    size = max(1, _RANKS_AT_ONCE // rank)
    for place, (first_input, *columns) in enumerate(store.parts):
        wide = x.narrow(1, first_input, inputs).float()
        for some in (slice(first, first + size) for first in range(0, slots, size)):
            down = store.down[some, place].float() * store.scales[some, place, None, None]
            middle = wide @ down.flatten(0, 1).T
            middle.masked_fill_(~(own[:, some, None] & within[some, place]).flatten(1), 0)
            up = store.up[some].narrow(2, *columns).float().flatten(0, 1)
            out.narrow(1, *columns).add_(middle @ up)
