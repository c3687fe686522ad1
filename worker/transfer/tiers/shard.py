"""A rank's share of each lane. Blocks travel and rest by head and layer, for any group to read.

A shard that is not on the device has a label, and a rank takes in only what its identity calls for.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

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


class Place(NamedTuple):
    """Within the first two dimensions of a slot's parts."""

    heads: slice
    layers: slice


class Region(NamedTuple):
    """Some heads of some layers of a lane."""

    heads: range
    layers: range  # places among the lane's layers. The hidden lane has none

    def place_in(self, whole: "Region") -> Place:
        """Where it lies in a slot that holds `whole`."""
        layers = slice(None) if self.layers == whole.layers else within(self.layers, whole.layers)
        return Place(within(self.heads, whole.heads), layers)


def region_of(layout: CacheLayout, identity: CacheRankIdentity, lane: int) -> Region:
    rule, stage = layout.lanes[lane], identity.pipeline_rank or 0
    first, stop = (bisect_left(rule.layers, n, key=layout.stage_of) for n in (stage, stage + 1))
    return Region(_heads_of(identity, rule), range(first, stop))


@dataclass(frozen=True)
class CacheShard:
    layout: CacheLayout
    identity: CacheRankIdentity
    shapes: Sequence[Sequence[PartShape]]  # for each lane; none if other stages have it all

    @cached_property
    def regions(self) -> list[Region]:
        """This rank's, by lane."""
        return [region_of(self.layout, self.identity, n) for n in range(len(self.layout.lanes))]

    @cached_property
    def rank(self) -> int:
        ranks = self.layout.ranks_of(self.identity.pipeline_rank or 0)
        return ranks[self.identity.tensor_parallel_rank or 0]

    @cached_property
    def _moved(self) -> list[bool]:
        return [self.rank in self.layout.keepers(lane) for lane in range(len(self.layout.lanes))]

    def heads(self, lane: int) -> range:
        return self.regions[lane].heads

    def layers(self, lane: int, region: Region | None = None) -> tuple[int, ...]:
        """The global numbers of this rank's, or of the region's."""
        places = (region or self.regions[lane]).layers
        return self.layout.lanes[lane].layers[places.start : places.stop]

    def moves(self, lane: int) -> bool:
        return self._moved[lane]

    def check_holds(self, lane: int, region: Region) -> None:
        own = self.regions[lane]
        if not holds(own.heads, region.heads):
            raise WrongShard(f"this rank has the heads {own.heads}, not {region.heads}")
        if not (holds(own.layers, region.layers) or own.layers == region.layers):
            raise WrongShard(f"this rank has the layers {own.layers}, not {region.layers}")
        if not self.shapes[lane]:
            raise WrongShard("this rank has nothing of the lane")

    def empty(self, lane: int, count: int) -> list[Tensor]:
        """Host tensors for `count` slots, in the portable form."""
        return [torch.empty((count, *part.shape), dtype=part.dtype) for part in self.shapes[lane]]

    def label(self, span: bytes, lane: int, region: Region) -> ShardLabel:
        """For a part of this rank's own region."""
        form, layers, heads = self.layout.format, self.layers(lane, region), region.heads
        return ShardLabel(form, span, lane, layers, heads.start, heads.stop, self.identity)

    def check(
        self, label: ShardLabel, span: bytes, lane: int, region: Region, source: CacheLayout
    ) -> None:
        """Raises `WrongShard` unless the label is the region's, and that is this rank's to hold.

        It must be its owner's too, in a group with the layout `source`.
        """
        wanted = self.label(span, lane, region)
        for field in ("format", "span", "lane", "layers", "first_head", "stop_head"):
            if (found := getattr(label, field)) != getattr(wanted, field):
                raise WrongShard(f"its {field} is {found!r:.80}, not {getattr(wanted, field)!r}")
        self.check_holds(lane, region)
        if (owner := label.owner) is None:
            return
        if not holds(_heads_of(owner, self.layout.lanes[lane]), region.heads):
            raise WrongShard(f"the heads {region.heads} are not those of {owner}")
        stages = {source.stage_of(n) for n in (*label.layers[:1], *label.layers[-1:])}
        if (stages or {source.stages - 1}) != {owner.pipeline_rank or 0}:
            raise WrongShard(f"the layers {label.layers} are not those of {owner}")


def _heads_of(identity: CacheRankIdentity, lane: Lane) -> range:
    return lane.head_range(identity.tensor_parallel_rank or 0, identity.tensor_parallel_size or 1)


def holds(whole: range, some: range) -> bool:
    return whole.start <= some.start < some.stop <= whole.stop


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


def within(some: range, whole: range) -> slice:
    """Where some heads or layers lie in a tensor that holds those of `whole`."""
    return slice(some.start - whole.start, some.stop - whole.start)
