"""How much memory a rank may give to its cache, on its device and on its host."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil
import torch

from kvmesh.cluster.config.group import GroupSettings
from kvmesh.worker.distributed.placement import RankPlacement
from kvmesh.worker.kernels.graph_sizes import recorded_sizes
from kvmesh.worker.kernels.reference.attention import GATHERED_BYTES
from kvmesh.worker.rank.self_check import Verdict
from kvmesh.worker.rank.trial_steps import TrialSteps

# Of the memory that is free at the start. CPU pools are touched only as they fill.
_CPU_POOL_SHARE = 0.4
_HOST_TIER_SHARE = 0.25
_GRAPH_BYTES = 2**23  # an allowance for one recording's result, and for the driver's part of it
_COPIES = 5  # that plain attention holds at once: keys and values as stored and widened, and a mask
# For what torch does not count, as the CUDA context and NCCL, and for blocks in transit.
_GPU_RESERVE = 2**31
_GPU_RESERVE_SHARE = 0.15

_CGROUP_FILES = (
    ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory.current"),
    ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "/sys/fs/cgroup/memory/memory.usage_in_bytes"),
)


def free_host_bytes() -> int:
    """Within the container's limit, if there is one."""
    free = psutil.virtual_memory().available
    for limit_file, usage_file in _CGROUP_FILES:
        if Path(limit_file).exists() and (limit := Path(limit_file).read_text().strip()).isdigit():
            used = int(Path(usage_file).read_text()) - _page_cache(Path(limit_file).parent)
            free = min(free, int(limit) - used)
    return max(0, free)


def _page_cache(cgroup: Path) -> int:
    """Counted as used, but given up on demand. Just after loading it holds the whole checkpoint."""
    stat = cgroup / "memory.stat"
    lines = stat.read_text().splitlines() if stat.exists() else []
    sizes = {name: int(size) for name, size in map(str.split, lines)}
    return sizes.get("inactive_file", 0) + sizes.get("active_file", 0)


def measured_gpu_budget(config: GroupSettings, trial: TrialSteps, verdict: Verdict) -> int:
    """Bytes for this rank's pool. Collective. NCCL has connected by now, and taken its own."""
    device, unseen = trial.stores.device, _graph_bytes(trial) if verdict.replays else 0
    if verdict.plain_attention:  # the trial's contexts are short
        blocks = -(-trial.limits.max_model_len // config.block_size) * trial.limits.max_seqs
        unseen += _COPIES * min(GATHERED_BYTES, blocks * max(trial.stores.slot_bytes))
    unseen += _taken_by(trial.largest, device)
    free, total = torch.cuda.mem_get_info(device)
    return gpu_budget(config, total, torch.cuda.memory_reserved(device) + unseen, free - unseen)


def _taken_by(step: Callable[[], None], device: torch.device) -> int:
    """For a moment, beyond what stays."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    step()
    peak = torch.cuda.max_memory_reserved(device)
    torch.cuda.empty_cache()
    return peak - torch.cuda.memory_reserved(device)


def _graph_bytes(trial: TrialSteps) -> int:
    """Each set of recordings keeps, for itself, the memory of its largest step."""
    model, sizes = trial.model, recorded_sizes(trial.limits.decode_rows)
    layers = _taken_by(partial(trial.decodes, sizes[-1]), trial.stores.device)
    passes = 1 + bool(model.adapters) + bool(trial.drafter)
    # The head's logits. Ranks have one more set for filters, with the shards gathered and joined.
    copies = (1 if trial.topology.tensor.size == 1 else 3) * trial.topology.predicts
    logits = copies * sizes[-1] * model.vocab_size * trial.stores.hidden.rows.itemsize
    return passes * (layers + len(sizes) * _GRAPH_BYTES) + logits


def cpu_budget(free: int, ranks_on_node: int) -> int:
    return max(0, int(free * _CPU_POOL_SHARE / ranks_on_node))


def gpu_budget(config: GroupSettings, total: int, peak: int, free_at_peak: int) -> int:
    """`peak` is what the weights, the graphs and the largest step take of a GPU's `total`."""
    share = total * config.gpus_per_rank
    reserve = min(_GPU_RESERVE, share * _GPU_RESERVE_SHARE)
    within_share = share * config.gpu_memory_utilization - peak
    return max(0, int(min(within_share, free_at_peak) - reserve))


def host_budget(config: GroupSettings, placement: RankPlacement, pool_bytes: int) -> int:
    """Bytes for the whole group's host tier. On a CPU the device pool is host memory already."""
    if config.host_cache is not None:
        return config.host_cache
    if placement.device == "cpu":
        return 0
    for_each_rank = free_host_bytes() * _HOST_TIER_SHARE / placement.ranks_on_node
    return int(min(2 * pool_bytes, for_each_rank * placement.size))
