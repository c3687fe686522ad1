"""What a decoder is a stack of: blocks that each add their body's result to the residual stream.

A body is a description. Loading it gives a function that makes only kernel calls, sums over ranks
and views, with no wait for the device, so that a back end can record and replay it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from kvmesh.cluster.cache.layout import Lane
from kvmesh.worker.kernels.batch import Batch
from kvmesh.worker.kernels.interface import Kernels, SlotStore, Storage
from kvmesh.worker.models.weight import Linear, Weight
from kvmesh.worker.models.weight_slicer import WeightSlicer

# [T, hidden] -> this rank's term of a sum over the ranks, [T, hidden]
Run = Callable[[Tensor, Batch, Sequence[SlotStore]], Tensor]
# [T, n], and perhaps a residual to add it to first, as in `Kernels.rms_norm`
Normalize = Callable[[Tensor, Tensor | None], Tensor]


class Sublayer(Protocol):
    @property
    def name(self) -> str:
        """Its tensors' prefix within a layer."""

    @property
    def max_ranks(self) -> int:
        """Any number of ranks up to this one can share it."""

    def load(self, shard: WeightSlicer) -> Run: ...


@runtime_checkable
class CachedBody(Sublayer, Protocol):
    """A body that remembers earlier tokens."""

    @property
    def lane(self) -> Lane:
        """Its cache rule, with no layers. Bodies with equal rules must make equal stores."""

    def new_store(
        self, kernels: Kernels, layers: int, heads: int, slots: int, block: int, storage: Storage
    ) -> SlotStore: ...


@dataclass(frozen=True)
class Norm:
    """An RMS norm that multiplies by `(offset + its stored weight) * gain`."""

    name: str | None  # None if it stores no weight: that is then 1
    eps: float
    offset: float = 0.0
    gain: float = 1.0

    def weight(self, shard: WeightSlicer, width: int) -> Tensor:
        if self.name is None:
            return torch.full((width,), self.gain, device=shard.kernels.device)
        return (shard.floats(f"{self.name}.weight", (width,)) + self.offset) * self.gain

    def load(self, shard: WeightSlicer, width: int) -> Normalize:
        kernels, weight, eps = shard.kernels, self.weight(shard, width), self.eps
        return lambda x, residual: kernels.rms_norm(x, weight, eps, residual)


class LayerNorm(Norm):
    """It takes the mean off first, and adds a bias last."""

    def load(self, shard: WeightSlicer, width: int) -> Normalize:
        kernels, weight, eps = shard.kernels, self.weight(shard, width), self.eps
        bias = shard.floats(f"{self.name}.bias", (width,))
        return lambda x, residual: kernels.layer_norm(x, weight, bias, eps, residual)


@dataclass(frozen=True)
class Residual:
    """residual = (residual + after(body(before(residual)))) * rescale"""

    before: Norm | None
    body: Sublayer
    after: Norm | None = None
    rescale: str | None = None  # the tensor that holds that number
    summed: bool = False  # the body gives the whole sum over the ranks, and not a term of it
    every_token: bool = False  # as a cached body does, it needs the rows of all the step's tokens

    def load_before(self, shard: WeightSlicer) -> Normalize | None:
        return self.before.load(shard, shard.hidden) if self.before else None

    def load_body(self, shard: WeightSlicer) -> Run:
        """With its sum over the ranks, and `after`."""
        body, summed = self.body.load(shard.within(self.body.name)), self.summed
        after = self.after.load(shard, shard.hidden) if self.after else None
        all_reduce = shard.topology.tensor.all_reduce

        def run(x: Tensor, batch: Batch, stores: Sequence[SlotStore]) -> Tensor:
            x = body(x, batch, stores)
            x = x if summed else all_reduce(x)
            return x if after is None else after(x, None)

        return run

    def load_rescale(self, shard: WeightSlicer) -> Linear | None:
        return shard.times(shard.floats(self.rescale, (1,))) if self.rescale else None


def fused_rows(
    shard: WeightSlicer, name: str, sizes: Sequence[int], parts: Sequence[slice], bias: bool
) -> list[Weight]:
    """A part of each of several projections that are stored as one, one after another."""
    return [
        shard.rows(name, sum(sizes), slice(start + part.start, start + part.stop), bias)
        for start, part in zip(accumulate(sizes, initial=0), parts, strict=False)
    ]
