"""Blocks side by side, which all read the residual stream, and whose results are added."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from torch import Tensor

from kvmesh.worker.kernels.batch import Batch
from kvmesh.worker.kernels.interface import SlotStore
from kvmesh.worker.models.layers.block import Residual, Run
from kvmesh.worker.models.weight_slicer import WeightSlicer


@dataclass(frozen=True)
class Branches:
    """A norm needs a branch's whole result, so this sums over the ranks itself."""

    blocks: tuple[Residual, ...]
    name: str = ""

    @property
    def max_ranks(self) -> int:
        return min(block.body.max_ranks for block in self.blocks)

    def load(self, shard: WeightSlicer) -> Run:
        kernels = shard.kernels
        branches = [(block.load_before(shard), block.load_body(shard)) for block in self.blocks]

        def run(x: Tensor, batch: Batch, stores: Sequence[SlotStore]) -> Tensor:
            inputs = ((body, before(x, None) if before else x) for before, body in branches)
            return reduce(kernels.add, (body(each, batch, stores) for body, each in inputs))

        return run
