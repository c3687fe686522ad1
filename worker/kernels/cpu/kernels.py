"""The kernel interface on the extension. Each method checks shapes and makes one call into C++."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from kvmesh.worker.distributed.collectives import Collectives
from kvmesh.worker.kernels.batch import Batch
from kvmesh.worker.kernels.cpu import _native, shared_memory
from kvmesh.worker.kernels.cpu.addresses import NO_ROWS, Rows, address_of, native_batch, rows_of
from kvmesh.worker.kernels.cpu.coding import native_dtype
from kvmesh.worker.kernels.cpu.low_rank import PanelLowRank
from kvmesh.worker.kernels.cpu.pages import Slabs, map_bytes
from kvmesh.worker.kernels.cpu.replay import Replayer
from kvmesh.worker.kernels.cpu.stores import Blocks
from kvmesh.worker.kernels.cpu.weights import Matrices, PackedExperts, Packer
from kvmesh.worker.kernels.interface import (
    PLAIN,
    Activation,
    Among,
    AttentionOp,
    DeltaOp,
    Forward,
    LatentOp,
    RecurrentStore,
    RouteOp,
    SlotStore,
    SplitNormOp,
    Storage,
    Temperature,
)
from kvmesh.worker.kernels.low_rank import LowRankStore, Part, Selection
from kvmesh.worker.kernels.quantized import Matrix
from kvmesh.worker.kernels.reference import TorchKernels


class CpuKernels(TorchKernels):
    """See `Kernels` for what each method does. Activations are always float32."""

    def __init__(self, dtype: torch.dtype, threads: int, isa: str) -> None:
        super().__init__(torch.device("cpu"), dtype)
        if isa not in _native.runnable_isas():
            raise ValueError(f"this CPU and build cannot run {isa}")
        self.activation_dtype = torch.float32
        self.description = f"C++ kernels, {isa.upper()}, {threads} thread{'s' * (threads != 1)}"
        self._runner = _native.Runner(isa, native_dtype(dtype), threads)
        self._packer = Packer(self._runner, dtype)
        self._adapter_slabs = Slabs()
        self._replayable = True

    def _result(self, rows: int, cols: int) -> tuple[Tensor, Rows]:
        out = torch.from_numpy(self._runner.empty(rows, cols))
        return out, (out.data_ptr(), rows, cols, cols)

    def pack(self, weight: Matrix, bias: Tensor | None = None) -> Matrices:
        return self._packer.pack(weight[None], bias=bias)

    def linear(self, x: Tensor, weight: Matrices) -> Tensor:
        return self._product(x, weight, _native.Activation.none)

    def activated_linear(self, x: Tensor, weight: Matrices, activation: Activation) -> Tensor:
        return self._product(x, weight, _native.Activation[activation])

    def _product(self, x: Tensor, weight: Matrices, activation: _native.Activation) -> Tensor:
        source = rows_of(x, cols=weight.inputs)
        out, target = self._result(source[1], weight.outputs)
        self._runner.linear(source, weight.native, activation, target)
        return out

    def pack_precise(self, weight: Tensor) -> Matrices:
        return self.pack(weight.to(self.dtype))

    def precise_linear(self, x: Tensor, weight: Matrices) -> Tensor:
        return self.linear(x, weight)

    def embed(self, ids: Tensor, weight: Matrices, first: int) -> Tensor:
        out, target = self._result(len(ids), weight.inputs)
        self._runner.embed(address_of(ids, len(ids), torch.int32), weight.native, first, target)
        return out

    def pack_gated(self, gate: Matrix, up: Matrix, bias: Tensor | None = None) -> Matrices:
        return self._packer.pack(gate[None], up[None], bias=bias)

    def gated_linear(self, x: Tensor, weight: Matrices, activation: Activation) -> Tensor:
        return self._product(x, weight, _native.Activation[activation])

    def gated(self, both: Tensor, activation: Activation) -> Tensor:
        inner = both.shape[1] // 2
        return self.gate(both[:, inner:], both[:, :inner], activation)

    def low_rank_store(
        self, slots: int, rank: int, inputs: int, parts: Sequence[Part]
    ) -> LowRankStore:
        return PanelLowRank(slots, rank, inputs, parts, self.dtype, self._adapter_slabs)

    def add_low_rank(
        self, out: Tensor, x: Tensor, store: LowRankStore, selection: Selection
    ) -> None:
        assert isinstance(store, PanelLowRank)
        rows, row_slots = selection
        self._runner.add_low_rank(
            rows_of(out, len(x), store.outputs),
            rows_of(x, cols=store.inputs),
            store.native,
            address_of(rows, len(x), torch.int32),
            address_of(row_slots, len(row_slots), torch.int32),
        )

    def rms_norm(
        self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None
    ) -> Tensor:
        rows, cols = x.shape
        out, target = self._result(rows, cols)
        sums = NO_ROWS if residual is None else rows_of(residual, rows, cols)
        self._runner.rms_norm(rows_of(x), address_of(weight, cols), eps, sums, target)
        return out

    def layer_norm(
        self, x: Tensor, weight: Tensor, bias: Tensor, eps: float, residual: Tensor | None = None
    ) -> Tensor:
        rows, cols = x.shape
        out, target = self._result(rows, cols)
        sums = NO_ROWS if residual is None else rows_of(residual, rows, cols)
        affine = address_of(weight, cols), address_of(bias, cols)
        self._runner.layer_norm(rows_of(x), *affine, eps, sums, target)
        return out

    def mean_squares(self, x: Tensor, op: SplitNormOp) -> Tensor:
        out, target = self._result(len(x), 2)
        self._runner.mean_squares(rows_of(x), _split_norm(op, x), target)
        return out

    def split_norm(self, x: Tensor, op: SplitNormOp, means: Tensor) -> None:
        self._runner.split_norm(rows_of(x), _split_norm(op, x), rows_of(means, len(x), 2))

    def scale(self, x: Tensor, factors: Tensor) -> Tensor:
        out, target = self._result(*x.shape)
        self._runner.scale(rows_of(x), rows_of(factors, len(x), 1), target)
        return out

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        out, target = self._result(*x.shape)
        self._runner.add(rows_of(x), rows_of(y, *x.shape), target)
        return out

    def gate(self, x: Tensor, gate: Tensor, function: Activation | Literal["sigmoid"]) -> Tensor:
        rows, cols = x.shape
        out, target = self._result(rows, cols)
        gates = rows_of(gate, rows, 1 if gate.shape[1] == 1 else cols)
        self._runner.gate(rows_of(x), gates, _native.Activation[function], target)
        return out

    def concat(self, x: Tensor, y: Tensor, heads: int) -> Tensor:
        out, target = self._result(len(x), x.shape[1] + y.shape[1])
        self._runner.concat(rows_of(x), rows_of(y, len(x)), heads, target)
        return out

    def new_bytes(self, count: int) -> Tensor:
        return map_bytes(count)

    def _blocks(
        self, layers: int, slots: int, shape: tuple[int, int, int], latent: bool, storage: Storage
    ) -> Blocks:
        dtype = storage.kv_type or self.dtype
        return Blocks(*shape, dtype, latent, lambda size: self._cells(layers, size, slots, storage))

    def kv_store(
        self, layers: int, slots: int, heads: int, block: int, dim: int, storage: Storage = PLAIN
    ) -> SlotStore:
        return self._blocks(layers, slots, (heads, block, dim), False, storage)

    def attention(self, qkv: Tensor, op: AttentionOp, store: SlotStore, batch: Batch) -> Tensor:
        assert isinstance(store, Blocks) and not store.latent
        dim = op.head_dim
        width, fresh_width = op.heads * dim, 2 * op.kv_heads * dim
        address, tokens, _, stride = rows_of(qkv, len(batch.token_ids), width + fresh_width)
        layer = _native.AttentionLayer(
            store.native(op.layer, op.kv_heads, dim, dim),
            op.heads,
            op.scale,
            rows_of(op.rope, cols=min(dim, op.rope.shape[1])),
            _temperature(op.temperature),
            op.window,
            op.chunked,
            op.soft_cap,
            address_of(op.sinks, op.heads),
            address_of(op.q_norm, dim),
            address_of(op.k_norm, dim),
            op.eps,
            address_of(op.kv_scales, 2 * op.kv_heads),
        )
        queries = address, tokens, width, stride
        fresh = address + width * qkv.itemsize, tokens, fresh_width, stride
        out, target = self._result(tokens, width)
        self._runner.attention(queries, fresh, layer, native_batch(batch, op.lane), target)
        return out

    def attention_work(self) -> _native.AttentionWork:
        """How the latest attention was split, and how many keys it read for each KV head."""
        return self._runner.attention_work()

    def latent_store(
        self, layers: int, slots: int, block: int, dim: int, storage: Storage = PLAIN
    ) -> SlotStore:
        return self._blocks(layers, slots, (1, block, dim), True, storage)

    def latent_attention(
        self, queries: Tensor, latent: Tensor, op: LatentOp, store: SlotStore, batch: Batch
    ) -> Tensor:
        assert isinstance(store, Blocks) and store.latent
        tokens, dim = len(batch.token_ids), op.latent_dim + op.rope.shape[1]
        cache = store.native(op.layer, 1, dim, op.latent_dim)
        shared = cache, op.heads, op.scale, rows_of(op.rope), _temperature(op.temperature)
        out, target = self._result(tokens, op.heads * op.latent_dim)
        self._runner.attention(
            rows_of(queries, tokens, op.heads * dim),
            rows_of(latent, tokens, dim),
            _native.AttentionLayer(*shared, 0, False, 0.0, 0, 0, 0, 0.0, 0),
            native_batch(batch, op.lane),
            target,
        )
        return out

    def pack_heads(self, weight: Tensor) -> Matrices:
        return self._packer.pack(weight)

    def head_linear(self, x: Tensor, weight: Matrices) -> Tensor:
        out, target = self._result(len(x), weight.depth * weight.outputs)
        source = rows_of(x, cols=weight.depth * weight.inputs)
        self._runner.head_linear(source, weight.native, target)
        return out

    def route(self, logits: Tensor, op: RouteOp) -> tuple[Tensor, Tensor]:
        tokens, count = logits.shape
        if op.top_k > count or op.group_top * op.groups > count:
            raise ValueError(f"{count} experts are too few for {op}")
        rule = _native.Route(
            op.scoring == "softmax",
            op.normalize,
            op.scale,
            address_of(op.bias, count),
            op.groups,
            op.kept_groups,
            op.group_top,
        )
        chosen = torch.from_numpy(self._runner.empty(tokens, op.top_k).view("int32"))
        shares, target = self._result(tokens, op.top_k)
        self._runner.route(rows_of(logits), rule, chosen.data_ptr(), target)
        return chosen, shares

    def pack_experts(
        self,
        gate: Matrix,
        up: Matrix,
        down: Matrix,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
    ) -> PackedExperts:
        count, hidden, inner = down.shape
        if gate.shape != (count, inner, hidden):
            raise ValueError(f"experts of {gate.shape} cannot end in {down.shape}")
        gate_up = self._packer.pack(gate, up, bias=gate_up_bias)
        return PackedExperts(gate_up, self._packer.pack(down, bias=down_bias))

    def experts(
        self,
        x: Tensor,
        weight: PackedExperts,
        chosen: Tensor,
        shares: Tensor,
        activation: Activation,
        among: Among | None = None,
    ) -> Tensor:
        among = among or Among(0, weight.down.depth)
        out, target = self._result(*x.shape)
        self._runner.experts(
            rows_of(x, cols=weight.gate_up.inputs),
            weight.gate_up.native,
            weight.down.native,
            among.first,
            weight.down.depth,
            among.total,
            address_of(chosen, shares.numel(), torch.int32),
            rows_of(shares, len(x)),
            _native.Activation[activation],
            target,
        )
        return out

    def count_choices(self, chosen: Tensor, counts: Tensor, batch: Batch) -> None:
        choices, total = chosen.numel(), len(counts)
        source = address_of(chosen, choices, torch.int32)
        self._runner.count_choices(source, choices, address_of(counts, total, torch.int64), total)

    def gated_delta(
        self, qkv: Tensor, a: Tensor, b: Tensor, op: DeltaOp, store: RecurrentStore, batch: Batch
    ) -> Tensor:
        tokens, values = len(batch.token_ids), op.value_heads * op.value_dim
        channels, past = 2 * op.key_heads * op.key_dim + values, op.conv.shape[1] - 1
        slots = store.places.shape[2]
        layer = _native.DeltaLayer(
            op.key_heads,
            op.value_heads,
            op.key_dim,
            op.value_dim,
            rows_of(op.conv, channels),
            address_of(op.a_log, op.value_heads),
            address_of(op.dt_bias, op.value_heads),
            slots,
            address_of(store.places[op.layer], op.key_heads * slots, torch.int64),
            rows_of(store.conv.flatten(1), cols=channels * past // op.key_heads),
            rows_of(store.state.flatten(1), cols=values * op.key_dim // op.key_heads),
        )
        out, target = self._result(tokens, values)
        self._runner.gated_delta(
            rows_of(qkv, tokens, channels),
            rows_of(a, tokens, op.value_heads),
            rows_of(b, tokens, op.value_heads),
            layer,
            native_batch(batch, op.lane),
            target,
        )
        return out

    def progress(self) -> int:
        return self._runner.calls_done()

    def collectives(self, base: Collectives, same_host: bool) -> Collectives:
        if base.size == 1:
            return base
        shared = shared_memory.connect(base, self._runner) if same_host else None
        self._replayable = shared is not None  # a recording cannot hold gloo's calls
        return shared or base

    def accelerate(self, forward: Forward, tables: tuple[Tensor, ...], max_seqs: int) -> Forward:
        return Replayer(self._runner, forward, max_seqs) if self._replayable else forward


def _temperature(heat: Temperature | None) -> _native.Temperature:
    return _native.Temperature(*((heat.strength, heat.period, heat.shift) if heat else (0.0, 1, 0)))


def _split_norm(op: SplitNormOp, x: Tensor) -> _native.SplitNorm:
    if not 0 <= op.boundary <= x.shape[1]:
        raise ValueError(f"rows of {x.shape[1]} have no column {op.boundary}")
    return _native.SplitNorm(address_of(op.weight, x.shape[1]), op.boundary, *op.counts, op.eps)
