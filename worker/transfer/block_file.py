"""The disk cache's files: some heads of one lane of one span, as checksummed safetensors.

Users keep these files across upgrades. docs/caching.md describes the format; a change to it needs a
new version, and a reader for the old one.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import safetensors
import safetensors.torch
import torch
import xxhash
from torch import Tensor

from cluster.hashing import TOKEN_BYTES, span_hash
from cluster.layout import CacheLayout
from worker.plan import SpanInfo

FORMAT = "kvmesh-block"
VERSION = 1

_NAME = re.compile(r"(\d+)-([0-9a-f]{32})-([0-9a-f]{32})-(\d+)-(\d+)-(\d+)\.safetensors")


class DamagedFile(Exception):
    """It is not what was written, and may be deleted."""


class ForeignFile(Exception):
    """It is another model's, another program's or a later version's, and is left alone."""


@dataclass(frozen=True, slots=True)
class BlockName:
    """The name holds what the collector needs, so that it can order files without opening them."""

    start: int
    hash: bytes
    parent: bytes
    lane: int
    heads: range

    @classmethod
    def parse(cls, name: str) -> Self | None:
        if not (found := _NAME.fullmatch(name)):
            return None
        start, own, parent, lane, first, stop = found.groups()
        heads = range(int(first), int(stop))
        return cls(int(start), bytes.fromhex(own), bytes.fromhex(parent), int(lane), heads)

    def __str__(self) -> str:
        place = f"{self.start}-{self.hash.hex()}-{self.parent.hex()}"
        return f"{place}-{self.lane}-{self.heads.start}-{self.heads.stop}.safetensors"


def encode(name: BlockName, span: SpanInfo, layout: CacheLayout, parts: Sequence[Tensor]) -> bytes:
    tensors = {str(index): part.contiguous() for index, part in enumerate(parts)}
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "fingerprint": layout.fingerprint,
        "name": str(name),
        "root": span.root.hex(),
        "tokens": span.tokens.hex(),
        "session_id": str(span.session_id),
    }
    metadata["checksum"] = _checksum(metadata, tensors)
    return safetensors.torch.save(tensors, metadata)


def read_span(path: Path, name: BlockName, layout: CacheLayout) -> SpanInfo:
    """From the header alone. The checksum is verified when the tensors are read."""
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise DamagedFile(str(error)) from error
    return _span(metadata, name, layout, path.stat().st_mtime)


def read_parts(path: Path, name: BlockName, layout: CacheLayout) -> list[Tensor]:
    data = path.read_bytes()
    try:
        tensors = safetensors.torch.load(data)
        metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]
    except (safetensors.SafetensorError, ValueError, KeyError) as error:
        raise DamagedFile(str(error)) from error
    _span(metadata, name, layout, 0.0)
    if metadata.pop("checksum", None) != _checksum(metadata, tensors):
        raise DamagedFile("its checksum does not match")
    return [tensors[str(index)] for index in range(len(tensors))]


def _span(metadata: Mapping[str, str], name: BlockName, layout: CacheLayout, at: float) -> SpanInfo:
    if metadata.get("format") != FORMAT:
        raise ForeignFile("it is not a kvmesh block")
    if metadata.get("version") != str(VERSION):
        raise ForeignFile(f"its format version is {metadata.get('version')!r}, not {VERSION}")
    if metadata.get("fingerprint") != layout.fingerprint:
        raise ForeignFile("it was computed by another model")
    try:
        root, tokens = bytes.fromhex(metadata["root"]), bytes.fromhex(metadata["tokens"])
        session_id = int(metadata["session_id"])
    except (KeyError, ValueError) as error:
        raise DamagedFile(f"its header is broken: {error!r}") from error
    if (
        metadata.get("name") != str(name)
        or span_hash(name.parent, tokens) != name.hash
        or not 0 < len(tokens) <= layout.block_size * TOKEN_BYTES
        or not 0 <= session_id < 2**64
        or name.lane >= len(layout.lanes)
    ):
        raise DamagedFile("its header does not match its name")
    return SpanInfo(name.hash, name.parent, root, name.start, tokens, session_id, 1, at)


def _checksum(metadata: Mapping[str, str], tensors: Mapping[str, Tensor]) -> str:
    digest = xxhash.xxh3_128(json.dumps(metadata, sort_keys=True).encode())
    for key, tensor in sorted(tensors.items()):
        digest.update(
            f"{key} {str(tensor.dtype).removeprefix('torch.')} {[*tensor.shape]}".encode()
        )
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
