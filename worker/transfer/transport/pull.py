"""One rank's pull of one lane: what to ask of which rank, and the checks on each reply."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from kvmesh.cluster.cache.layout import CacheLayout
from kvmesh.worker.cache.work import BlockRef, Lender
from kvmesh.worker.kernels.arena import PartShape
from kvmesh.worker.transfer.tiers.shard import (
    CacheShard,
    Place,
    Region,
    WrongShard,
    cover,
    region_of,
)
from kvmesh.worker.transfer.transport.channel import Channel, seconds_until
from kvmesh.worker.transfer.transport.links import PeerLinks
from kvmesh.worker.transfer.transport.messages import Parts, Read, Shipment
from kvmesh.worker.transfer.transport.staging import Buffer, Parcel, runs, shapes_of

Run = Sequence[int]  # blocks that travel together, as indexes among those of their fetch


def describe(shapes: Sequence[PartShape], count: int) -> Parts:
    """What a `Shipment` says of so many blocks in the portable form."""
    return [(str(part.dtype), (count, *part.shape)) for part in shapes]


def describe_in_place(form: str, views: Sequence[memoryview]) -> Parts:
    """What it says of blocks in their store's own form."""
    return [(form, (len(views), len(views[0])))]


@dataclass(frozen=True)
class Source:
    """One of the lender's ranks."""

    channel: Channel
    region: Region  # that is taken from it
    place: Place  # where that lies in this rank's slots


@dataclass(frozen=True)
class Pull:
    shard: CacheShard
    lenders_layout: CacheLayout
    lane: int
    blocks: dict[int, BlockRef]  # by their indexes in the fetch
    milestone: int
    sources: list[Source]
    deadline: float

    def staged_runs(self, indexes: Sequence[int]) -> list[Run]:
        size = sum(part.nbytes for part in self.shard.shapes[self.lane])
        return [indexes[run] for run in runs(len(indexes), size)]

    def ask(self, wanted: Sequence[Run], in_place: bool = False) -> None:
        """Ask every source for each of these runs."""
        for run in wanted:
            blocks, left = [self.blocks[index] for index in run], seconds_until(self.deadline)
            for source in self.sources:
                heads, layers = source.region
                bounds = heads.start, heads.stop, layers.start, layers.stop
                read = Read(self.milestone, blocks, *bounds, left, in_place)
                source.channel.send(read, self.deadline)

    def parcel(self, run: Run, buffer: Buffer) -> Parcel:
        return buffer.parcel(self.shard.shapes[self.lane], len(run))

    def shipment(self, run: Run, source: Source, parts: Parts | None = None) -> Shipment:
        """Its reply for the run. Raises unless it has the right labels, and these `parts`.

        None stands for those of the portable form.
        """
        shipment: Shipment = source.channel.receive(Shipment, self.deadline)
        parts = parts or describe(shapes_of(self.shard, self.lane, source.region), len(run))
        if shipment.parts != parts:
            raise WrongShard(f"its bytes have the shape {shipment.parts!r:.200}, not {parts}")
        for label, index in zip(shipment.labels, run, strict=True):
            span = self.blocks[index].span.hash
            self.shard.check(label, span, self.lane, source.region, self.lenders_layout)
        return shipment


@contextmanager
def open_pull(
    links: PeerLinks,
    shard: CacheShard,
    lender: Lender,
    blocks: dict[int, BlockRef],
    deadline: float,
) -> Iterator[Pull]:
    """Each head of each of this rank's layers comes from one of the lender's ranks."""
    lane = next(iter(blocks.values())).lane
    theirs = CacheLayout(shard.layout.format, shard.layout.lanes, lender.ranks, lender.cuts)
    wanted = shard.regions[lane]
    with ExitStack() as stack:
        sources = []
        for rank, region in _holders(theirs, lane, wanted):
            channel = stack.enter_context(links.channel(lender.group, rank, deadline))
            sources.append(Source(channel, region, region.place_in(wanted)))
        yield Pull(shard, theirs, lane, blocks, lender.milestone, sources, deadline)


def _holders(layout: CacheLayout, lane: int, wanted: Region) -> list[tuple[int, Region]]:
    """Which of a group's ranks to ask for which part of a region."""
    if layout.ranks % layout.stages or [*layout.cuts] != sorted({*layout.cuts}):
        raise LookupError(f"its {layout.ranks} ranks make no stages with the cuts {layout.cuts}")
    found = []
    for stage in (stage for stage in range(layout.stages) if layout.has_lane(lane, stage)):
        ranks = layout.ranks_of(stage)
        held = [region_of(layout, layout.rank_identity(rank), lane) for rank in ranks]
        ours, theirs = wanted.layers, held[0].layers
        layers = range(max(ours.start, theirs.start), min(ours.stop, theirs.stop))
        if ours and not layers:
            continue
        if (pieces := cover(wanted.heads, [region.heads for region in held])) is None:
            raise LookupError(f"its {layout.ranks} ranks do not hold all of this rank's heads")
        found += [(ranks[index], Region(heads, layers)) for index, heads in pieces]
    return found
