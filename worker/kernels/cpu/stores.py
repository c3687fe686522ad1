"""Paged caches in the layouts of csrc/attention/attention.h. The extension moves their bytes."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kvmesh.worker.kernels.arena import Cells, PartShape, cell_size
from kvmesh.worker.kernels.cpu import _native
from kvmesh.worker.kernels.cpu.addresses import address_of
from kvmesh.worker.kernels.cpu.coding import native_dtype
from kvmesh.worker.kernels.kv_types import LARGEST


class Blocks:
    """A `SlotStore` of keys and values, or of a latent. A cell is one layer's block, by head."""

    form = "cpu panels"

    def __init__(
        self,
        heads: int,
        block: int,
        dim: int,
        dtype: torch.dtype,
        latent: bool,
        new_cells: Callable[[int], Cells],
    ) -> None:
        self.latent = latent
        self._heads, self._block, self._dim, self._type = heads, block, dim, native_dtype(dtype)
        sizing = _native.Cache(0, 0, 0, 0, block, heads, dim, dim, self._type, latent)
        self.cells = new_cells(cell_size([PartShape((heads, sizing.head_bytes()), torch.uint8)]))
        self._layers = len(self.cells.places)
        self._first = self.native(0, heads, dim, dim)
        self._parts = [PartShape((heads, self._layers, block, dim), dtype)] * (1 if latent else 2)
        if dtype in LARGEST:
            self._parts.append(PartShape((heads, self._layers, block, 2), torch.float32))

    def read(self, slots: Tensor) -> list[Tensor]:
        parts = [torch.empty((len(slots), *part.shape), dtype=part.dtype) for part in self._parts]
        self.read_heads(slots.tolist(), slice(None), parts)
        return parts

    def read_heads(
        self,
        slots: Sequence[int],
        heads: slice,
        into: Sequence[Tensor],
        layers: slice = slice(None),
    ) -> None:
        chosen, memory = range(self._heads)[heads], self.cells.memory
        places = self.cells.places[layers]
        start = memory.data_ptr() + chosen.start * self._first.head_bytes()
        where = (start, places.data_ptr(), places.shape[1], memory.stride(0))
        shape = (self._block, len(chosen), self._dim, self._dim)
        some = _native.Cache(*where, *shape, self._type, self.latent)
        addresses = self._addresses(len(slots) * len(chosen) * len(places), into)
        some.read(len(places), list(slots), addresses)

    def views(
        self, slots: Sequence[int], heads: slice, layers: slice = slice(None)
    ) -> list[memoryview]:
        memory, head = self.cells.memory, self._first.head_bytes()
        chosen, stride = range(self._heads)[heads], memory.stride(0)
        flat = memory.as_strided([(len(memory) - 1) * stride + memory.shape[1]], [1]).numpy().data
        starts = self.cells.places.numpy()[layers, slots].T * stride + chosen.start * head
        size = len(chosen) * head
        return [flat[start : start + size] for start in starts.ravel().tolist()]

    def write(self, slots: Tensor, parts: Sequence[Tensor]) -> None:
        whole = [part.contiguous() for part in parts]
        addresses = self._addresses(len(slots) * self._heads * self._layers, whole)
        self._first.write(self._layers, slots.tolist(), addresses)

    def copy(self, sources: Tensor, targets: Tensor) -> None:
        self._first.copy(self._layers, sources.tolist(), targets.tolist())

    def native(self, layer: int, heads: int, key_dim: int, value_dim: int) -> _native.Cache:
        if not 0 <= layer < self._layers or (heads, key_dim) != (self._heads, self._dim):
            raise ValueError(f"this store has no layer {layer} with {heads} heads of {key_dim}")
        memory, places = self.cells.memory, self.cells.places[layer]
        where = (memory.data_ptr(), places.data_ptr(), len(places), memory.stride(0))
        shape = (self._block, heads, key_dim, value_dim)
        return _native.Cache(*where, *shape, self._type, self.latent)

    def _addresses(self, rows: int, parts: Sequence[Tensor]) -> list[int]:
        """A row is one head of one layer's block."""
        return [
            address_of(part, rows * torch.Size(own.shape[2:]).numel(), own.dtype)
            for part, own in zip(parts, self._parts, strict=True)
        ]
