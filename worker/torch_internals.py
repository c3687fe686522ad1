"""Every use of a private API of torch. Each has a test that fails when torch changes it."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import AllgatherOptions
from torch.utils._python_dispatch import TorchDispatchMode


def gloo_group(store: dist.Store, rank: int, size: int, host: str, timeout: timedelta) -> Any:
    """The public constructor would bind to whatever the machine's name resolves to."""
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices = [dist.ProcessGroupGloo.create_device(hostname=host)]
    options._timeout = timeout
    return dist.ProcessGroupGloo(store, rank, size, options)


def nccl_group(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return dist.ProcessGroupNCCL(store, rank, size, options)


def all_gather_flat(group: Any, out: Tensor, own: Tensor) -> Any:
    """On the current stream. The public call fills a list, and NCCL's with a copy for each rank."""
    options = AllgatherOptions()
    options.asyncOp = False
    return group._allgather_base(out, own, options)


class OperationWatch(TorchDispatchMode):
    """Notes the torch operations that run inside it, and that do more than take a view."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[str] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # Under inference mode, `reshape` and `contiguous` arrive as views even when they copy.
        views = result if isinstance(result, list | tuple) else [result]
        if not func.is_view or any(_storage(view) != _storage(args[0]) for view in views):
            self.seen.add(str(func))
        return result


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
