"""The memory beneath the stores. All lanes of a model draw their slots from one arena of pages.

A slot is made of cells, which are what a kernel needs in one piece: one layer's block, or the
recurrent state of one key head of one layer. A page holds whole cells of one slot. So any free
pages can make a slot of any lane, and the arena never fragments.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kvmesh.worker.uploads import upload

ALIGN = 64  # of every cell, and of every part of one


@dataclass(frozen=True)
class PartShape:
    """One tensor of a cell, or of a slot in the portable form."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize


def cell_size(parts: Sequence[PartShape]) -> int:
    return sum(part.nbytes + -part.nbytes % ALIGN for part in parts)


@dataclass(frozen=True)
class Cells:
    """One store's memory. Cell c of slot s is `memory[places[c, s]]`.

    In an arena the rows of `memory` overlap, each ALIGN bytes after the last. Never use it whole.
    """

    memory: Tensor  # uint8 [places, the bytes of a cell]
    places: Tensor  # int64 [cells of a slot, slots]. Changed in place, so its address never does
    in_order: bool = False  # `places[c, s]` is always s * len(places) + c, and needs no lookup

    @classmethod
    def of(cls, memory: Tensor, cells: int, size: int) -> "Cells":
        """Slot after slot, in bytes that no other store shares."""
        order = torch.arange(len(memory) // size, device=memory.device)
        return cls(memory.view(-1, size), order.view(-1, cells).T.contiguous(), in_order=True)

    def views(self, parts: Sequence[PartShape]) -> list[Tensor]:
        """Each part of every cell, as [places, *shape]. Only the first dimension has gaps."""
        views, start = [], 0
        for part in parts:
            view = self.memory[:, start : start + part.nbytes].view(part.dtype)
            views.append(view.unflatten(1, part.shape))
            start += cell_size([part])
        return views

    def copy(self, sources: Tensor, targets: Tensor) -> None:
        words = self.memory.view(torch.int64)
        words[self.places[:, targets]] = words[self.places[:, sources]]


# Gives a store its memory, for that many cells in a slot of that many bytes each.
Allot = Callable[[int, int], Cells]


class Arena:
    """The first pages make slot 0, which is scratch, of every lane at once."""

    def __init__(
        self, new_bytes: Callable[[int], Tensor], pages: int, page_bytes: int, costs: Sequence[int]
    ) -> None:
        """A slot of lane n takes `costs[n]` of the `pages`."""
        self._scratch = max(costs)
        self._memory = new_bytes((self._scratch + pages) * page_bytes)
        self._pages, self._page_bytes, self._costs = pages, page_bytes, costs
        self._lanes: dict[int, Cells] = {}

    def allot(self, lane: int, cells: int, size: int) -> Cells:
        """An `Allot`, given the lane. Its slots hold nothing until `remap` gives them pages."""
        assert self._page_bytes // size * self._costs[lane] >= cells
        slots = 1 + self._pages // self._costs[lane]
        places = torch.zeros((cells, slots), dtype=torch.int64, device=self._memory.device)
        self._lanes[lane] = Cells(self._memory.unfold(0, size, ALIGN), places)
        self.remap(lane, [0], [range(-self._scratch, self._costs[lane] - self._scratch)])
        return self._lanes[lane]

    def remap(self, lane: int, slots: Sequence[int], pages: Sequence[Sequence[int]]) -> None:
        """Make each of these different slots of its pages. On a GPU this waits for nothing."""
        places, size = self._lanes[lane].places, self._lanes[lane].memory.shape[1]
        cells, in_a_page = torch.arange(len(places)), self._page_bytes // size
        starts = (torch.tensor(pages) + self._scratch) * self._page_bytes
        found = (starts[:, cells // in_a_page] + cells % in_a_page * size) // ALIGN
        columns = upload(
            torch.cat([torch.tensor([slots]), found.T]).numpy(), np.int64, places.device
        )
        places[:, columns[0]] = columns[1:]
