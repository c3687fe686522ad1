"""Gated DeltaNet: a recurrent state in place of keys and values. Ranks split it by key head."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from kvmesh.cluster.cache.identity import CacheRepresentation
from kvmesh.cluster.cache.layout import Lane, LaneKind
from kvmesh.worker.kernels.batch import Batch
from kvmesh.worker.kernels.interface import DeltaOp, Kernels, RecurrentStore, SlotStore, Storage
from kvmesh.worker.models.layers.block import Run
from kvmesh.worker.models.weight import Weight
from kvmesh.worker.models.weight_slicer import WeightSlicer, span


@dataclass(frozen=True)
class GatedDelta:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    eps: float
    fused_by_head: bool  # two input projections, ordered by key head, in place of four
    name: str = "linear_attn"

    def __post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            raise ValueError(
                f"{self.value_heads} value heads cannot share {self.key_heads} key heads"
            )

    @property
    def max_ranks(self) -> int:
        return self.key_heads

    @property
    def lane(self) -> Lane:
        return Lane(LaneKind.STATE, CacheRepresentation.RECURRENT_STATE, (), self.key_heads)

    @property
    def _group(self) -> int:
        return self.value_heads // self.key_heads

    @property
    def _channels(self) -> tuple[int, int, int]:
        """Of one key head: its query, its key and its values."""
        return self.key_dim, self.key_dim, self._group * self.value_dim

    def new_store(
        self, kernels: Kernels, layers: int, heads: int, slots: int, block: int, storage: Storage
    ) -> SlotStore:
        conv = (sum(self._channels), self.conv_width - 1)
        state = (self._group, self.key_dim, self.value_dim)
        return kernels.recurrent_store(layers, slots, heads, conv, state, storage)

    def load(self, shard: WeightSlicer) -> Run:
        kernels, group, value_dim, eps = shard.kernels, self._group, self.value_dim, self.eps
        own = shard.topology.share(self.key_heads)
        parts = self._projections(shard, own)
        inward = shard.fuse(*parts)
        _, _, z_start, b_start, a_start, _ = accumulate(part.outputs for part in parts)
        outward = shard.output(
            "out_proj", self.value_heads * value_dim, span(own, group * value_dim)
        )
        norm = shard.floats("norm.weight", (value_dim,))
        conv_shape = (self.key_heads * sum(self._channels), 1, self.conv_width)
        conv = [shard.floats("conv1d.weight", conv_shape, part) for part in self._qkv_rows(own)]
        op = DeltaOp(
            lane=shard.lane,
            layer=shard.layer,
            key_heads=len(own),
            value_heads=len(own) * group,
            key_dim=self.key_dim,
            value_dim=value_dim,
            conv=torch.cat(conv).flatten(1),
            a_log=shard.floats("A_log", (self.value_heads,), span(own, group)),
            dt_bias=shard.floats("dt_bias", (self.value_heads,), span(own, group)),
        )

        def run(x: Tensor, batch: Batch, stores: Sequence[SlotStore]) -> Tensor:
            store = stores[op.lane]
            assert isinstance(store, RecurrentStore)
            x = inward(x)
            a, b = x[:, a_start:], x[:, b_start:a_start]
            heads = kernels.gated_delta(x[:, :z_start], a, b, op, store, batch)
            heads = kernels.rms_norm(heads.view(-1, value_dim), norm, eps).view(heads.shape)
            return outward(kernels.gate(heads, x[:, z_start:b_start], "silu"))

        return run

    def _qkv_rows(self, own: range) -> list[slice]:
        """Where some key heads lie among all queries, then all keys, then all values."""
        starts = accumulate((self.key_heads * width for width in self._channels), initial=0)
        return [
            slice(start + own.start * width, start + own.stop * width)
            for start, width in zip(starts, self._channels, strict=False)
        ]

    def _projections(self, shard: WeightSlicer, own: range) -> list[Weight]:
        """Queries, keys, values, the output gate z, then b and a."""

        def by_head(name: str, *widths: int) -> list[Weight]:
            stored = shard.rows(name, self.key_heads * sum(widths), span(own, sum(widths)))
            rows = torch.arange(stored.outputs).view(len(own), -1)
            return [stored.pick(part.flatten()) for part in rows.split(widths, 1)]

        group, values = self._group, self._group * self.value_dim
        if self.fused_by_head:
            qkvz = by_head("in_proj_qkvz", *self._channels, values)
            return qkvz + by_head("in_proj_ba", group, group)
        channels = self.key_heads * sum(self._channels)
        qkv = [shard.rows("in_proj_qkv", channels, part) for part in self._qkv_rows(own)]
        gates = [("in_proj_z", values), ("in_proj_b", group), ("in_proj_a", group)]
        return qkv + [by_head(name, width)[0] for name, width in gates]
