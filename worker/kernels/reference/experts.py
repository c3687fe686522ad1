"""Routed experts: choose them, sort the choices, and run two grouped products."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kvmesh.worker.kernels.interface import Activation, Among, RouteOp
from kvmesh.worker.kernels.reference.pointwise import gated
from kvmesh.worker.kernels.reference.products import Affine, grouped_linear

_ACTIVATIONS = 2**26  # elements at a time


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
    size = max(1, _ACTIVATIONS // (chosen.shape[1] * max(weight.gate_up.weight.shape[1:])))
    chosen = chosen - among.first if among else chosen
    parts = zip(x.split(size), chosen.split(size), shares.split(size), strict=True)
    return torch.cat([_mix(*part, weight, activation) for part in parts])


def _mix(
    x: Tensor, chosen: Tensor, shares: Tensor, weight: StackedExperts, activation: Activation
) -> Tensor:
    """Choices outside the stack sort last, with one spare, and their rows may hold anything."""
    count = weight.down.weight.shape[0]
    held = (chosen >= 0) & (chosen < count)
    picks = F.pad(torch.where(held, chosen, count).flatten(), (0, 1), value=count)
    picks, order = picks.sort(stable=True)
    tokens = (order // chosen.shape[1]).clamp_(max=len(x) - 1)
    inner = gated(grouped_linear(x[tokens], weight.gate_up, picks), activation)
    results = grouped_linear(inner, weight.down, picks)[order.argsort()[:-1]]
    results = results.unflatten(0, chosen.shape).masked_fill_(~held[..., None], 0)
    return (results * shares[..., None]).sum(1).to(x.dtype)
