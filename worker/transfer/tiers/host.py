"""The host tier: a rank's shards of evicted blocks, in the portable form."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from kvmesh.worker.cache.sizing import PoolSize
from kvmesh.worker.cache.work import BlockRef, Demote
from kvmesh.worker.transfer.tiers.host_pages import HostPages
from kvmesh.worker.transfer.tiers.shard import CacheShard, ShardLabel, WrongShard


def host_pages(shard: CacheShard, costs: Sequence[int]) -> tuple[int, int]:
    """The bytes of this rank's pages on the host, and of its slots for hidden states."""
    *lanes, hidden = (
        sum(part.nbytes for part in parts) * shard.moves(lane)
        for lane, parts in enumerate(shard.shapes)
    )
    return max(-(-size // cost) for size, cost in zip(lanes, costs, strict=True)), hidden


class HostTier:
    """One thread uses it, in plan order, so a slot is never read before it is written.

    A slot's parts lie end to end across its pages.
    """

    def __init__(self, shard: CacheShard, size: PoolSize) -> None:
        self._shard = shard
        page, hidden = host_pages(shard, size.costs)
        self._pools = pools = HostPages(size.pages, page), HostPages(size.hidden_slots, hidden)
        self._pages = [*pools[:1] * len(size.costs), pools[1]]  # by lane
        # By lane, then slot: what it holds, and in which pages.
        self._slots: list[dict[int, tuple[ShardLabel, list[int]]]] = [{} for _ in self._pages]

    def write(self, demotes: Sequence[Demote], parts: Sequence[Tensor]) -> None:
        """Blocks of one lane."""
        lane = demotes[0].lane
        own = self._shard.regions[lane]
        for row, demote in enumerate(demotes):
            for kept, given in self._pieces(lane, demote.host_pages, parts, row):
                kept.copy_(given, non_blocking=True)
            label = self._shard.label(demote.span, lane, own)
            self._slots[lane][demote.host_slot] = label, demote.host_pages

    def spoil(self, demotes: Sequence[Demote]) -> None:
        """These did not arrive whole, so their slots hold no block until they are written again."""
        for demote in demotes:
            self._slots[demote.lane].pop(demote.host_slot, None)

    def read(self, blocks: Sequence[BlockRef], device: torch.device) -> list[Tensor]:
        """Blocks of one lane. Raises `WrongShard` if a slot holds anything else."""
        shard, lane = self._shard, blocks[0].lane
        parts = [
            torch.empty((len(blocks), *part.shape), dtype=part.dtype, device=device)
            for part in shard.shapes[lane]
        ]
        for row, block in enumerate(blocks):
            if block.slot not in self._slots[lane]:
                raise WrongShard("it never reached the host cache")
            label, pages = self._slots[lane][block.slot]
            shard.check(label, block.span.hash, lane, shard.regions[lane], shard.layout)
            for kept, wanted in self._pieces(lane, pages, parts, row):
                wanted.copy_(kept, non_blocking=True)
        return parts

    def _pieces(
        self, lane: int, pages: Sequence[int], parts: Sequence[Tensor], row: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Runs of bytes in a slot's pages, each beside the same run in that row of `parts`."""
        memory, done = self._pages[lane], 0
        for part in parts:
            rest = part[row].view(-1).view(torch.uint8)
            while len(rest):
                page, start = divmod(done, memory.page_bytes)
                kept = memory[pages[page]][start : start + len(rest)]
                yield kept, rest[: len(kept)]
                rest, done = rest[len(kept) :], done + len(kept)

    def pin_next(self) -> bool:
        """One more slab. Is any left that may be pinned?"""
        return any(pool.pin_next() for pool in self._pools)

    def close(self) -> None:
        for pool in self._pools:
            pool.unpin()
