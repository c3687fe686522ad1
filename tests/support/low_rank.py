"""Compares a back end's LoRA products with plain arithmetic."""

import torch

from kvmesh.worker.kernels.low_rank import Pair, Part, Selection


def low_rank_case(kernels, tokens, inputs, outputs, most_rank, by_head=False):
    """What the back end gives, and what it should. Slots held larger adapters before."""
    starts = torch.tensor([0, *outputs]).cumsum(0).tolist()
    parts = [Part(n * inputs * by_head, starts[n], count) for n, count in enumerate(outputs)]
    store, dtype = kernels.low_rank_store(3, most_rank, inputs, parts), kernels.activation_dtype

    def pair(part, rank):
        shapes = (rank, inputs), (part.outputs, rank)
        down, up = (torch.randint(-64, 65, shape) / 64 for shape in shapes)  # exact in any type
        return Pair(down, up, (rank * max(inputs, 1)) ** -0.5) if rank else None

    slots = []
    for slot, ranks in enumerate([(most_rank,) * 3, (1, 0, 3), (0, most_rank - 1, 2)]):
        store.write(slot, [pair(part, most_rank) for part in parts])
        slots.append([pair(part, rank) for part, rank in zip(parts, ranks, strict=False)])
        store.write(slot, slots[-1])
    row_slots = torch.tensor([2, -1, 0, 1, 0, -1], dtype=torch.int32)
    rows = ((torch.arange(tokens) * 5 + 2) % 6).int()
    x = torch.randn(tokens, parts[-1].first_input + inputs + 16).to(dtype)
    out = torch.randn(tokens, starts[-1]).to(dtype)
    expected = out.double()
    for token, slot in enumerate(row_slots[rows].tolist()):
        for part, each in zip(parts, slots[slot], strict=True):
            if slot >= 0 and each is not None:
                own = x[token].double().narrow(0, part.first_input, inputs)
                added = each.up.double() @ (each.down.double() @ own) * each.scale
                expected[token].narrow(0, *part[1:]).add_(added)
    x, out, *selection = (each.to(kernels.device) for each in (x, out, rows, row_slots))
    kernels.add_low_rank(out, x[:, :-16], store, Selection(*selection))
    return out.cpu(), expected.to(dtype)
