"""Dense feed-forward layers. Ranks split their inner dimension."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from kvmesh.worker.kernels.batch import Batch
from kvmesh.worker.kernels.interface import Activation, SlotStore
from kvmesh.worker.models.layers.block import Run, fused_rows
from kvmesh.worker.models.weight_slicer import WeightSlicer


@dataclass(frozen=True)
class MLP:
    inner: int
    activation: Activation = "silu"
    bias: bool = False
    fused: bool = False  # one gate_up_proj holds both, the gate first
    name: str = "mlp"

    @property
    def max_ranks(self) -> int:
        return self.inner

    def load(self, shard: WeightSlicer) -> Run:
        own = shard.share(self.inner, "down_proj.weight")
        if self.fused:
            gate, up = fused_rows(shard, "gate_up_proj", [self.inner] * 2, [own] * 2, self.bias)
        else:
            gate = shard.rows("gate_proj", self.inner, own, self.bias)
            up = shard.rows("up_proj", self.inner, own, self.bias)
        inward = gate.gated(shard.kernels, up, self.activation)
        outward = shard.output("down_proj", self.inner, own, self.bias)

        def run(x: Tensor, batch: Batch, stores: Sequence[SlotStore]) -> Tensor:
            return outward(inward(x))

        return run


@dataclass(frozen=True)
class PlainMLP:
    """GPT-2's: it has no gate, and its matrices are stored as [in, out]."""

    inner: int
    activation: Activation
    name: str = "mlp"

    @property
    def max_ranks(self) -> int:
        return self.inner

    def load(self, shard: WeightSlicer) -> Run:
        shard = replace(shard, transposed=True)
        own = shard.share(self.inner, "down_proj.weight")
        up = shard.rows("up_proj", self.inner, own, bias=True)
        inward = up.activated(shard.kernels, self.activation)
        outward = shard.output("down_proj", self.inner, own, bias=True)
        return lambda x, batch, stores: outward(inward(x))
