"""The process group in which a trainer broadcasts weights. Either end uses this.

Its keys in the store are those of a group that SGLang's `init_custom_process_group` makes, so a
trainer may use that for its own end.
"""

from datetime import timedelta

import torch
import torch.distributed as dist

from kvmesh.worker.distributed.collectives import TorchCollectives

WAIT_SECONDS = 600.0  # for the other end


def link_device(backend: str) -> torch.device:
    return (
        torch.device("cuda", torch.cuda.current_device())
        if backend == "nccl"
        else torch.device("cpu")
    )


def join_link(
    store: dist.Store, name: str, device: torch.device, rank: int, size: int, host: str
) -> TorchCollectives:
    """Collective. The trainer is rank 0, and `host` is this end's own address."""
    for prefix in (name, f"{name}/", f"{device.type}/"):
        store = dist.PrefixStore(prefix, store)
    return TorchCollectives(store, rank, size, device, host, WAIT_SECONDS)


def reach_trainer(address: str, port: int, size: int) -> dist.Store:
    return dist.TCPStore(address, port, size, timeout=timedelta(seconds=WAIT_SECONDS))
