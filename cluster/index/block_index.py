"""A gateway's copy of what every group holds, kept up from snapshots and numbered events.

It stores one record for each span and group, and one for each span in a disk cache, however many
groups share that. The ids of a span's layers and ranks, and their locations, are derived when asked
for.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

from msgspec import Struct, structs

from kvmesh.cluster.cache.identity import CacheBlockId, Tier
from kvmesh.cluster.cache.layout import CacheLayout
from kvmesh.cluster.index.copies import CopyAdvice
from kvmesh.cluster.index.prompt import Prompt
from kvmesh.cluster.index.records import GroupSpans, SpanRecords, merged
from kvmesh.cluster.index.snapshot import decode_snapshot
from kvmesh.cluster.index.stores import DiskStores, Store
from kvmesh.cluster.index.table import HolderTable, Match
from kvmesh.cluster.protocol.messages import Load, Place, Snapshot, SpanRecord, Update


class Location(Struct, frozen=True):
    """Where one block rests."""

    group: str
    rank: int | None  # its number in the group; None for a block that every rank has
    tier: str  # "device", "host" or "disk"
    slot: int | None  # None on disk
    store_id: str | None  # of the disk folder; None in memory


@dataclass(slots=True)
class _Group:
    id: str
    layout: CacheLayout
    store_id: str | None
    table: HolderTable
    offset: int
    records: SpanRecords
    store: Store | None = None
    next_event: int = 0
    stale: bool = False  # events are missing, and no snapshot has made up for them yet

    def put(self, events: Iterable[SpanRecord]) -> None:
        record, index, offset = self.records.put, self.table.put, self.offset
        for event in events:
            known = record(event)
            if known or event.places:
                index(offset, event, known)
                if self.store is not None and known != bool(event.places):
                    self.store.count_shared(offset, event.hash, -1 if known else 1)

    def get(self, span: bytes) -> SpanRecord | None:
        own, stored = self.records.get(span), self.store.records.get(span) if self.store else None
        return merged(own, stored) if own and stored else own or stored

    def of_block(self, block: CacheBlockId) -> list[Place]:
        records = {record.hash: record for record in self.records.of_block(block)}
        for stored in self.store.records.of_block(block) if self.store else ():
            own = records.get(stored.hash)
            records[stored.hash] = merged(own, stored) if own else stored
        return [place for record in records.values() for place in record.places]

    def replace(self, records: list[SpanRecord]) -> None:
        kept = {record.hash for record in records}
        gone = [span for span in self.records.packed if span not in kept]
        held = filter(None, map(self.records.get, gone))
        self.put(structs.replace(record, places=()) for record in held)
        self.put(records)

    def locations(self, block: CacheBlockId, place: Place) -> list[Location]:
        tier = Tier(place.tier)
        slot, store = (None, self.store_id) if tier is Tier.DISK else (place.slot, None)
        ranks = self.layout.holders(block, tier)
        return [Location(self.id, rank, tier.name.lower(), slot, store) for rank in ranks]


class BlockIndex:
    """Where the cluster's blocks rest. Only `from_snapshot`, `locate` and `len` are public."""

    def __init__(self, advice: CopyAdvice | None = None) -> None:
        self.stores = DiskStores()
        self._advice = advice
        self._groups: dict[str, _Group] = {}
        self._tables: dict[CacheLayout, HolderTable] = {}

    @classmethod
    def from_snapshot(cls, data: bytes) -> Self:
        """Read the body of `GET /admin/index`, in msgpack or JSON.

        Raises `ValueError`, with the cause, if it is damaged or of a newer version.
        """
        index = cls()
        for group in decode_snapshot(data):
            index.add_group(group.id, group.layout, group.store_id)
            index.load(group.id, Snapshot(group.next_event, list(group.records()), Load()))
        return index

    def __len__(self) -> int:
        """The number of spans, each counted once for every group that holds it."""
        return sum(map(self.spans, self._groups))

    def locate(self, block: CacheBlockId) -> list[Location]:
        """Every place where the block rests. The time depends only on the number of groups."""
        return [
            location
            for group in self._groups.values()
            for place in group.of_block(block)
            if group.layout.has_block(place.lane, block)
            for location in group.locations(block, place)
        ]

    def add_group(self, group_id: str, layout: CacheLayout, store_id: str | None = None) -> None:
        """Start a group empty, expecting its event 0 or a snapshot."""
        self.remove_group(group_id)
        kind = CacheLayout(
            layout.format, layout.lanes, 1
        )  # groups of any shape hold the same spans
        if kind not in self._tables:
            self._tables[kind] = HolderTable(kind, self._advice)
        table = self._tables[kind]
        offset, records = table.join(group_id), SpanRecords(layout.block_size)
        store = self.stores.join(store_id, table, offset, records) if store_id else None
        self._groups[group_id] = _Group(group_id, layout, store_id, table, offset, records, store)

    def remove_group(self, group_id: str) -> None:
        group = self._groups.pop(group_id, None)
        if group is None:
            return
        group.replace([])
        if group.store is not None:
            self.stores.leave(group.store, group.offset)
        group.table.leave(group.offset)
        if not group.table.groups:
            del self._tables[group.table.layout]
        if self._advice is not None:
            self._advice.forget(group_id)

    def load(self, group_id: str, snapshot: Snapshot) -> bool:
        """Replace a group's records. True if another snapshot must be asked for."""
        group = self._groups[group_id]
        if snapshot.next_event < group.next_event:
            return group.stale  # overtaken by events, so it cannot mend a gap among them
        group.replace(snapshot.records)
        group.next_event = snapshot.next_event
        group.stale = False
        return False

    def apply(self, group_id: str, update: Update) -> bool:
        """Apply the events that are new. True, once for each gap, if a snapshot must be asked for.

        Events after a gap are applied too: each replaces a whole record, so it is right in itself.
        """
        group = self._groups[group_id]
        seen = group.next_event - update.first_event
        ask = seen < 0 and not group.stale
        group.stale |= ask
        group.put(update.events[seen:] if seen > 0 else update.events)
        group.next_event = max(group.next_event, update.first_event + len(update.events))
        return ask

    def spans(self, group_id: str) -> int:
        group = self._groups[group_id]
        return len(group.records.packed) + (group.store.beyond(group.offset) if group.store else 0)

    def holders(self, span_hash: bytes) -> dict[str, Tier]:
        tables = self._tables.values()
        return {group: tier for table in tables for group, tier in table.holders(span_hash)}

    def match(self, prompt: Prompt) -> dict[str, Match]:
        """The longest prefix that each group can resume from. Groups with none are left out."""
        matches: dict[str, Match] = {}
        for layout, table in self._tables.items():
            matches.update(table.match(prompt.hashes(layout)))
        return matches

    def blocks(
        self, group_id: str, prompt: Prompt, matched_len: int
    ) -> Iterator[tuple[CacheBlockId, Location]]:
        """The blocks behind a match, span by span. A block in two places comes twice."""
        group = self._groups[group_id]
        hashes = prompt.hashes(group.layout)
        for start in range(0, matched_len, hashes.block_size):
            span = hashes.ending_at(min(start + hashes.block_size, matched_len))
            if (record := group.get(span)) is None:
                continue  # a window has left it behind
            for place in record.places:
                for block in group.layout.block_ids(
                    place.lane, record.session_id, record.start, record.end
                ):
                    for location in group.locations(block, place):
                        yield block, location

    def capture(self) -> list[GroupSpans]:
        """A quick copy that later events do not change, so another thread may read it."""
        stored = {store: list(store.records.packed.values()) for store in self.stores}
        return [
            GroupSpans(
                group.id,
                group.layout,
                group.store_id,
                group.next_event,
                list(group.records.packed.values()),
                stored[group.store] if group.store else (),
            )
            for group in self._groups.values()
        ]
