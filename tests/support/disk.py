"""What a disk cache's files hold, whatever its index says, and ranks with a disk and no model."""

import json
import os
import sqlite3
from contextlib import closing, suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

import safetensors.torch
import torch
import xxhash

from kvmesh.cluster.cache.format import CacheFormat
from kvmesh.cluster.cache.hashing import PrefixHashes, root_hash
from kvmesh.cluster.cache.identity import CacheRepresentation, Tier
from kvmesh.cluster.cache.key import CacheKey
from kvmesh.cluster.cache.layout import HIDDEN_LANE, CacheLayout, Lane, LaneKind
from kvmesh.worker.cache.work import BlockRef, SpanInfo
from kvmesh.worker.kernels.arena import PartShape
from kvmesh.worker.transfer.tiers.disk.catalog import Catalog
from kvmesh.worker.transfer.tiers.disk.folder import CacheFolder
from kvmesh.worker.transfer.tiers.disk.header import DamagedPiece, Header, read_header
from kvmesh.worker.transfer.tiers.disk.tier import DiskTier
from kvmesh.worker.transfer.tiers.shard import CacheShard

BLOCK, HEADS, LAYERS = 16, 3, (0, 2, 3, 5)
PLAIN = ((torch.bfloat16, 4), (torch.bfloat16, 4))  # each part's type and last dimension
SCALED = ((torch.float8_e4m3fn, 4), (torch.int8, 4), (torch.float32, 2))


@dataclass(frozen=True)
class OnDisk:
    path: Path
    at: int
    header: Header

    @property
    def name(self):
        piece = self.header.piece
        return piece.span.hash, piece.lane, piece.extent

    def data(self):
        return self.path.read_bytes()[self.at : self.at + self.header.piece.size]

    def overwrite(self, offset, data):
        with self.path.open("r+b") as file:
            os.pwrite(file.fileno(), data, self.at + offset)

    def spoil(self, field):
        """Change the first character of a field of its header."""
        offset = self.data().index(f'"{field}":"'.encode()) + len(field) + 4
        self.overwrite(offset, b"4" if self.data()[offset] == ord("3") else b"3")


def files(folder):
    """Those that hold blocks, in either format."""
    return sorted([*folder.rglob("*.blocks"), *folder.rglob("*.safetensors")])


def pieces(folder):
    found = []
    for path in files(folder):
        with path.open("rb") as file, suppress(DamagedPiece):
            at = 0
            while at < path.stat().st_size:
                found.append(OnDisk(path, at, read_header(file.fileno(), at)))
                at += found[-1].header.piece.size
    return found


def names(folder):
    return {piece.name for piece in pieces(folder)}


def size_of(folder):
    return sum(path.stat().st_size for path in files(folder))


def counted(folder):
    """The bytes of blocks, by the index."""
    with closing(sqlite3.connect(folder / "v2" / "index.sqlite")) as index:
        return index.execute("SELECT bytes FROM state").fetchone()[0]


def holds_bytes(folder, data):
    """Whether any file at all has them, as they are or in hex."""
    contents = (path.read_bytes() for path in folder.rglob("*") if path.is_file())
    return any(data in content or data.hex().encode() in content for content in contents)


def write_as_format_1(source, target):
    """Each piece of one folder as a file of another, from the description of format 1."""
    for stored in pieces(source):
        piece, fingerprint = stored.header.piece, stored.header.metadata["fingerprint"]
        span, heads, tensors = piece.span, piece.extent.heads, safetensors.torch.load(stored.data())
        place = f"{span.start}-{span.hash.hex()}-{span.parent.hex()}"
        metadata = {
            "format": "kvmesh-block",
            "version": "1",
            "fingerprint": fingerprint,
            "name": f"{place}-{piece.lane}-{heads.start}-{heads.stop}.safetensors",
            "root": span.root.hex(),
            "tokens": span.tokens.hex(),
            "session_id": str(span.session_id),
        }
        digest = xxhash.xxh3_128(json.dumps(metadata, sort_keys=True).encode())
        for key, tensor in sorted(tensors.items()):
            digest.update(f"{key} {str(tensor.dtype)[6:]} {[*tensor.shape]}".encode())
            digest.update(tensor.view(torch.uint8).numpy().tobytes())
        block_size = stored.path.parent.parent.name.rpartition("-")[2]
        shelf = target / "v1" / f"{sha256(fingerprint.encode()).hexdigest()[:16]}-{block_size}"
        shelf.mkdir(parents=True, exist_ok=True)
        metadata["checksum"] = digest.hexdigest()
        safetensors.torch.save_file(tensors, shelf / metadata["name"], metadata)
    return target


