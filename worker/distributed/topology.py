"""Where a rank stands in its group, along each axis of parallelism."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from kvmesh.cluster.cache.identity import CacheRankIdentity
from kvmesh.cluster.cache.layout import split
from kvmesh.worker.distributed.collectives import Collectives, Pipeline, SingleRank


@dataclass(frozen=True)
class Topology:
    """Each axis is a process group, and this rank's coordinate is its `rank` in that group."""

    model_layers: int
    tensor: Collectives = field(default_factory=SingleRank)  # ranks that share each matrix
    pipeline: Pipeline = field(default_factory=SingleRank)  # that hold different layers
    expert: Collectives = field(default_factory=SingleRank)  # `tensor`, if experts are kept whole
    cuts: tuple[int, ...] = ()  # the first layer of each stage but the first

    @property
    def all_layers(self) -> Sequence[int]:
        return range(self.model_layers)

    @property
    def layers(self) -> Sequence[int]:
        """This rank's layers, counted over the whole model."""
        stage, bounds = self.pipeline.rank, (0, *self.cuts, self.model_layers)
        return self.all_layers[bounds[stage] : bounds[stage + 1]]

    @property
    def embeds(self) -> bool:
        """Whether it has the first layer, and so the embeddings."""
        return self.all_layers[0] in self.layers

    @property
    def predicts(self) -> bool:
        """Whether it is in the last stage, which has the final norm and the output head."""
        return self.pipeline.rank == self.pipeline.size - 1

    @property
    def identity(self) -> CacheRankIdentity:
        """Whose shards its blocks are. A pipeline or expert axis of one rank is left out."""
        return CacheRankIdentity(
            pipeline_rank=self.pipeline.rank if self.pipeline.size > 1 else None,
            tensor_parallel_rank=self.tensor.rank,
            expert_parallel_rank=self.expert.rank if self.expert.size > 1 else None,
            tensor_parallel_size=self.tensor.size,
        )

    def share(self, units: int) -> range:
        """This rank's run of some units that the tensor axis divides: heads, or token ids."""
        return split(units, self.tensor.rank, self.tensor.size)
