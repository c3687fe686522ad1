"""Reads this rank's shards of lent blocks, from whichever tier has them, for a peer's pull."""

from collections.abc import Sequence
from itertools import groupby

from torch import Tensor

from kvmesh.cluster.cache.identity import Tier
from kvmesh.worker.cache.work import BlockRef
from kvmesh.worker.transfer.milestones import Milestones
from kvmesh.worker.transfer.storage import RankStorage
from kvmesh.worker.transfer.tiers.shard import Place, Region
from kvmesh.worker.transfer.tiers.side_stream import Mark
from kvmesh.worker.transfer.transport.channel import seconds_until
from kvmesh.worker.transfer.transport.messages import Read, Shipment
from kvmesh.worker.transfer.transport.pull import describe, describe_in_place
from kvmesh.worker.transfer.transport.staging import Buffer, shapes_of


class Supplier:
    def __init__(self, storage: RankStorage, milestones: Milestones) -> None:
        self._storage = storage
        self._milestones = milestones

    def supply(
        self, read: Read, buffer: Buffer | None, deadline: float
    ) -> tuple[Shipment, list[memoryview]]:
        """A transport's `Supply`. Rank 0 holds the blocks leased."""
        shard, blocks, lane = self._storage.shard, read.blocks, read.blocks[0].lane
        if lane not in range(len(shard.shapes)) or any(block.lane != lane for block in blocks):
            raise LookupError("the blocks are not of one lane of this model")
        heads = range(read.first_head, read.stop_head)
        region = Region(heads, range(read.first_layer, read.stop_layer))
        shard.check_holds(lane, region)
        labels = [shard.label(block.span.hash, lane, region) for block in blocks]
        place = region.place_in(shard.regions[lane])
        mark = self._milestones.wait(read.milestone, seconds_until(deadline))
        if buffer is None:
            views = self._in_place(blocks, place)
            return Shipment(labels, describe_in_place(self._storage.device.form, views)), views
        shapes, first = shapes_of(shard, lane, region), 0
        parcel = buffer.parcel(shapes, len(blocks))
        for _, alike in groupby(blocks, lambda block: block.tier):
            rows = slice(first, first := first + len(list(alike)))
            whole = rows.stop - rows.start == len(blocks)
            into = parcel.parts if whole else [part[rows] for part in parcel.parts]
            self._gather(blocks[rows], place, into, mark, deadline)
        self._storage.blank_tails(blocks, parcel.parts)
        return Shipment(labels, describe(shapes, len(blocks))), buffer.views([(0, parcel.nbytes)])

    def _in_place(self, blocks: list[BlockRef], place: Place) -> list[memoryview]:
        size = self._storage.shard.layout.block_size
        if any(block.tier is not Tier.DEVICE or block.span.length != size for block in blocks):
            raise LookupError("only whole blocks on the device can be read in place")
        return self._storage.device.views(blocks[0].lane, [block.slot for block in blocks], place)

    def _gather(
        self,
        blocks: list[BlockRef],
        place: Place,
        into: Sequence[Tensor],
        mark: Mark,
        deadline: float,
    ) -> None:
        """Blocks of one lane and tier."""
        storage, lane = self._storage, blocks[0].lane
        if blocks[0].tier is Tier.DEVICE:
            with storage.side.after(mark):
                storage.device.read_place(lane, [block.slot for block in blocks], place, into)
            return
        if blocks[0].tier is Tier.HOST:
            found = storage.read_host(blocks, seconds_until(deadline))
        elif storage.read_disk(blocks, found := storage.shard.empty(lane, len(blocks))):
            raise FileNotFoundError("a block has gone from the disk cache")
        for target, part in zip(into, found, strict=True):
            target.copy_(part[:, place.heads, place.layers])
