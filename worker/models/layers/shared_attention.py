"""Gemma 4's attention: its values are normed, and later layers may share its keys and values.

A layer that shares them has no cache of its own. It attends through the lender's place in the
lane, and so stores the step's keys and values there once more, unchanged.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from kvmesh.worker.kernels.batch import Batch
from kvmesh.worker.kernels.interface import AttentionOp, SlotStore
from kvmesh.worker.models.layers.attention import Attention
from kvmesh.worker.models.layers.block import Norm, Run
from kvmesh.worker.models.weight_slicer import WeightSlicer, span


@dataclass
class _Loan:
    """The lender fills it. A layer can thus be loaded alone, to be weighed."""

    op: AttentionOp | None = None
    fresh: Tensor = field(default_factory=lambda: torch.empty(0))  # the step's keys and values


@dataclass(frozen=True, kw_only=True)
class NormedValueAttention(Attention):
    v_norm: Norm
    values: str = "v_proj"  # or the keys' projection, if it gives both
    lends: bool = False  # to each `SharedAttention` that names it

    def load(self, shard: WeightSlicer) -> Run:
        kernels, dim, bias = shard.kernels, self.head_dim, self.qkv_bias
        queries, keys = self.own_heads(shard)
        q = shard.rows("q_proj", self.heads * dim, span(queries, dim), bias)
        k, v = (
            shard.rows(name, self.kv_heads * dim, span(keys, dim), bias)
            for name in ("k_proj", self.values)
        )
        # Values come from a product of their own, which can be viewed as a row for each head.
        inward, to_values = shard.fuse(self.reordered(q), self.reordered(k)), shard.fuse(v)
        normalize, boundary = self.v_norm.load(shard, dim), q.outputs
        outward, op = self.outward(shard), self.op(shard)
        loan = shard.common(self, _Loan) if self.lends else None

        def run(x: Tensor, batch: Batch, stores: Sequence[SlotStore]) -> Tensor:
            values = normalize(to_values(x).view(-1, dim), None).view(len(x), -1)
            x = inward(x)
            if loan is not None:
                loan.op, loan.fresh = op, kernels.concat(x[:, boundary:], values, 1)
            qkv = kernels.concat(x, values, 1)
            return outward(kernels.attention(qkv, op, stores[op.lane], batch))

        return run


@dataclass(frozen=True)
class SharedAttention:
    """It has the shape of its lender, and only queries of its own."""

    lender: NormedValueAttention
    name: str = "self_attn"

    @property
    def max_ranks(self) -> int:
        return self.lender.max_ranks

    def load(self, shard: WeightSlicer) -> Run:
        kernels, like, dim = shard.kernels, self.lender, self.lender.head_dim
        loan, q_norm = shard.common(like, _Loan), like.head_norm(shard, like.q_norm)
        own = span(like.own_heads(shard)[0], dim)
        q = shard.rows("q_proj", like.heads * dim, own, like.qkv_bias)
        inward, outward = shard.fuse(like.reordered(q)), like.outward(shard)

        def run(x: Tensor, batch: Batch, stores: Sequence[SlotStore]) -> Tensor:
            assert loan.op is not None
            op, qkv = replace(loan.op, q_norm=q_norm), kernels.concat(inward(x), loan.fresh, 1)
            return outward(kernels.attention(qkv, op, stores[op.lane], batch))

        return run
