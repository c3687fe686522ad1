"""A piece is some heads and layers of one lane of one span. Its header says which, with no torch.

A piece has the layout of a safetensors file. One of format 1 was a file of its own, and keeps its
header when it is migrated.
"""

import os
import re
from collections.abc import Iterable, Iterator
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct

from kvmesh.cluster.cache.hashing import HASH_BYTES, TOKEN_BYTES, span_hash
from kvmesh.worker.cache.work import SpanInfo
from kvmesh.worker.transfer.tiers.disk import names

FORMAT = "kvmesh-block"
VERSION = 2
ALL_LAYERS = 0

# Start, hash, parent, lane, first head and end head.
NAME_1 = re.compile(r"(\d+)-([0-9a-f]{32})-([0-9a-f]{32})-(\d+)-(\d+)-(\d+)\.safetensors")
_USUAL_HEADER, _MOST_HEADER = 2**12, 2**20
_MOST_COUNT, _MOST_LAYER = 2**40, 2**14

_Count = Annotated[int, Meta(ge=0, le=_MOST_COUNT)]


class DamagedPiece(Exception):
    """It is not what was written, and may be deleted."""


class Extent(NamedTuple):
    """The part of a lane that a piece holds, or that a rank needs."""

    heads: range
    layers: int  # a bit for each global layer, or `ALL_LAYERS` that the lane has


class Piece(NamedTuple):
    span: SpanInfo
    lane: int
    extent: Extent
    size: int  # in bytes, with its header


class TensorEntry(Struct):
    dtype: str
    shape: list[_Count]
    data_offsets: tuple[_Count, _Count]  # from the end of the header


class Header(NamedTuple):
    piece: Piece
    metadata: dict[str, str]
    tensors: list[TensorEntry]
    size: int


def layer_bits(layers: Iterable[int]) -> int:
    return sum(1 << layer for layer in set(layers))


def describe(fingerprint: str, span: SpanInfo, lane: int, extent: Extent) -> dict[str, str]:
    """A new piece's metadata, but for its checksum."""
    return {
        "format": FORMAT,
        "version": str(VERSION),
        "fingerprint": fingerprint,
        "root": span.root.hex(),
        "parent": span.parent.hex(),
        "start": str(span.start),
        "tokens": span.tokens.hex(),
        "session_id": str(span.session_id),
        "lane": str(lane),
        "heads": f"{extent.heads.start}-{extent.heads.stop}",
        "layers": f"{extent.layers:x}",
    }


def encode_header(metadata: dict[str, str], tensors: list[TensorEntry]) -> bytes:
    entries = {str(index): entry for index, entry in enumerate(tensors)}
    text = msgspec.json.encode({"__metadata__": metadata, **entries})
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def read_header(descriptor: int, offset: int) -> Header:
    """The checksum covers it too, but is verified only when the tensors are read."""
    data = os.pread(descriptor, _USUAL_HEADER, offset)
    size = 8 + min(int.from_bytes(data[:8], "little"), _MOST_HEADER)
    if size > len(data):
        data = os.pread(descriptor, size, offset)
    try:
        entries = msgspec.json.decode(data[8:size], type=dict[str, msgspec.Raw])
        metadata = msgspec.json.decode(entries.pop("__metadata__"), type=dict[str, str])
        tensors = [
            msgspec.json.decode(entries[str(index)], type=TensorEntry)
            for index in range(len(entries))
        ]
        total = size + max(tensor.data_offsets[1] for tensor in tensors)
        return Header(_piece(metadata, total), metadata, tensors, size)
    except (msgspec.DecodeError, KeyError, ValueError, RecursionError) as error:
        raise DamagedPiece(f"its header is broken: {error!r:.200}") from error


def check_place(header: Header, shelf: str, file: str) -> None:
    """Other models and cache keys have other names, so a difference is damage."""
    span, fingerprint = header.piece.span, header.metadata["fingerprint"]
    block_size = names.block_size_of(shelf)
    if names.shelf_name(fingerprint, block_size) != shelf:
        raise DamagedPiece(f"its fingerprint is {fingerprint!r:.80}, not that of its folder")
    if span.root != names.root_of(file) or (not span.start and span.root != span.parent):
        raise DamagedPiece("its root is not that of its file")
    if not 0 < span.length <= block_size or span.start % block_size:
        raise DamagedPiece("its positions are not those of a block")


def pieces_in(descriptor: int, shelf: str, file: str, offset: int) -> Iterator[tuple[int, Piece]]:
    """Each piece from `offset` on, with its own, up to the first that is damaged or cut short."""
    size = os.fstat(descriptor).st_size
    while offset < size:
        header = read_header(descriptor, offset)
        check_place(header, shelf, file)
        if offset + header.piece.size > size:
            raise DamagedPiece("it is cut short")
        yield offset, header.piece
        offset += header.piece.size


def _piece(metadata: dict[str, str], size: int) -> Piece:
    if (kind := metadata["format"]) != FORMAT:
        raise DamagedPiece(f"its format is {kind!r:.80}, not {FORMAT!r}")
    if (version := metadata["version"]) not in ("1", str(VERSION)):
        raise DamagedPiece(f"its version is {version!r:.80}")
    fields = metadata if version != "1" else metadata | _fields_in(metadata["name"])
    root, parent, tokens = (bytes.fromhex(fields[name]) for name in ("root", "parent", "tokens"))
    start, lane, session_id = (int(fields[name]) for name in ("start", "lane", "session_id"))
    first, stop = map(int, fields["heads"].split("-"))
    layers = int(fields["layers"], 16)
    if not (
        fields["fingerprint"]
        and len(root) == len(parent) == HASH_BYTES
        and not len(tokens) % TOKEN_BYTES
        and all(0 <= number <= _MOST_COUNT for number in (start, lane, first, stop - first - 1))
        and 0 <= session_id < 2**64
        and 0 <= layers < 1 << _MOST_LAYER
    ):
        raise ValueError("a field is out of range")
    span = SpanInfo(span_hash(parent, tokens), parent, root, start, tokens, session_id)
    return Piece(span, lane, Extent(range(first, stop), layers), size)


def _fields_in(name: str) -> dict[str, str]:
    """What format 1 kept in a file's name. Its pieces hold every layer."""
    if not (found := NAME_1.fullmatch(name)):
        raise ValueError("its name is not that of a block")
    start, _, parent, lane, first, stop = found.groups()
    heads = f"{first}-{stop}"
    return {"start": start, "parent": parent, "lane": lane, "heads": heads, "layers": "0"}
