"""The LoRA adapters that one rank holds: a slot for each, beside every product that can be adapted.

As the model loads, each such product becomes a site. A weight remembers which rows and columns of
which layer it is, so an adapter is cut just as the base is, on any layout of ranks.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from kvmesh.worker.kernels.interface import Kernels
from kvmesh.worker.kernels.low_rank import LowRankStore, Pair, Part, Selection

Product = Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Origin:
    """What a weight is a part of."""

    bank: "AdapterBank"
    layer: str  # the usual name of its matrix
    shape: tuple[int, int]  # the whole [out, in]
    rows: Tensor | range
    columns: range
    transposed: bool = False  # the product takes those rows as its inputs

    def pick(self, outputs: Tensor | slice) -> Self:
        rows = self.rows
        if isinstance(rows, range) and isinstance(outputs, slice):
            return replace(self, rows=rows[outputs])
        return replace(self, rows=torch.as_tensor(rows, dtype=torch.int64, device="cpu")[outputs])

    @property
    def sizes(self) -> tuple[int, int]:
        """The product's inputs and outputs."""
        sizes = len(self.columns), len(self.rows)
        return sizes[::-1] if self.transposed else sizes

    def cut(self, whole: Pair) -> Pair:
        rows = _as_slice(self.rows) if isinstance(self.rows, range) else self.rows
        down, up = whole.down[:, _as_slice(self.columns)], whole.up[rows]
        return Pair(up.T, down.T, whole.scale) if self.transposed else Pair(down, up, whole.scale)


def _as_slice(some: range) -> slice:
    return slice(some.start, some.stop, some.step)


class _Site(NamedTuple):
    store: LowRankStore
    origins: Sequence[Origin]


class AdapterBank:
    def __init__(self, kernels: Kernels, slots: int, rank: int, rows: int) -> None:
        """`rows` are those of the block tables, apart from the scratch row."""
        self.slots, self.rank = slots, rank
        self.shapes: dict[str, tuple[int, int]] = {}  # of the layers that this rank has a part of
        self.row_slots = torch.full((rows + 1,), -1, dtype=torch.int32, device=kernels.device)
        self._kernels = kernels
        self._sites: list[_Site] = []
        self._selection: Selection | None = None

    def adapted(
        self, product: Product, origins: Sequence[Origin], by_head: bool = False
    ) -> Product:
        """`origins` give its outputs in turn. All read one input, or `by_head` each its own."""
        parts, first, inputs = [], 0, origins[0].sizes[0]
        for place, origin in enumerate(origins):
            parts.append(Part(place * inputs * by_head, first, origin.sizes[1]))
            first += origin.sizes[1]
            self.shapes[origin.layer] = origin.shape
        store = self._kernels.low_rank_store(self.slots, self.rank, inputs, parts)
        self._sites.append(_Site(store, origins))

        def run(x: Tensor) -> Tensor:
            out = product(x)
            if self._selection is not None:
                self._kernels.add_low_rank(out, x, store, self._selection)
            return out

        return run

    @contextmanager
    def applied(self, rows: Tensor) -> Iterator[None]:
        """Inside, products take each token's adapter by its row. Outside they take none."""
        self._selection = Selection(rows, self.row_slots)
        try:
            yield
        finally:
            self._selection = None

    @property
    def in_use(self) -> bool:
        return self._selection is not None

    def narrow(self, tokens: Tensor) -> None:
        """From here on the products see only these of the step's tokens."""
        if self._selection is not None:
            self._selection = Selection(self._selection.rows[tokens], self.row_slots)

    def write(self, slot: int, pairs: Mapping[str, Pair]) -> None:
        """Whole layers by their names. It may run beside steps that do not use the slot."""
        for store, origins in self._sites:
            own = [each.cut(pairs[each.layer]) if each.layer in pairs else None for each in origins]
            store.write(slot, own)
