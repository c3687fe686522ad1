"""Host buffers through which runs of blocks pass on their way to and from the device.

They are small enough to stay in a CPU's cache, and are used again, since fresh memory page-faults.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from kvmesh.worker.kernels.arena import PartShape
from kvmesh.worker.transfer.tiers.shard import CacheShard, Place, Region
from kvmesh.worker.transfer.transport.channel import seconds_until
from kvmesh.worker.transfer.transport.messages import MOST_BLOCKS

RUN_BYTES = 2**23
_HUGE_PAGE = 2**21

Extent = tuple[int, int]  # an offset in a buffer, and a length


def shapes_of(shard: CacheShard, lane: int, region: Region) -> list[PartShape]:
    """The parts of a block of only that region."""
    first = (len(region.heads), len(region.layers)) if region.layers else (len(region.heads),)
    return [PartShape((*first, *p.shape[len(first) :]), p.dtype) for p in shard.shapes[lane]]


def runs(count: int, block_bytes: int) -> list[slice]:
    """Cuts a list of blocks into runs that fit a buffer."""
    step = min(max(1, RUN_BYTES // block_bytes), MOST_BLOCKS)
    return [slice(first, first + step) for first in range(0, count, step)]


def buffer_bytes(shard: CacheShard) -> int:
    return max(RUN_BYTES, *(sum(part.nbytes for part in parts) for parts in shard.shapes))


class Parcel:
    """The start of a buffer, seen as some blocks in the portable form."""

    def __init__(self, memory: Tensor, shapes: Sequence[PartShape], count: int) -> None:
        sizes = [count * shape.nbytes for shape in shapes]
        if sum(sizes) > len(memory):
            raise ValueError(f"{count} blocks are more than one run may hold")
        self.parts = [
            piece.view(shape.dtype).view(count, *shape.shape)
            for piece, shape in zip(memory[: sum(sizes)].split(sizes), shapes, strict=True)
        ]
        self.nbytes = sum(sizes)
        self._shapes, self._count = shapes, count

    def extents(self, place: Place) -> list[Extent]:
        """Where some of its heads and layers lie: by part, then by block, then by head."""
        heads = range(self._shapes[0].shape[0])[place.heads]
        all_layers = place.layers == slice(None)
        if all_layers and len(heads) == self._shapes[0].shape[0]:
            return [(0, self.nbytes)]
        extents, start = [], 0
        for shape in self._shapes:
            size = shape.nbytes
            head = size // shape.shape[0]
            if all_layers:
                firsts, length = [heads.start * head], len(heads) * head
            else:
                layers, layer = range(shape.shape[1])[place.layers], head // shape.shape[1]
                firsts = [number * head + layers.start * layer for number in heads]
                length = len(layers) * layer
            rows = range(start, start + self._count * size, size)
            extents += [(row + first, length) for row in rows for first in firsts]
            start += self._count * size
        return extents


def _pinned(size: int) -> Tensor:
    return torch.zeros(size, dtype=torch.uint8, pin_memory=True)


def _on_huge_pages(size: int) -> Tensor:
    """numpy asks Linux for them, and torch does not. Another process reads them much faster."""
    memory = np.empty(size + _HUGE_PAGE, np.uint8)
    memory = memory[-memory.ctypes.data % _HUGE_PAGE :][:size]
    memory.fill(0)
    return torch.from_numpy(memory)


class Buffer:
    def __init__(self, size: int, pinned: bool) -> None:
        self.memory = _pinned(size) if pinned else _on_huge_pages(size)
        self.address = self.memory.data_ptr()
        self._bytes = self.memory.numpy().data
        self._used = 0
        self._last: tuple[Sequence[PartShape], int, Parcel] | None = None

    def parcel(self, shapes: Sequence[PartShape], count: int) -> Parcel:
        if self._last is None or self._last[:2] != (shapes, count):
            self._last = (shapes, count, Parcel(self.memory, shapes, count))
        parcel = self._last[2]
        self._used = max(self._used, parcel.nbytes)
        return parcel

    def views(self, extents: Sequence[Extent]) -> list[memoryview]:
        return [self._bytes[start : start + length] for start, length in extents]

    def wipe(self) -> None:
        self.memory.numpy()[: self._used] = 0
        self._used = 0


class Staging:
    """At most so many buffers, each made when it is first needed."""

    def __init__(self, shard: CacheShard, most: int, pinned: bool) -> None:
        self._size, self._pinned = buffer_bytes(shard), pinned
        self._room = threading.Semaphore(most)
        self._free: list[Buffer] = []

    @contextmanager
    def buffer(self, deadline: float) -> Iterator[Buffer]:
        if not self._room.acquire(timeout=seconds_until(deadline)):
            raise TimeoutError("every staging buffer is in use")
        try:
            try:
                buffer = self._free.pop()  # the one most likely to be in the CPU's cache
            except IndexError:
                buffer = Buffer(self._size, self._pinned)
            try:
                yield buffer
            finally:
                self._free.append(buffer)
        finally:
            self._room.release()
