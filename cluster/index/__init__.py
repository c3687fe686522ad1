"""The global block index: which groups hold which prefixes, and where each block rests."""

from cluster.index.block_index import BlockIndex, GroupSpans, Location
from cluster.index.copies import CopyAdvice
from cluster.index.prompt import Prompt
from cluster.index.snapshot import SnapshotError, decode_snapshot, encode_snapshot
from cluster.index.table import NO_MATCH, Match

__all__ = [
    "NO_MATCH",
    "BlockIndex",
    "CopyAdvice",
    "GroupSpans",
    "Location",
    "Match",
    "Prompt",
    "SnapshotError",
    "decode_snapshot",
    "encode_snapshot",
]
