"""The kernel interface in plain torch. A tuned back end overrides what it tunes."""

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from kvmesh.worker.distributed.collectives import Collectives
from kvmesh.worker.kernels.arena import Cells, PartShape, cell_size
from kvmesh.worker.kernels.batch import Batch
from kvmesh.worker.kernels.interface import (
    PLAIN,
    Activation,
    Among,
    AttentionOp,
    DeltaOp,
    Expansion,
    Forward,
    LatentOp,
    Packed,
    RecurrentStore,
    RouteOp,
    SlotStore,
    SplitNormOp,
    Storage,
)
from kvmesh.worker.kernels.low_rank import DenseLowRank, LowRankStore, Part, Selection
from kvmesh.worker.kernels.quantized import Matrix, joined
from kvmesh.worker.kernels.reference import attention, delta, experts, low_rank, pointwise, products
from kvmesh.worker.kernels.reference.pointwise import gated, normalize


class TorchKernels:
    """See `Kernels` for what each method does."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.activation_dtype = dtype
        self.description = "plain torch"
        self._norms = 0
        if device.type == "cuda":  # cuDNN would plan anew for each length of a context
            torch.backends.cuda.enable_cudnn_sdp(False)

    def _own(self, weight: Tensor) -> Tensor:
        """A copy, since a view would keep all of the caller's larger tensor alive."""
        return weight.to(self.device, self.dtype, copy=True, memory_format=torch.contiguous_format)

    def pack(self, weight: Matrix, bias: Tensor | None = None) -> Packed:
        held = self._own(weight) if isinstance(weight, Tensor) else weight.to(self.device)
        return products.Affine(held, None if bias is None else self._own(bias))

    def linear(self, x: Tensor, weight: Packed) -> Tensor:
        return products.linear(x, weight)

    def activated_linear(self, x: Tensor, weight: Packed, activation: Activation) -> Tensor:
        return pointwise.activate(self.linear(x, weight), activation)

    def pack_precise(self, weight: Tensor) -> Packed:
        return weight

    def precise_linear(self, x: Tensor, weight: Packed) -> Tensor:
        return F.linear(x.float(), weight)

    def embed(self, ids: Tensor, weight: Packed, first: int) -> Tensor:
        return products.embed(ids, weight.weight, first).to(self.dtype)

    def pack_gated(self, gate: Matrix, up: Matrix, bias: Tensor | None = None) -> Packed:
        return self.pack(joined([gate, up]), bias)

    def gated_linear(self, x: Tensor, weight: Packed, activation: Activation) -> Tensor:
        return gated(self.linear(x, weight), activation)

    def gated(self, both: Tensor, activation: Activation) -> Tensor:
        return gated(both, activation)

    def low_rank_store(
        self, slots: int, rank: int, inputs: int, parts: Sequence[Part]
    ) -> LowRankStore:
        return DenseLowRank(slots, rank, inputs, parts, self.dtype, self.device)

    def add_low_rank(
        self, out: Tensor, x: Tensor, store: LowRankStore, selection: Selection
    ) -> None:
        assert isinstance(store, DenseLowRank)
        low_rank.add_low_rank(out, x, store, selection)

    def rms_norm(
        self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None
    ) -> Tensor:
        self._norms += 1
        return normalize(x if residual is None else residual.add_(x), weight, eps)

    def layer_norm(
        self, x: Tensor, weight: Tensor, bias: Tensor, eps: float, residual: Tensor | None = None
    ) -> Tensor:
        self._norms += 1
        x = x if residual is None else residual.add_(x)
        return F.layer_norm(x.float(), weight.shape, weight, bias, eps).to(x.dtype)

    def mean_squares(self, x: Tensor, op: SplitNormOp) -> Tensor:
        parts = zip(x.float().square().tensor_split([op.boundary], 1), op.counts, strict=True)
        return torch.stack([part.sum(1) / count for part, count in parts], 1)

    def split_norm(self, x: Tensor, op: SplitNormOp, means: Tensor) -> None:
        factors = (means + op.eps).rsqrt()
        for which, part in enumerate((slice(op.boundary), slice(op.boundary, None))):
            x[:, part] = x[:, part] * factors[:, which, None] * op.weight[part]

    def scale(self, x: Tensor, factors: Tensor) -> Tensor:
        return (x * factors).to(x.dtype)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def gate(self, x: Tensor, gate: Tensor, function: Activation | Literal["sigmoid"]) -> Tensor:
        return pointwise.gate(x, gate, function)

    def concat(self, x: Tensor, y: Tensor, heads: int) -> Tensor:
        return torch.cat([x.unflatten(1, (heads, -1)), y.unflatten(1, (heads, -1))], 2).flatten(1)

    def new_bytes(self, count: int) -> Tensor:
        return torch.empty(count, dtype=torch.uint8, device=self.device)

    def _cells(self, cells: int, size: int, slots: int, storage: Storage) -> Cells:
        if storage.allot is not None:
            return storage.allot(cells, size)
        return Cells.of(self.new_bytes(slots * cells * size), cells, size)

    def _paged_store(
        self, count: int, layers: int, slots: int, shape: tuple[int, int, int], storage: Storage
    ) -> attention.PagedStore:
        parts = [PartShape(shape, storage.kv_type or self.dtype)] * count
        if storage.kv_type is not None:
            parts.append(PartShape((*shape[:2], 2), torch.float32))
        return attention.PagedStore(self._cells(layers, cell_size(parts), slots, storage), parts)

    def kv_store(
        self, layers: int, slots: int, heads: int, block: int, dim: int, storage: Storage = PLAIN
    ) -> SlotStore:
        return self._paged_store(2, layers, slots, (block, heads, dim), storage)

    def attention(self, qkv: Tensor, op: AttentionOp, store: SlotStore, batch: Batch) -> Tensor:
        assert isinstance(store, attention.PagedStore)
        return attention.paged_attention(qkv, op, store, batch)

    def latent_store(
        self, layers: int, slots: int, block: int, dim: int, storage: Storage = PLAIN
    ) -> SlotStore:
        return self._paged_store(1, layers, slots, (block, 1, dim), storage)

    def latent_attention(
        self, queries: Tensor, latent: Tensor, op: LatentOp, store: SlotStore, batch: Batch
    ) -> Tensor:
        assert isinstance(store, attention.PagedStore)
        return attention.latent_attention(queries, latent, op, store, batch)

    def expands(self, op: LatentOp, expansion: Expansion, batch: Batch) -> bool:
        return False

    def expanded_attention(
        self,
        queries: Tensor,
        latent: Tensor,
        op: LatentOp,
        expansion: Expansion,
        store: SlotStore,
        batch: Batch,
    ) -> Tensor:
        plain = queries.shape[1] - op.heads * op.rope.shape[1]
        folded = self.head_linear(queries[:, :plain], expansion.keys)
        folded = self.concat(folded, queries[:, plain:], op.heads)
        attended = self.latent_attention(folded, latent, op, store, batch)
        return self.head_linear(attended, expansion.values)

    def pack_heads(self, weight: Tensor) -> Packed:
        return self._own(weight)

    def head_linear(self, x: Tensor, weight: Packed) -> Tensor:
        by_head = x.unflatten(1, (len(weight), -1)).transpose(0, 1).to(self.dtype)
        return (by_head @ weight.mT).transpose(0, 1).flatten(1).contiguous().to(x.dtype)

    def route(self, logits: Tensor, op: RouteOp) -> tuple[Tensor, Tensor]:
        return experts.route(logits, op)

    def pack_experts(
        self,
        gate: Matrix,
        up: Matrix,
        down: Matrix,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
    ) -> Packed:
        gate_up = self.pack_gated(gate, up, gate_up_bias)
        return experts.StackedExperts(gate_up, self.pack(down, down_bias))

    def experts(
        self,
        x: Tensor,
        weight: Packed,
        chosen: Tensor,
        shares: Tensor,
        activation: Activation,
        among: Among | None = None,
    ) -> Tensor:
        return experts.mix(x, weight, chosen, shares, activation, among)

    def count_choices(self, chosen: Tensor, counts: Tensor, batch: Batch) -> None:
        real = counts.new_ones(chosen.shape)
        if batch.replayable:
            real *= (batch.rows < len(batch.tables[0]) - 1)[:, None]
        counts.index_add_(0, chosen.flatten(), real.flatten())

    def recurrent_store(
        self,
        layers: int,
        slots: int,
        heads: int,
        conv: tuple[int, int],
        state: tuple[int, int, int],
        storage: Storage = PLAIN,
    ) -> RecurrentStore:
        parts = [PartShape(conv, torch.float32), PartShape(state, torch.float32)]
        cells = self._cells(layers * heads, cell_size(parts), slots, storage)
        return RecurrentStore(cells, heads, parts)

    def gated_delta(
        self, qkv: Tensor, a: Tensor, b: Tensor, op: DeltaOp, store: RecurrentStore, batch: Batch
    ) -> Tensor:
        return delta.gated_delta(qkv, a, b, op, store, batch)

    def progress(self) -> int:
        return self._norms

    def collectives(self, base: Collectives, same_host: bool) -> Collectives:
        return base

    def accelerate(self, forward: Forward, tables: tuple[Tensor, ...], max_seqs: int) -> Forward:
        return forward
