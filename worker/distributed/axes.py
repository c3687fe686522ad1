"""The process groups of a rank: one of all its group's ranks, and one for each axis."""

from contextlib import ExitStack, closing
from dataclasses import dataclass

import torch
import torch.distributed as dist

from kvmesh.cluster.cache.layout import coordinates
from kvmesh.worker.distributed.collectives import TorchCollectives
from kvmesh.worker.distributed.placement import RankPlacement


@dataclass(frozen=True)
class Axes:
    """None stands for a group of one."""

    world: TorchCollectives | None = None
    tensor: TorchCollectives | None = None
    pipeline: TorchCollectives | None = None  # its ranks are numbered by stage


def connect(
    store: dist.Store,
    placement: RankPlacement,
    stages: int,
    device: torch.device,
    timeout: float,
    resources: ExitStack,
) -> Axes:
    """Collective, for a group of several ranks."""

    def join(name: str, rank: int, size: int) -> TorchCollectives:
        own = dist.PrefixStore(name, store)
        group = TorchCollectives(own, rank, size, device, placement.host, timeout)
        return resources.enter_context(closing(group))

    world = join("world", placement.rank, placement.size)
    if stages == 1:
        return Axes(world, world)
    width = placement.size // stages
    stage, share = coordinates(placement.rank, width, stages)
    tensor = join(f"stage {stage}", share, width) if width > 1 else None
    return Axes(world, tensor, join(f"pipeline {share}", stage, stages))
