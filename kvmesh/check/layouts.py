"""How a group of some size would divide its memory, by the rules that its ranks follow."""

from dataclasses import dataclass

import torch
from msgspec import Struct

from kvmesh.check.footprint import Footprint
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.config.sizes import format_size
from kvmesh.cluster.errors import StartupError
from kvmesh.worker.cache.sizing import PoolShape, page_bytes, slot_costs
from kvmesh.worker.models import ModelSpec
from kvmesh.worker.rank import budget, memory
from kvmesh.worker.scheduler.limits import Limits


@dataclass(frozen=True)
class Hardware:
    device: str
    memory: int  # of each GPU, or what is free for all ranks on this machine

    @classmethod
    def of(cls, config: ServeConfig, gpu_size: int | None) -> "Hardware":
        if gpu_size is not None:
            if config.device == "cpu":
                raise StartupError("--gpu-size asks about GPUs, but --device is cpu")
            return cls("cuda", gpu_size)
        if config.device != "cpu" and torch.cuda.is_available():
            return cls("cuda", torch.cuda.get_device_properties(0).total_memory)
        if config.device == "cuda":
            raise StartupError("this machine has no GPU; give the size of one, as --gpu-size 80GiB")
        return cls("cpu", memory.free_host_bytes())


class Layout(Struct):
    """Bytes are those of the rank that has the most. Tokens are the group's."""

    tensor_parallel_size: int
    weight_bytes: int
    fits: bool = False
    cache_bytes: int = 0
    cache_tokens: int = 0
    max_model_len: int = 0
    reason: str | None = None  # why it does not fit


def lay_out(
    config: ServeConfig, spec: ModelSpec, held: Footprint, hardware: Hardware, drafts: int
) -> Layout:
    """`drafts` is the most draft tokens of a sequence."""
    ranks, device = config.tensor_parallel_size, hardware.device
    step_tokens, sequences = budget.step_size(config, device)
    context = config.max_model_len or spec.max_positions
    if device == "cuda":
        room = int(hardware.memory * config.gpus_per_rank * config.gpu_memory_utilization)
        rows = Limits(context, sequences, step_tokens, drafts=drafts).decode_rows
        peak = held.weights + held.step_bytes(step_tokens, rows)
        left = memory.gpu_budget(config, hardware.memory, peak, hardware.memory - peak)
    else:
        sharing = config.group_size * max(config.replica_bounds[1], 1)
        room = hardware.memory // sharing
        left = memory.cpu_budget(hardware.memory - sharing * held.weights, sharing)
    hidden_bytes = spec.family.hidden_size * 4  # as it travels, in float32
    if held.weights > room:
        sizes = f"take {format_size(held.weights)}, and it may use {format_size(room)}"
        return Layout(ranks, held.weights, reason=f"a rank's weights {sizes}")
    costs = slot_costs(held.cells)
    shape = PoolShape(held.lanes, costs, config.block_size, step_tokens, context)
    own_bytes = page_bytes(held.cells, costs), hidden_bytes
    try:
        pool = budget.device_pool(config, device, shape, own_bytes, lambda: left, lambda own: own)
    except StartupError as error:
        return Layout(ranks, held.weights, reason=str(error))
    tokens, longest = pool.blocks * config.block_size, budget.longest_sequence(config, shape, pool)
    return Layout(ranks, held.weights, True, pool.nbytes(*own_bytes), tokens, longest)
