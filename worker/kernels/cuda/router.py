"""Chooses each token's experts in one launch, where torch would take ten, and counts them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvmesh.worker.kernels.batch import Batch
from kvmesh.worker.kernels.cuda.tiling import ceil_div, power_of_two
from kvmesh.worker.kernels.interface import RouteOp

_COUNT_STEP = 256


@triton.jit
def _best(merit: tl.tensor, ids: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """A mask of the best entry along `axis` (None is all), the lowest id among equals."""
    leading = merit == tl.max(merit, axis, keep_dims=True)
    return ids == tl.min(tl.where(leading, ids, 1 << 30), axis, keep_dims=True)


@triton.jit
def _route_kernel(
    logits: tl.tensor,
    bias: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    logit_stride: tl.tensor,
    scale: tl.tensor,
    TOP_K: tl.constexpr,
    SOFTMAX: tl.constexpr,
    NORMALIZE: tl.constexpr,
    BIAS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUPS_PADDED: tl.constexpr,
    SIZE: tl.constexpr,  # of a group
    SIZE_PADDED: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    GROUP_TOP: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    groups, members = tl.arange(0, GROUPS_PADDED)[:, None], tl.arange(0, SIZE_PADDED)[None, :]
    present = (groups < GROUPS) & (members < SIZE)
    experts = groups * SIZE + members
    ids = groups * SIZE_PADDED + members  # distinct for padding too
    raw = tl.load(logits + token * logit_stride + experts, present, float("-inf")).to(tl.float32)
    if SOFTMAX:
        scores = tl.exp(raw - tl.max(raw))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(raw)
    merit = scores
    if BIAS:
        merit += tl.load(bias + experts, present, 0.0)
    # A token of NaNs must still get real experts: their ids become addresses.
    merit = tl.where(present, tl.where(merit == merit, merit, -1e30), float("-inf"))

    if KEPT_GROUPS < GROUPS:
        group_merit = tl.zeros([GROUPS_PADDED, 1], tl.float32)
        left = merit
        for _ in tl.static_range(GROUP_TOP):
            group_merit += tl.max(left, 1, keep_dims=True)
            left = tl.where(_best(left, ids, 1), float("-inf"), left)
        kept = groups < 0
        for _ in tl.static_range(KEPT_GROUPS):
            kept = kept | _best(tl.where(kept, float("-inf"), group_merit), groups, 0)
        merit = tl.where(present & ~kept, -2e30, merit)

    places = tl.full([GROUPS_PADDED, SIZE_PADDED], -1, tl.int32)
    for place in range(TOP_K):
        places = tl.where(
            _best(tl.where(places < 0, merit, float("-inf")), ids, None), place, places
        )
    taken = places >= 0
    if NORMALIZE:
        scores /= tl.sum(tl.where(taken, scores, 0.0)) + 1e-20
    tl.store(chosen + token * TOP_K + places, experts, taken)
    tl.store(shares + token * TOP_K + places, scores * scale, taken)


def route(logits: Tensor, op: RouteOp) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    chosen = logits.new_empty((tokens, op.top_k), dtype=torch.int32)
    shares = logits.new_empty((tokens, op.top_k), dtype=torch.float32)
    size = experts // op.groups
    _route_kernel[(tokens,)](
        logits,
        shares if op.bias is None else op.bias,
        chosen,
        shares,
        logits.stride(0),
        float(op.scale),
        TOP_K=op.top_k,
        SOFTMAX=op.scoring == "softmax",
        NORMALIZE=op.normalize,
        BIAS=op.bias is not None,
        GROUPS=op.groups,
        GROUPS_PADDED=power_of_two(op.groups),
        SIZE=size,
        SIZE_PADDED=power_of_two(size),
        KEPT_GROUPS=op.kept_groups,
        GROUP_TOP=op.group_top,
        num_warps=1,
    )
    return chosen, shares


@triton.jit(do_not_specialize=["chosen", "rows", "count", "padded", "padding_row"])
def _count_kernel(
    chosen: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    padded: tl.tensor,  # how many of the choices may be padding: all or none
    padding_row: tl.tensor,
    TOP_K: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    choices = tl.program_id(0) * STEP + tl.arange(0, STEP)
    owners = tl.load(rows + choices // TOP_K, choices < padded, -1)
    real = (choices < count) & (owners != padding_row)
    experts = tl.load(chosen + choices, real, 0)
    tl.atomic_add(counts + experts, tl.full([STEP], 1, tl.int64), real, sem="relaxed")


def count_choices(chosen: Tensor, counts: Tensor, batch: Batch) -> None:
    """Only a replayable batch is padded. Of another, `chosen` may be just its `outputs`'."""
    count = chosen.numel()
    sizes = count, count if batch.replayable else 0, len(batch.tables[0]) - 1
    _count_kernel[(ceil_div(count, _COUNT_STEP),)](
        chosen, counts, batch.token_rows, *sizes, chosen.shape[1], _COUNT_STEP
    )
