"""Memory for weights and caches: mapped at once, resident only once written, on huge pages."""

import mmap
from contextlib import suppress

import torch
from torch import Tensor

HUGE_PAGE = 2 << 20
MAP_NORESERVE = 0x4000  # Linux's value; Python names it only from 3.13 on


def map_bytes(size: int) -> Tensor:
    """`size` zero bytes, which are unmapped when the last view of them is gone."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE
    mapping = mmap.mmap(-1, size + HUGE_PAGE, flags)
    with suppress(OSError):  # a Linux built without huge pages refuses the advice
        mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = torch.frombuffer(mapping, dtype=torch.uint8)
    start = -memory.data_ptr() % HUGE_PAGE
    return memory[start : start + size]


class Slabs:
    """Hands out memory end to end, so that matrices smaller than a huge page share one."""

    SLAB = 256 << 20

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        size += -size % 64
        if size > len(self._rest):
            self._rest = map_bytes(max(size, self.SLAB))
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken
