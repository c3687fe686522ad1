"""Which layouts a model allows, and where a pipeline is cut so that its stages have equal work."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import accumulate

import torch
from torch import Tensor

from kvmesh.cluster.config.group import GroupSettings
from kvmesh.cluster.errors import StartupError
from kvmesh.worker.distributed.topology import Topology
from kvmesh.worker.kernels.reference import TorchKernels
from kvmesh.worker.models.family import Family
from kvmesh.worker.models.layers import Experts, Residual
from kvmesh.worker.models.layers.block import Sublayer
from kvmesh.worker.models.layers.branches import Branches
from kvmesh.worker.models.layers.shared_attention import SharedAttention
from kvmesh.worker.models.weight_slicer import WeightSlicer
from kvmesh.worker.models.weight_sources import DummyWeights
from kvmesh.worker.quant.stored import Part

# The output head is read in every decode step, and hardly at all for a prompt.
_HEAD_SHARE = 0.5


def bodies_of(family: Family) -> list[Sublayer]:
    bodies = [block.body for layer in family.layers() for block in layer]
    return bodies + [each.body for b in bodies if isinstance(b, Branches) for each in b.blocks]


def check_layout(config: GroupSettings, family: Family) -> None:
    """Raises StartupError, with the sizes that would work."""
    model, bodies = f"the model {config.model!r}", bodies_of(family)
    most = min(family.vocab_size, *(body.max_ranks for body in bodies))
    if config.tensor_parallel_size > most:
        raise StartupError(
            f"{model} has too few heads for {config.tensor_parallel_size} "
            f"ranks: --tensor-parallel-size can be from 1 to {most}"
        )
    if config.enable_expert_parallel:
        if not (counts := [body.count for body in bodies if isinstance(body, Experts)]):
            raise StartupError(f"{model} has no experts: leave out --enable-expert-parallel")
        if config.tensor_parallel_size > min(counts):
            raise StartupError(
                f"{model} has {min(counts)} experts: with --enable-expert-parallel, "
                f"--tensor-parallel-size can be from 1 to {min(most, *counts)}"
            )
    if config.pipeline_parallel_size == 1:
        return
    if family.layer_inputs() or any(isinstance(body, SharedAttention) for body in bodies):
        raise StartupError(
            f"the layers of {model} share keys or inputs, so it cannot be cut into stages: "
            f"--pipeline-parallel-size must be 1, and --tensor-parallel-size from 1 to {most}"
        )
    if config.pipeline_parallel_size > (layers := family.num_hidden_layers):
        raise StartupError(
            f"{model} has {layers} layers: --pipeline-parallel-size can be from 1 to {layers}"
        )


def cuts_of(family: Family, stages: int, on_the_last: float = 0) -> tuple[int, ...]:
    """By their numbers of weights. `on_the_last` are those of a drafter."""
    if stages == 1:
        return ()
    costs: list[float] = [*weights_of(family, family.layers())]
    costs[-1] += _HEAD_SHARE * family.vocab_size * family.hidden_size + on_the_last
    return balanced_cuts(costs, stages)


def balanced_cuts(costs: Sequence[float], stages: int) -> tuple[int, ...]:
    """Each stage has a layer, the heaviest is as light as can be, and the others are even."""
    sums = [0, *accumulate(costs)]

    @cache
    def best(end: int, count: int) -> tuple[float, float, tuple[int, ...]]:
        """For the layers before `end`: the heaviest stage, the sum of squares, and the cuts."""
        if count == 1:
            return sums[end], sums[end] ** 2, ()
        options = []
        for cut in range(count - 1, end):
            (heaviest, squares, cuts), last = best(cut, count - 1), sums[end] - sums[cut]
            options.append((max(heaviest, last), squares + last**2, (*cuts, cut)))
        return min(options)

    return best(len(costs), stages)[2]


def weights_of(family: Family, layers: Sequence[Sequence[Residual]]) -> list[int]:
    """How many numbers each layer has. Those that are alike are counted once."""
    kernels, counts = TorchKernels(torch.device("meta"), torch.float32), list[int]()
    for index, blocks in enumerate(layers):
        if (first := layers.index(blocks)) < index:
            counts.append(counts[first])
            continue
        counted = _Counted()
        shard = WeightSlicer(counted, kernels, Topology(1), family.hidden_size, 1)
        for block in blocks:
            block.load_body(shard)
        counts.append(counted.numbers)
    return counts


class _Counted(DummyWeights):
    def __init__(self) -> None:
        super().__init__(meta=True)
        self.numbers = 0

    def read(self, name: str, shape: tuple[int, ...], part: Part, dtype: torch.dtype) -> Tensor:
        values = super().read(name, shape, part, dtype)
        self.numbers += math.prod(values.shape)
        return values
