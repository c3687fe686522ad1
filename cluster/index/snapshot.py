"""The index as a file, in msgpack or JSON. Users store these, so version 1 must stay readable.

The structures here are the format. They repeat those of the stream on purpose, which may change.
Version 2 adds stages and expert ranks, and a file that has neither is written as version 1.
"""

import zlib
from collections.abc import Iterable
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from kvmesh.cluster.cache.format import CacheFormat
from kvmesh.cluster.cache.hashing import HASH_BYTES
from kvmesh.cluster.cache.identity import CacheRepresentation, Tier
from kvmesh.cluster.cache.layout import CacheLayout, Lane, LaneKind
from kvmesh.cluster.index.records import GroupSpans, pack_record
from kvmesh.cluster.protocol.messages import Place, SpanRecord
from kvmesh.cluster.protocol.wire import UNDECODABLE

FORMAT = "kvmesh-index"
VERSION = 2

_Count = Annotated[int, Meta(ge=0)]
_Positive = Annotated[int, Meta(ge=1)]
_Hash = Annotated[bytes, Meta(min_length=HASH_BYTES, max_length=HASH_BYTES)]
T = TypeVar("T")


class SnapshotError(ValueError):
    """The bytes are not a snapshot that this version can read. The message says why."""


class _StoredLane(Struct):
    kind: LaneKind
    representation: CacheRepresentation | None
    layers: tuple[_Count, ...]
    heads: _Count
    window: _Count


class _StoredSpan(Struct, gc=False):
    hash: _Hash
    parent: _Hash
    start: _Count
    end: _Positive
    session_id: _Count
    places: list[tuple[_Count, Tier, int]]  # lane, tier, slot


class _StoredGroup(Struct, omit_defaults=True):
    id: str
    fingerprint: str
    block_size: _Positive
    ranks: _Positive
    lanes: list[_StoredLane]
    store_id: str | None
    next_event: _Count
    spans: list[_StoredSpan]
    cuts: tuple[_Positive, ...] = ()
    expert_parallel: bool = False


class _StoredHeader(Struct):
    format: str
    version: int


class _StoredFile(_StoredHeader):
    checksum: int  # CRC-32 of `groups` as msgpack, whichever encoding the file has
    groups: list[_StoredGroup]


def encode_snapshot(groups: Iterable[GroupSpans], encoding: Literal["msgpack", "json"]) -> bytes:
    stored = [_store(group) for group in groups]
    version = VERSION if any(group.cuts or group.expert_parallel for group in stored) else 1
    file = _StoredFile(FORMAT, version, _checksum(stored), stored)
    return msgspec.json.encode(file) if encoding == "json" else msgspec.msgpack.encode(file)


def decode_snapshot(data: bytes) -> list[GroupSpans]:
    """Read either encoding."""
    header = _decode(data, _StoredHeader)
    if header.format != FORMAT:
        raise SnapshotError(f"not an index snapshot: its format is {header.format!r:.80}")
    if not 1 <= header.version <= VERSION:
        raise SnapshotError(
            f"the index snapshot has version {header.version}, and this kvmesh reads versions "
            f"1 to {VERSION}: use the kvmesh that wrote it, or a newer one"
        )
    file = _decode(data, _StoredFile)
    if file.checksum != _checksum(file.groups):
        raise SnapshotError("the index snapshot is damaged: its checksum does not match")
    return [_restore(group) for group in file.groups]


def _decode(data: bytes, shape: type[T]) -> T:
    text = data.removeprefix(b"\xef\xbb\xbf").lstrip()
    try:
        if text.startswith(b"{"):
            return msgspec.json.decode(text, type=shape)
        return msgspec.msgpack.decode(data, type=shape)
    except UNDECODABLE as error:
        raise SnapshotError(f"not an index snapshot, or a damaged one: {error!s:.200}") from error


def _checksum(groups: list[_StoredGroup]) -> int:
    try:
        return zlib.crc32(msgspec.msgpack.encode(groups))
    except OverflowError as error:
        raise SnapshotError(f"the index snapshot is damaged: {error}") from error


def _store(group: GroupSpans) -> _StoredGroup:
    layout = group.layout
    return _StoredGroup(
        id=group.id,
        fingerprint=layout.format.fingerprint,
        block_size=layout.block_size,
        ranks=layout.ranks,
        lanes=[msgspec.convert(lane, _StoredLane, from_attributes=True) for lane in layout.lanes],
        store_id=group.store_id,
        next_event=group.next_event,
        spans=[
            _StoredSpan(
                r.hash,
                r.parent,
                r.start,
                r.end,
                r.session_id,
                [(place.lane, place.tier, place.slot) for place in r.places],
            )
            for r in group.records()
        ],
        cuts=layout.cuts,
        expert_parallel=layout.expert_parallel,
    )


def _restore(group: _StoredGroup) -> GroupSpans:
    lanes = tuple(msgspec.convert(lane, Lane, from_attributes=True) for lane in group.lanes)
    used = {lane for span in group.spans for lane, _, _ in span.places}
    if max(used, default=0) >= len(lanes) or all(lane.kind is LaneKind.HIDDEN for lane in lanes):
        raise SnapshotError(f"the index snapshot is damaged: group {group.id!r} lacks a lane")
    if group.ranks % (len(group.cuts) + 1) or [*group.cuts] != sorted({*group.cuts}):
        raise SnapshotError(f"the index snapshot is damaged: group {group.id!r} has wrong stages")
    records = [
        SpanRecord(
            s.hash, s.parent, s.start, s.end, s.session_id, tuple(Place(*p) for p in s.places)
        )
        for s in group.spans
    ]
    form = CacheFormat(group.fingerprint, group.block_size)
    layout = CacheLayout(form, lanes, group.ranks, group.cuts, group.expert_parallel)
    packed = list(map(pack_record, records))
    return GroupSpans(group.id, layout, group.store_id, group.next_event, packed)
