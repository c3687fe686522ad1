"""How the ranks of a group exchange tensors: NCCL on GPUs, gloo on CPUs."""

import threading
from collections import deque
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from kvmesh.worker.torch_internals import all_gather_flat, gloo_group, nccl_group


class Collectives(Protocol):
    """Every rank makes the same calls in the same order, and gets bit-identical results."""

    rank: int
    size: int

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum a contiguous tensor over the ranks, in place, and return it."""

    def all_gather(self, tensor: Tensor) -> Tensor:
        """[...] of one shape on every rank -> [size, ...]."""

    def close(self) -> None: ...


class Pipeline(Protocol):
    """One rank of each stage, numbered by stage. What one sends another arrives in order."""

    rank: int
    size: int

    def send(self, tensor: Tensor, stage: int) -> None:
        """It sends a copy, and does not wait."""

    def receive(self, tensor: Tensor, stage: int) -> None:
        """Fill a contiguous tensor. On a GPU only the device waits."""


class SingleRank:
    rank = 0
    size = 1

    def all_reduce(self, tensor: Tensor) -> Tensor:
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        return tensor.unsqueeze(0)

    def send(self, tensor: Tensor, stage: int) -> None:
        raise ValueError(f"there is no stage {stage}")

    receive = send

    def close(self) -> None:
        pass


class TorchCollectives:
    """A process group of its own, so that one process can hold several (tests use threads)."""

    def __init__(
        self, store: Any, rank: int, size: int, device: torch.device, host: str, timeout: float
    ) -> None:
        self.rank, self.size = rank, size
        self._device = device
        self._sends: deque[tuple[Any, Tensor]] = deque()
        self._reducing, self._broadcasting = dist.AllreduceOptions(), dist.BroadcastOptions()
        # Or NCCL would work on a stream of its own, with an event before and after each call.
        self._reducing.asyncOp = self._broadcasting.asyncOp = False
        limit = timedelta(seconds=timeout)
        if device.type == "cuda":
            self._group = nccl_group(store, rank, size, limit)
        else:
            self._group = gloo_group(store, rank, size, host, limit)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        _finish(self._group.allreduce([tensor], self._reducing))
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        gathered = tensor.new_empty((self.size, *tensor.shape))
        _finish(all_gather_flat(self._group, gathered.view(-1), tensor.contiguous().view(-1)))
        return gathered

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrite a contiguous tensor with rank 0's. NCCL lacks some types, so bytes travel."""
        _finish(self._group.broadcast([tensor.view(-1).view(torch.uint8)], self._broadcasting))

    def send(self, tensor: Tensor, stage: int) -> None:
        if len(self._sends) > self.size:  # more than can be in flight, so the oldest has arrived
            self._sends.popleft()[0].wait()
        copy = tensor.clone(memory_format=torch.contiguous_format)
        self._sends.append((self._group.send([copy], stage, 0), copy))

    def receive(self, tensor: Tensor, stage: int) -> None:
        self._group.recv([tensor], stage, 0).wait()

    def close(self) -> None:
        if self._device.type != "cuda":
            self._group.shutdown()
            return
        # This frees a rank that waits for a failed one. It returns only when all CUDA graphs that
        # hold the group's calls are gone, and so perhaps never.
        threading.Thread(target=self._group.abort, name="kvmesh-nccl", daemon=True).start()


def _finish(work: Any) -> None:
    """NCCL returns none for a call on the current stream."""
    if work is not None:
        work.wait()
