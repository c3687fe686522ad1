"""Routed experts: choose them, then run one product for each expert over all of its tokens."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvmesh.worker.kernels.interface import Activation, Among, RouteOp
from kvmesh.worker.kernels.reference.pointwise import gated
from kvmesh.worker.kernels.reference.products import Affine, linear


class StackedExperts(NamedTuple):
    gate_up: Affine  # [E, 2 * inner, hidden]
    down: Affine  # [E, hidden, inner]


def route(logits: Tensor, op: RouteOp) -> tuple[Tensor, Tensor]:
    """It never waits for the device, so it can be part of a CUDA graph."""
    scores = logits.float().softmax(-1) if op.scoring == "softmax" else logits.float().sigmoid()
    merit = scores if op.bias is None else scores + op.bias
    if op.kept_groups < op.groups:
        grouped = merit.unflatten(1, (op.groups, -1))
        group_merit = grouped.topk(op.group_top).values.sum(-1)
        dropped = torch.ones_like(group_merit, dtype=torch.bool)
        dropped.scatter_(1, group_merit.topk(op.kept_groups).indices, False)
        merit = grouped.masked_fill(dropped[..., None], -torch.inf).flatten(1)
    chosen = merit.topk(op.top_k).indices
    shares = scores.gather(1, chosen)
    if op.normalize:
        shares = shares / (shares.sum(-1, keepdim=True) + 1e-20)
    return chosen.int(), shares * op.scale


def mix(
    x: Tensor,
    weight: StackedExperts,
    chosen: Tensor,
    shares: Tensor,
    activation: Activation,
    among: Among | None,
) -> Tensor:
    picks, order = chosen.flatten().sort(stable=True)
    if among is not None:
        picks = picks - among.first
        held = (picks >= 0) & (picks < weight.down.weight.shape[0])
        picks, order = picks[held], order[held]
    used, counts = picks.unique_consecutive(return_counts=True)
    outputs = x.new_zeros((chosen.numel(), x.shape[1]))
    for expert, choices in zip(used.tolist(), order.split(counts.tolist()), strict=True):
        inner = gated(linear(x[choices // chosen.shape[1]], weight.gate_up.at(expert)), activation)
        outputs[choices] = linear(inner, weight.down.at(expert))
    return (outputs.unflatten(0, chosen.shape) * shares[..., None]).sum(1).to(x.dtype)
