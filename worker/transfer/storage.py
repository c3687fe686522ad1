"""The tiers of one rank, and how threads beside the step loop reach them."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import torch
from torch import Tensor

from kvmesh.cluster.cache.layout import LaneKind
from kvmesh.worker.cache.work import BlockRef
from kvmesh.worker.transfer.faults import attempt
from kvmesh.worker.transfer.tiers.device import DeviceStores
from kvmesh.worker.transfer.tiers.disk.tier import DiskTier
from kvmesh.worker.transfer.tiers.host import HostTier
from kvmesh.worker.transfer.tiers.shard import CacheShard
from kvmesh.worker.transfer.tiers.side_stream import SideStream

CPU = torch.device("cpu")


class RankStorage:
    def __init__(
        self, shard: CacheShard, device: DeviceStores, host: HostTier, disk: DiskTier | None
    ) -> None:
        self.shard, self.device, self.host, self.disk = shard, device, host, disk
        self.side = SideStream(device.device)
        self.pinned = device.device.type == "cuda"  # whether host buffers should be
        self._host_thread = ThreadPoolExecutor(1, "kvmesh-host")

    def in_turn(self, action: Callable[[], object]) -> None:
        """Run it on the one thread that touches the host tier, which keeps to plan order."""
        self._host_thread.submit(attempt, "a transfer", action)

    def pin_in_background(self) -> None:
        """A slab at a time, each in turn. Copies are right meanwhile, but slower."""

        def pin() -> None:
            if self.host.pin_next():
                with suppress(RuntimeError):  # it has been closed
                    self.in_turn(pin)

        if self.pinned:
            self.in_turn(pin)

    def read_host(self, blocks: Sequence[BlockRef], timeout: float) -> list[Tensor]:
        """From any other thread: copies of blocks of one lane, once it is their turn."""
        return self._host_thread.submit(self.host.read, blocks, CPU).result(timeout)

    def read_disk(self, blocks: Sequence[BlockRef], into: Sequence[Tensor]) -> list[int]:
        """Returns the rows that could not be read."""
        assert self.disk is not None
        return self.disk.read(blocks, into)

    def blank_tails(self, blocks: Sequence[BlockRef], parts: Sequence[Tensor]) -> None:
        """Past its last token, a short block holds what an earlier request left in its place."""
        layout = self.shard.layout
        if layout.lanes[blocks[0].lane].kind is LaneKind.PAGED:
            for row, block in enumerate(blocks):
                if block.span.length < layout.block_size:
                    for part in parts:  # [blocks, heads, layers, tokens, ...]
                        part.view(torch.uint8).numpy()[row, :, :, block.span.length :] = 0

    def close(self) -> None:
        self._host_thread.shutdown(cancel_futures=True)
        self.host.close()
