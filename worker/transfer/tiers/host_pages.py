"""The host tier's memory, which is pinned for a GPU a slab at a time, while it is in use."""

import logging
import mmap
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

log = logging.getLogger("kvmesh.cache")

SLAB_BYTES = 2**26


class HostPages:
    """CUDA refuses a copy that is only partly in one pinned range, so no page spans two slabs, and
    no two slabs share a page of the system's."""

    def __init__(self, count: int, page_bytes: int) -> None:
        self.page_bytes = page_bytes
        self._each = max(1, min(count, SLAB_BYTES // max(1, page_bytes)))
        size = -(-self._each * page_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
        total = -(-count * size // self._each // mmap.PAGESIZE) * mmap.PAGESIZE
        memory = torch.empty(total + mmap.PAGESIZE, dtype=torch.uint8)
        memory = memory[-memory.data_ptr() % mmap.PAGESIZE :][:total]
        self._slabs = memory.split(size) if total else ()
        self._pinned, self._refused = 0, False

    def __getitem__(self, page: int) -> Tensor:
        slab, place = divmod(page, self._each)
        return self._slabs[slab].narrow(0, place * self.page_bytes, self.page_bytes)

    def pin_next(self) -> bool:
        """Whether it has pinned one. No copy may be under way.

        It pins in place, since torch's own pinned allocator rounds sizes up to a power of two.
        """
        if self._refused or self._pinned == len(self._slabs):
            return False
        slab = self._slabs[self._pinned]
        # Or the driver would fault the memory in, while it may hold up the steps' launches.
        slab.numpy()[:: mmap.PAGESIZE] |= 0
        # A failure sticks to its thread, and would be raised by the next kernel launched there.
        with ThreadPoolExecutor(1) as thread:
            register = torch.cuda.cudart().cudaHostRegister
            status = int(thread.submit(register, slab.data_ptr(), slab.nbytes, 0).result())
        if status:
            log.warning("some of the host cache is not pinned (CUDA error %d), so slower", status)
        self._refused, self._pinned = bool(status), self._pinned + (not status)
        return not status

    def unpin(self) -> None:
        for slab in self._slabs[: self._pinned]:
            torch.cuda.cudart().cudaHostUnregister(slab.data_ptr())
        self._pinned = 0
