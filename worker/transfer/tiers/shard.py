"""A rank's share of each lane. Blocks travel and rest by head, so any group can read them.

A shard that is not on the device has a label, and a rank takes in only what its identity calls for.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from msgspec import Struct
from torch import Tensor

from kvmesh.cluster.cache.format import CacheFormat
from kvmesh.cluster.cache.identity import CacheRankIdentity
from kvmesh.cluster.cache.layout import CacheLayout, Lane
from kvmesh.worker.kernels.arena import PartShape


class WrongShard(Exception):
    """It is not what this rank should hold."""


class ShardLabel(Struct, frozen=True, array_like=True, gc=False):
    """What some bytes are, in the words of whoever holds them."""

    format: CacheFormat
    span: bytes  # its hash
    lane: int
    layers: tuple[int, ...]
    first_head: int
    stop_head: int
    owner: CacheRankIdentity | None  # the rank that it is from; a file does not say


@dataclass(frozen=True)
class CacheShard:
    layout: CacheLayout
    identity: CacheRankIdentity
    shapes: Sequence[Sequence[PartShape]]  # for each lane

    @property
    def stage(self) -> int:
        return self.identity.pipeline_rank or 0

    def heads(self, lane: int) -> range:
        return _heads_of(self.identity, self.layout.lanes[lane])

    def moves(self, lane: int) -> bool:
        """Off the device, a lane that is the same on all ranks of a stage is its first's alone."""
        if not self.layout.has_lane(lane, self.stage):
            return False
        return not self.identity.tensor_parallel_rank or self.layout.lanes[lane].heads > 0

    def empty(self, lane: int, count: int) -> list[Tensor]:
        """Host tensors for `count` slots, in the portable form."""
        return [torch.empty((count, *part.shape), dtype=part.dtype) for part in self.shapes[lane]]

    def label(self, span: bytes, lane: int, heads: range) -> ShardLabel:
        """For some of this rank's own heads."""
        form, layers = self.layout.format, self.layout.lanes[lane].layers
        return ShardLabel(form, span, lane, layers, heads.start, heads.stop, self.identity)

    def check(self, label: ShardLabel, span: bytes, lane: int, heads: range) -> None:
        """Raises `WrongShard` unless the label is that of these heads, and they are this rank's."""
        wanted = self.label(span, lane, heads)
        for field in ("format", "span", "lane", "layers", "first_head", "stop_head"):
            if (found := getattr(label, field)) != getattr(wanted, field):
                raise WrongShard(f"its {field} is {found!r:.80}, not {getattr(wanted, field)!r}")
        for rank in filter(None, (label.owner, self.identity)):
            if not holds(_heads_of(rank, self.layout.lanes[lane]), heads):
                raise WrongShard(f"the heads {heads} are not those of {rank}")


def _heads_of(identity: CacheRankIdentity, lane: Lane) -> range:
    return lane.head_range(identity.tensor_parallel_rank or 0, identity.tensor_parallel_size or 1)


def holds(whole: range, heads: range) -> bool:
    return whole.start <= heads.start < heads.stop <= whole.stop


def cover(wanted: range, pieces: Sequence[range]) -> list[tuple[int, range]] | None:
    """Which heads to take from which piece to have all of `wanted`; None if some are missing."""
    taken, head = [], wanted.start
    while head < wanted.stop:
        holding = [index for index, piece in enumerate(pieces) if head in piece]
        if not holding:
            return None
        index = max(holding, key=lambda index: pieces[index].stop)
        taken.append((index, range(head, min(pieces[index].stop, wanted.stop))))
        head = pieces[index].stop
    return taken


def within(heads: range, whole: range) -> slice:
    """Where `heads` lie in a tensor that holds the heads `whole`."""
    return slice(heads.start - whole.start, heads.stop - whole.start)
