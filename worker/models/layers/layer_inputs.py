"""Per-layer embeddings: each token brings every layer a short vector, which the stream gates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from kvmesh.worker.kernels.batch import Batch
from kvmesh.worker.kernels.interface import Activation, SlotStore
from kvmesh.worker.models.layers.block import Norm, Run
from kvmesh.worker.models.weight_slicer import WeightSlicer, span


@dataclass
class _Current:
    inputs: Tensor = field(default_factory=lambda: torch.empty(0))  # [T, layers * width]


@dataclass(frozen=True)
class LayerInputs:
    """A token's row of a table, plus a normed projection of its usual embedding."""

    vocabulary: int
    layers: int
    width: int
    norm: Norm

    def load(self, shard: WeightSlicer) -> Callable[[Tensor, Batch], None]:
        """What begins each step, with the embeddings. Ranks split the table by vocabulary."""
        kernels, width, current = shard.kernels, self.width, shard.common(self, _Current)
        own, all_reduce = shard.topology.share(self.vocabulary), shard.topology.tensor.all_reduce
        table = shard.rows(
            "embed_tokens_per_layer", self.vocabulary, span(own), inputs=self.layers * width
        ).table(kernels)
        project = shard.fuse(shard.rows("per_layer_model_projection", self.layers * width))
        normalize = self.norm.load(shard, width)

        def begin(embeddings: Tensor, batch: Batch) -> None:
            rows = all_reduce(table.embed(batch.token_ids, own.start))
            projected = normalize(project(embeddings).view(-1, width), None)
            current.inputs = kernels.add(rows, projected.view(rows.shape))

        return begin


@dataclass(frozen=True)
class LayerInput:
    """One layer's use of its vector. Ranks split the vector, as they do an MLP."""

    source: LayerInputs
    index: int
    activation: Activation
    gain: float  # of the gate, before its activation
    name: str = ""

    @property
    def max_ranks(self) -> int:
        return self.source.width

    def load(self, shard: WeightSlicer) -> Run:
        kernels, width, activation = shard.kernels, self.source.width, self.activation
        current, grow = shard.common(self.source, _Current), shard.times(self.gain)
        own = shard.share(width, "per_layer_projection.weight")
        gates = shard.fuse(shard.rows("per_layer_input_gate", width, own))
        outward = shard.output("per_layer_projection", width, own)
        columns = slice(self.index * width + own.start, self.index * width + own.stop)

        def run(x: Tensor, batch: Batch, stores: Sequence[SlotStore]) -> Tensor:
            return outward(kernels.gate(current.inputs[:, columns], grow(gates(x)), activation))

        return run