@dataclass(frozen=True)
class AnyLayers(CacheShard):
    """The format allows a piece any set of layers, and not only a stage's run."""

    own: tuple

    def layers(self, lane):
        return () if lane else self.own


class DiskRank:
    """A rank's disk tier. Each block's values follow from its span, head, layer and position."""

    def __init__(
        self, root, rank=0, ranks=1, layers=LAYERS, parts=PLAIN, budget=2**30, model="model"
    ):
        lanes = (Lane(LaneKind.PAGED, CacheRepresentation.KEY_VALUE, LAYERS, HEADS), HIDDEN_LANE)
        self.layout = CacheLayout(CacheFormat(model, BLOCK), lanes, ranks)
        self._heads, self._layers, self._parts = lanes[0].head_range(rank, ranks), layers, parts
        own = [PartShape((len(self._heads), len(layers), BLOCK, n), kind) for kind, n in parts]
        self._shard = AnyLayers(self.layout, self.layout.rank_identity(rank), [own, []], layers)
        self.reports = []
        self.folder = CacheFolder(root, budget)
        self.tier = DiskTier(self.folder, self._shard, self.reports.append)
        self.catalog = Catalog(self.folder, self.layout, range(ranks))

    def hashes(self, tokens, salt=None):
        root = root_hash(self.layout.format.fingerprint, CacheKey(salt=salt))
        return PrefixHashes(root, tokens, BLOCK)

    def blocks(self, tokens, salt=None):
        hashes, blocks = self.hashes(tokens, salt), []
        for start in range(0, len(tokens), BLOCK):
            end, parent = min(start + BLOCK, len(tokens)), hashes.parent_of(start // BLOCK)
            own = hashes.between(start, end)
            span = SpanInfo(hashes.ending_at(end), parent, hashes.root, start, own, 2**64 - 1)
            blocks.append(BlockRef(span, 0, Tier.DISK, -1))
        return blocks

    def values(self, span):
        parts = []
        for index, (kind, width) in enumerate(self._parts):
            shape = (HEADS, max(LAYERS) + 1, BLOCK, width * kind.itemsize)
            count = torch.arange(torch.Size(shape).numel()).view(shape)
            whole = ((count + span.hash[0] + index) % 251).to(torch.uint8)
            parts.append(whole[[*self._heads]][:, [*self._layers]].view(kind))
        return parts

    def save(self, tokens, salt=None):
        self.tier.save([(block, self.values(block.span)) for block in self.blocks(tokens, salt)])

    def read(self, tokens, salt=None):
        """How many leading tokens can be read. Whatever is read must be right."""
        blocks = self.blocks(tokens, salt)
        into = self._shard.empty(0, len(blocks))
        failed = self.tier.read(blocks, into)
        for row, block in enumerate(blocks):
            for part, right in zip(into, self.values(block.span), strict=True):
                own = [
                    each[:, :, : block.span.length].view(torch.uint8) for each in (part[row], right)
                ]
                assert row in failed or torch.equal(*own)
        return min(failed) * BLOCK if failed else len(tokens)

    def find(self, tokens, salt=None):
        return self.catalog.find(self.hashes(tokens, salt), lambda _: False)

    def tend(self):
        while self.tier.tend():
            pass
