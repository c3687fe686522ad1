"""The process groups of a rank: one of all its group's hosts, and one for each axis."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import dataclass

import torch
import torch.distributed as dist

from kvmesh.cluster.cache.layout import coordinates
from kvmesh.cluster.errors import StartupError
from kvmesh.worker.distributed.collectives import TorchCollectives
from kvmesh.worker.distributed.placement import RankPlacement

NCCL_SECONDS = 180.0  # to connect, once all ranks are there
_CPU = torch.device("cpu")
_SIZES = 1, 2**22  # NCCL takes other ways for large tensors
_HINT = (
    "NCCL_DEBUG=INFO shows how far it gets. Between nodes, set NCCL_SOCKET_IFNAME; within one, "
    "check the size of /dev/shm, or try NCCL_P2P_DISABLE=1"
)


@dataclass(frozen=True)
class Axes:
    """None stands for a group of one."""

    hosts: TorchCollectives | None = None  # of all ranks, for tensors on the CPU
    tensor: TorchCollectives | None = None
    pipeline: TorchCollectives | None = None  # its ranks are numbered by stage


def connect(
    store: dist.Store,
    placement: RankPlacement,
    stages: int,
    device: torch.device,
    timeout: float,
    resources: ExitStack,
    progress: Callable[[str], None],
) -> Axes:
    """Collective, for a group of several ranks."""

    def join(name: str, rank: int, size: int, where: torch.device) -> TorchCollectives:
        own = dist.PrefixStore(name, store)
        group = TorchCollectives(own, rank, size, where, placement.host, timeout)
        return resources.enter_context(closing(group))

    hosts = join("hosts", placement.rank, placement.size, _CPU)
    if stages == 1 and device == _CPU:
        return Axes(hosts, hosts)
    width = placement.size // stages
    stage, share = coordinates(placement.rank, width, stages)
    tensor = join(f"stage {stage}", share, width, device) if width > 1 else None
    pipeline = join(f"pipeline {share}", stage, stages, device) if stages > 1 else None
    axes = Axes(hosts, tensor, pipeline)
    if device.type == "cuda":
        progress("connecting the GPUs with NCCL")
        _use_in_time(axes, device)
    return axes


def _use_in_time(axes: Axes, device: torch.device) -> None:
    """NCCL connects at a group's first use, and takes its memory then. No timeout covers that."""
    used: Future[bool] = Future()

    def use() -> None:
        try:
            used.set_result(_use(axes, device))
        except Exception as error:
            used.set_exception(error)

    threading.Thread(target=use, name="kvmesh-nccl", daemon=True).start()
    try:
        problem = None if used.result(NCCL_SECONDS) else "it delivers wrong numbers"
    except TimeoutError:
        problem = f"it has not connected them in {NCCL_SECONDS:g} s"
    except RuntimeError as error:
        problem = " ".join(str(error).split())
    if problem:
        raise StartupError(f"NCCL cannot join this group's GPUs: {problem}. {_HINT}")


def _use(axes: Axes, device: torch.device) -> bool:
    """Every way that a step will. Did all arrive as they should?"""
    errors = []
    for ones in (torch.ones(size, device=device) for size in _SIZES):
        if (tensor := axes.tensor) is not None:
            tensor.broadcast(first := ones + tensor.rank)
            errors.append(tensor.all_gather(first).sum(0) - tensor.all_reduce(ones.clone()))
        if (pipeline := axes.pipeline) is not None:  # round the ring, as drafts go
            stage, stages, received = pipeline.rank, pipeline.size, ones * 0
            if stage == 0:
                pipeline.send(ones, 1)
            pipeline.receive(received, (stage - 1) % stages)
            if stage:
                pipeline.send(received, (stage + 1) % stages)
            errors.append(received - ones)
    return not torch.cat(errors).any().cpu()
