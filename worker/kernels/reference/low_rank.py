"""LoRA in plain torch: each adapter in turn, on its own tokens."""

from torch import Tensor

from kvmesh.worker.kernels.low_rank import DenseLowRank, Selection


def add_low_rank(out: Tensor, x: Tensor, store: DenseLowRank, selection: Selection) -> None:
    slots, inputs = selection.row_slots[selection.rows], store.down.shape[-1]
    for slot in slots[slots >= 0].unique().tolist():
        tokens = (slots == slot).nonzero()[:, 0]
        own = x[tokens].float()
        for place, rank in enumerate(store.ranks[slot].tolist()):
            first_input, *columns = store.parts[place]
            middle = own.narrow(1, first_input, inputs) @ store.down[slot, place, :rank].float().T
            up = store.up[slot, :rank].narrow(1, *columns).float()
            added = middle * store.scales[slot, place] @ up
            out.narrow(1, *columns).index_add_(0, tokens, added.to(out.dtype))
