"""Attention to keys that have been gathered: by torch's fused kernels, or a slab of keys at a time.

Queries and results are [n, t, K, G, D]: sequences, their tokens, KV heads, and the query heads of
each. Keys and values are [n, keys, K, D]. Which of them each token sees is [n, t, keys], or None.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from kvmesh.worker.kernels.interface import AttentionOp, LatentOp

MOST_SCORES = 2**25  # in a mask, or in memory at a time
_NOTHING = -1e30  # finite, so that a row which sees none of a slab avoids inf - inf

Context = Callable[[range], tuple[Tensor, Tensor, Tensor | None]]  # some keys, values and a mask


def fuses(op: AttentionOp | LatentOp, dim: int) -> bool:
    """Otherwise torch has no such kernel, or only the one that holds all scores."""
    return dim % 8 == 0 and (isinstance(op, LatentOp) or (not op.soft_cap and op.sinks is None))


def fused(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, scale: float) -> Tensor:
    """For n or t of 1. On a GPU, the fused kernel that takes a mask has no `enable_gqa`."""
    k, v = k.transpose(1, 2), v.transpose(1, 2)
    mask = None if visible is None else visible[:, None]
    if q.shape[1] == 1:  # the heads of a group stand for tokens
        return F.scaled_dot_product_attention(q[:, 0], k, v, mask, scale=scale)[:, None]
    # KV heads stand for sequences, and a group's heads read the same memory.
    k, v = (each.transpose(0, 1).expand(-1, q.shape[3], -1, -1) for each in (k, v))
    out = F.scaled_dot_product_attention(q[0].permute(1, 2, 0, 3), k, v, mask, scale=scale)
    return out.permute(2, 0, 1, 3)[None]


def streamed(
    q: Tensor, context: Context, keys: int, most_keys: int, op: AttentionOp | LatentOp
) -> Tensor:
    """In float32, with at most `most_keys` of each sequence at a time."""
    tokens, kv_heads, group = q.shape[1:4]
    slab = max(1, min(most_keys, MOST_SCORES // q.shape[:-1].numel()))
    q = q.transpose(1, 2).flatten(2, 3).float() * op.scale  # [n, K, t * G, D]
    out, level = torch.zeros_like(q), q.new_full((*q.shape[:3], 1), _NOTHING)
    cap, sinks = (op.soft_cap, op.sinks) if isinstance(op, AttentionOp) else (0, None)
    if sinks is not None:
        level = level.maximum(sinks.view(kv_heads, group, 1).repeat(1, tokens, 1))
    for first in range(0, keys, slab):
        k, v, visible = context(range(first, min(first + slab, keys)))
        scores = q @ k.permute(0, 2, 3, 1).float()
        if cap:
            scores.div_(cap).tanh_().mul_(cap)
        if visible is not None:
            scores.unflatten(2, (tokens, group)).masked_fill_(
                ~visible[:, None, :, None], -torch.inf
            )
        before, level = level, level.logaddexp(scores.logsumexp(-1, keepdim=True))
        out = out * (before - level).exp() + scores.sub_(level).exp_() @ v.transpose(1, 2).float()
    return out.unflatten(2, (tokens, group)).transpose(1, 2)
