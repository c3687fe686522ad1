"""Grouped-query attention, full, windowed or in chunks. Ranks split it by KV head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvmesh.cluster.cache.identity import CacheRepresentation
from kvmesh.cluster.cache.layout import Lane, LaneKind, head_range, split
from kvmesh.worker.kernels.batch import Batch
from kvmesh.worker.kernels.interface import (
    AttentionOp,
    Kernels,
    SlotStore,
    SplitNormOp,
    Storage,
    Temperature,
)
from kvmesh.worker.models.kv_scales import load_kv_scales
from kvmesh.worker.models.layers.block import Norm, Run, fused_rows
from kvmesh.worker.models.rope import Rope, in_halves
from kvmesh.worker.models.weight import Linear, Weight
from kvmesh.worker.models.weight_slicer import WeightSlicer, span


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None
    interleaved: bool = False  # the checkpoint rotates neighbouring dimensions together
    window: int = 0
    chunked: bool = False  # see `AttentionOp`. The cache keeps a window, which holds the chunk
    scale: float | None = None  # head_dim ** -0.5 if None
    soft_cap: float = 0.0
    sinks: bool = False
    temperature: Temperature | None = None
    fused: bool = False  # one qkv_proj holds all queries, then all keys, then all values
    transposed: bool = False  # matrices are stored as [in, out]
    qkv_bias: bool = False
    out_bias: bool = False
    q_norm: Norm | None = None  # over each head, before the rope
    k_norm: Norm | None = None
    whole_norms: bool = False  # those two are over all heads at once, and so over all ranks
    gated: bool = False  # each head's query is followed by a sigmoid gate for its output
    name: str = "self_attn"

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.heads} attention heads cannot share {self.kv_heads} KV heads")
        if self.rope is not None:
            self.rope.width(self.head_dim)

    @property
    def max_ranks(self) -> int:
        return self.heads

    @property
    def lane(self) -> Lane:
        return Lane(LaneKind.PAGED, CacheRepresentation.KEY_VALUE, (), self.kv_heads, self.window)

    def new_store(
        self, kernels: Kernels, layers: int, heads: int, slots: int, block: int, storage: Storage
    ) -> SlotStore:
        return kernels.kv_store(layers, slots, heads, block, self.head_dim, storage)

    def query_range(self, rank: int, size: int) -> range:
        """The queries of this rank's KV heads; ranks that hold the same head divide its queries."""
        own, group = head_range(self.kv_heads, rank, size), self.heads // self.kv_heads
        queries = range(own.start * group, own.stop * group)
        if size <= self.kv_heads:
            return queries
        holders = split(size, own.start, self.kv_heads)
        return queries[span(split(group, holders.index(rank), len(holders)))]

    def own_heads(self, shard: WeightSlicer) -> tuple[range, range]:
        """This rank's query heads, and its KV heads."""
        rank, size = shard.topology.tensor.rank, shard.topology.tensor.size
        return self.query_range(rank, size), head_range(self.kv_heads, rank, size)

    def load(self, shard: WeightSlicer) -> Run:
        shard = replace(shard, transposed=self.transposed)
        kernels, dim, gated = shard.kernels, self.head_dim, self.gated
        queries, keys = self.own_heads(shard)
        inward = shard.fuse(*self._projections(shard, queries, keys))
        outward, op = self.outward(shard), self.op(shard)
        normalize = self._whole_norms(shard, queries, keys) if self.whole_norms else None
        gate_start = (len(queries) + 2 * len(keys)) * dim

        def run(x: Tensor, batch: Batch, stores: Sequence[SlotStore]) -> Tensor:
            x = inward(x)
            if normalize is not None:
                normalize(x)
            if gated:
                heads = kernels.attention(x[:, :gate_start], op, stores[op.lane], batch)
                heads = kernels.gate(heads, x[:, gate_start:], "sigmoid")
            else:
                heads = kernels.attention(x, op, stores[op.lane], batch)
            return outward(heads)

        return run

    def outward(self, shard: WeightSlicer) -> Linear:
        own = span(self.own_heads(shard)[0], self.head_dim)
        return shard.output("o_proj", self.heads * self.head_dim, own, self.out_bias)

    def head_norm(self, shard: WeightSlicer, norm: Norm | None) -> Tensor | None:
        if norm is None or self.whole_norms:
            return None
        return self._in_order(norm.weight(shard, self.head_dim))

    def reordered(self, weight: Weight) -> Weight:
        """A projection to queries or keys, with its outputs in the kernels' order."""
        rows = torch.arange(weight.outputs, device="cpu")
        order = self._in_order(rows)
        return weight if order is rows else weight.pick(order)

    def op(self, shard: WeightSlicer) -> AttentionOp:
        dim, (queries, keys) = self.head_dim, self.own_heads(shard)
        if self.rope is None:
            table = torch.empty((shard.positions, 0), device=shard.kernels.device)
        else:
            table = shard.rope(self.rope, dim, self.window if self.chunked else 0)
        return AttentionOp(
            lane=shard.lane,
            layer=shard.layer,
            heads=len(queries),
            kv_heads=len(keys),
            head_dim=dim,
            scale=self.scale or dim**-0.5,
            rope=table,
            window=self.window,
            q_norm=self.head_norm(shard, self.q_norm),
            k_norm=self.head_norm(shard, self.k_norm),
            eps=self.q_norm.eps if self.q_norm else 0.0,
            kv_scales=load_kv_scales(shard, self.kv_heads, keys),
            chunked=self.chunked,
            soft_cap=self.soft_cap,
            sinks=shard.floats("sinks", (self.heads,), span(queries)) if self.sinks else None,
            temperature=self.temperature,
        )

    def _projections(self, shard: WeightSlicer, queries: range, keys: range) -> list[Weight]:
        """Queries, keys and values, then any gates."""
        dim, bias, query_rows = self.head_dim, self.qkv_bias, self.head_dim * (1 + self.gated)
        sizes = [self.heads * query_rows, self.kv_heads * dim, self.kv_heads * dim]
        parts = [span(queries, query_rows), span(keys, dim), span(keys, dim)]
        if self.fused:
            q, k, v = fused_rows(shard, "qkv_proj", sizes, parts, bias)
        else:
            names = ("q_proj", "k_proj", "v_proj")
            q, k, v = (shard.rows(*each, bias) for each in zip(names, sizes, parts, strict=True))
        gates = []
        if self.gated:
            rows = torch.arange(q.outputs).view(-1, 2, dim)
            q, gates = q.pick(rows[:, 0].flatten()), [q.pick(rows[:, 1].flatten())]
        return [self.reordered(q), self.reordered(k), v, *gates]

    def _in_order(self, dims: Tensor) -> Tensor:
        """[heads * D] in the kernels' order. Scores stay, as queries and keys move alike."""
        if self.rope is None:
            return dims
        heads, width = dims.view(-1, self.head_dim), self.rope.width(self.head_dim)
        if self.interleaved:
            return torch.cat([in_halves(heads[:, :width]), heads[:, width:]], 1).flatten()
        if self.rope.rope_type == "proportional":  # what turns is the start of each half
            parts = heads.unflatten(1, (2, -1)).tensor_split([width // 2], 2)
            return torch.cat([part.flatten(1) for part in parts], 1).flatten()
        return dims

    def _whole_norms(
        self, shard: WeightSlicer, queries: range, keys: range
    ) -> Callable[[Tensor], None]:
        """Norms the queries and keys of a projection's result in place."""
        assert self.q_norm and self.k_norm
        kernels, tensor, dim = shard.kernels, shard.topology.tensor, self.head_dim
        q = self.q_norm.weight(shard, self.heads * dim)[span(queries, dim)]
        k = self.k_norm.weight(shard, self.kv_heads * dim)[span(keys, dim)]
        holders = sum(head_range(self.kv_heads, n, tensor.size) == keys for n in range(tensor.size))
        counts = self.heads * dim, self.kv_heads * dim * holders
        op = SplitNormOp(self._in_order(torch.cat([q, k])), len(q), counts, self.q_norm.eps)

        def normalize(x: Tensor) -> None:
            x = x[:, : len(op.weight)]
            kernels.split_norm(x, op, tensor.all_reduce(kernels.mean_squares(x, op)))

        return normalize
