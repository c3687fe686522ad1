"""Multi-head latent attention (MLA). Ranks split the query heads, and all hold the same latent.

Only a long chunk gains by expanding the latent to keys and values. Otherwise the key expansion is
applied to the queries, and the value expansion to the result.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvmesh.cluster.cache.identity import CacheRepresentation
from kvmesh.cluster.cache.layout import Lane, LaneKind
from kvmesh.worker.kernels.batch import Batch
from kvmesh.worker.kernels.interface import (
    Expansion,
    Kernels,
    LatentOp,
    Packed,
    SlotStore,
    Storage,
    Temperature,
)
from kvmesh.worker.models.adapter_bank import Origin
from kvmesh.worker.models.layers.block import Run
from kvmesh.worker.models.rope import Rope, in_halves
from kvmesh.worker.models.weight import Linear, Weight, adapted
from kvmesh.worker.models.weight_slicer import WeightSlicer, span

_EPS = 1e-6  # of both inner norms, whatever the config's rms_norm_eps


@dataclass(frozen=True)
class LatentAttention:
    heads: int
    query_rank: int | None  # None if queries come straight from the hidden state
    latent_dim: int
    plain_dim: int  # the part of a query or key that does not rotate
    rotary_dim: int
    value_dim: int
    rope: Rope
    scale: float
    interleaved: bool  # the checkpoint rotates neighbouring dimensions together
    bias: bool = False
    temperature: Temperature | None = None
    name: str = "self_attn"

    def __post_init__(self) -> None:
        if self.rope.width(self.rotary_dim) != self.rotary_dim:
            raise ValueError("the rope of a latent cannot have a partial_rotary_factor")

    @property
    def max_ranks(self) -> int:
        return self.heads

    @property
    def lane(self) -> Lane:
        return Lane(LaneKind.PAGED, CacheRepresentation.COMPRESSED_LATENT_ROTARY, (), 0)

    def new_store(
        self, kernels: Kernels, layers: int, heads: int, slots: int, block: int, storage: Storage
    ) -> SlotStore:
        return kernels.latent_store(
            layers, slots, block, self.latent_dim + self.rotary_dim, storage
        )

    def load(self, shard: WeightSlicer) -> Run:
        kernels, rank, latent_dim = shard.kernels, self.query_rank, self.latent_dim
        own = shard.topology.share(self.heads)
        heads = len(own)

        latent = shard.rows("kv_a_proj_with_mqa", latent_dim + self.rotary_dim, bias=self.bias)
        rows = torch.arange(latent.outputs)
        latent = latent.pick(torch.cat([rows[:latent_dim], self._in_halves(rows[latent_dim:])]))
        latent_norm = shard.floats("kv_a_layernorm.weight", (latent_dim,))
        if rank:
            inward = shard.fuse(latent, shard.rows("q_a_proj", rank, bias=self.bias))
            query_norm = shard.floats("q_a_layernorm.weight", (rank,))
            query_up = shard.fuse(self._queries(shard, "q_b_proj", own))
        else:
            inward = shard.fuse(latent, self._queries(shard, "q_proj", own))

        width = self.plain_dim + self.value_dim
        expansion = shard.rows("kv_b_proj", self.heads * width, span(own, width), inputs=latent_dim)
        # Half of it is multiplied transposed, which no layout's groups of inputs would survive.
        by_head = expansion.widened().view(heads, width, latent_dim)
        keys, values = slice(self.plain_dim), slice(self.plain_dim, None)
        halves = by_head[:, keys].mT, by_head[:, values]
        packed = Expansion(*(kernels.pack_heads(half.contiguous()) for half in halves))
        to_latent = _by_head(kernels, packed.keys, heads, expansion.origin, keys, transposed=True)
        to_values = _by_head(
            kernels, packed.values, heads, expansion.origin, values, transposed=False
        )
        adapters = shard.adapters
        outward = shard.output(
            "o_proj", self.heads * self.value_dim, span(own, self.value_dim), self.bias
        )
        table = shard.rope(self.rope, self.rotary_dim)
        op = LatentOp(
            shard.lane, shard.layer, heads, latent_dim, self.scale, table, self.temperature
        )
        row, plain = latent_dim + self.rotary_dim, heads * self.plain_dim

        def run(x: Tensor, batch: Batch, stores: Sequence[SlotStore]) -> Tensor:
            x = inward(x)  # the latent, its rotary key, then the queries
            normed = kernels.rms_norm(x[:, :latent_dim], latent_norm, _EPS)
            stored = kernels.concat(normed, x[:, latent_dim:row], 1)
            q = x[:, row:]
            if rank:
                q = query_up(kernels.rms_norm(q, query_norm, _EPS))
            if kernels.expands(op, packed, batch) and not (adapters and adapters.in_use):
                return outward(
                    kernels.expanded_attention(q, stored, op, packed, stores[op.lane], batch)
                )
            q = kernels.concat(to_latent(q[:, :plain]), q[:, plain:], heads)
            attended = kernels.latent_attention(q, stored, op, stores[op.lane], batch)
            return outward(to_values(attended))

        return run

    def _queries(self, shard: WeightSlicer, name: str, own: range) -> Weight:
        """The plain parts of all this rank's heads, then their rotary parts."""
        width = self.plain_dim + self.rotary_dim
        q = shard.rows(name, self.heads * width, span(own, width), inputs=self.query_rank or 0)
        plain, rotary = torch.arange(q.outputs).view(-1, width).tensor_split([self.plain_dim], 1)
        return q.pick(torch.cat([plain.flatten(), self._in_halves(rotary).flatten()]))

    def _in_halves(self, rows: Tensor) -> Tensor:
        """Rotary dimensions in the kernels' order. Scores stay, as queries and keys move alike."""
        return in_halves(rows) if self.interleaved else rows


def _by_head(
    kernels: Kernels,
    packed: Packed,
    heads: int,
    origin: Origin | None,
    rows: slice,
    transposed: bool,
) -> Linear:
    """The products with those rows of each head's part of the expansion."""
    width = len(origin.rows) // heads if origin else 0
    origins = [
        origin
        and replace(origin.pick(span(range(n, n + 1), width)).pick(rows), transposed=transposed)
        for n in range(heads)
    ]
    return adapted(lambda x: kernels.head_linear(x, packed), origins, by_head=True)
