"""The kernel interface on a GPU. Plain weights, their products and the stores are torch's.

Nothing that a step calls may wait for the device or copy from the host, inherited methods included:
either would fail while a graph is recorded.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from kvmesh.worker.kernels.batch import Batch
from kvmesh.worker.kernels.cuda import (
    attention,
    coded,
    delta,
    expanded,
    experts,
    lookup,
    low_rank,
    products,
    router,
    rowwise,
    self_check,
)
from kvmesh.worker.kernels.cuda.coded import Coded
from kvmesh.worker.kernels.cuda.graphs import Recorder, Recordings, ReplayedForward
from kvmesh.worker.kernels.cuda.paging import Pages
from kvmesh.worker.kernels.cuda.plain import PlainKernels
from kvmesh.worker.kernels.cuda.prefix_plan import Planner
from kvmesh.worker.kernels.cuda.probes import Probes
from kvmesh.worker.kernels.cuda.rotary import Rotation, rotate_and_store
from kvmesh.worker.kernels.cuda.tiling import Card
from kvmesh.worker.kernels.interface import (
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
    Sized,
    SlotStore,
    SplitNormOp,
)
from kvmesh.worker.kernels.low_rank import DenseLowRank, LowRankStore, Selection
from kvmesh.worker.kernels.quantized import Matrix, Quantized
from kvmesh.worker.kernels.reference import TorchKernels
from kvmesh.worker.kernels.reference.attention import PagedStore

# Plain torch's need the host's knowledge of a step, which a recording lacks.
_UNRECORDABLE = {"attention", "latent_attention", "experts", "gated_delta"}


class CudaKernels(TorchKernels):
    """See `Kernels` and `Checked` for what each method does."""

    def __init__(
        self, device: torch.device, dtype: torch.dtype, card: Card, recorder: Callable[[], Recorder]
    ) -> None:
        super().__init__(device, dtype)
        self.description = "Triton kernels"
        self.card = card
        self._planner = Planner()
        self._plain = PlainKernels(device, dtype)
        self._recorder = recorder  # a memory pool cannot be used again once its graphs are gone

    def pack(self, weight: Matrix, bias: Tensor | None = None) -> Packed:
        if isinstance(weight, Quantized):
            return coded.pack(weight, bias, self.device, self.dtype)
        return super().pack(weight, bias)

    def linear(self, x: Tensor, weight: Packed) -> Tensor:
        if isinstance(weight, Coded):
            return products.linear(x, weight, self.card)
        return super().linear(x, weight)

    def embed(self, ids: Tensor, weight: Packed, first: int) -> Tensor:
        if isinstance(weight, Coded):
            return lookup.widened_rows(weight, self.dtype, ids, first)
        return super().embed(ids, weight, first)

    def gated_linear(self, x: Tensor, weight: Packed, activation: Activation) -> Tensor:
        if isinstance(weight, Coded):
            return products.linear(x, weight, self.card, activation)
        return rowwise.gate(self.linear(x, weight), activation)

    def gated(self, both: Tensor, activation: Activation) -> Tensor:
        return rowwise.gate(both, activation)

    def add_low_rank(
        self, out: Tensor, x: Tensor, store: LowRankStore, selection: Selection
    ) -> None:
        assert isinstance(store, DenseLowRank)
        low_rank.add_low_rank(out, x, store, selection)

    def rms_norm(
        self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None
    ) -> Tensor:
        self._norms += 1
        return rowwise.norm(x, weight, None, eps, residual)

    def layer_norm(
        self, x: Tensor, weight: Tensor, bias: Tensor, eps: float, residual: Tensor | None = None
    ) -> Tensor:
        self._norms += 1
        return rowwise.norm(x, weight, bias, eps, residual)

    def mean_squares(self, x: Tensor, op: SplitNormOp) -> Tensor:
        return rowwise.mean_squares(x, op)

    def split_norm(self, x: Tensor, op: SplitNormOp, means: Tensor) -> None:
        rowwise.split_norm(x, op, means)

    def attention(self, qkv: Tensor, op: AttentionOp, store: SlotStore, batch: Batch) -> Tensor:
        assert isinstance(store, PagedStore)
        pages = Pages.of(store, op.layer, batch.tables[op.lane], op.head_dim, self.card)
        chunk = op.window if op.chunked else 0
        rotation = Rotation(op.rope, 0, op.temperature, op.q_norm, op.k_norm, op.eps, chunk)
        width = op.heads * op.head_dim
        queries, fresh = qkv[:, :width], qkv[:, width:]
        queries = rotate_and_store(queries, fresh, rotation, op.kv_scales, pages, batch)
        return attention.attend(queries, pages, batch, op, self.card, self._planner)

    def latent_attention(
        self, queries: Tensor, latent: Tensor, op: LatentOp, store: SlotStore, batch: Batch
    ) -> Tensor:
        assert isinstance(store, PagedStore)
        pages = Pages.of(store, op.layer, batch.tables[op.lane], op.latent_dim, self.card)
        rotation = Rotation(op.rope, op.latent_dim, op.temperature)
        queries = rotate_and_store(queries, latent, rotation, None, pages, batch)
        return attention.attend(queries, pages, batch, op, self.card, self._planner)

    def expands(self, op: LatentOp, expansion: Expansion, batch: Batch) -> bool:
        return expanded.gains(op, expansion, batch)

    def expanded_attention(
        self,
        queries: Tensor,
        latent: Tensor,
        op: LatentOp,
        expansion: Expansion,
        store: SlotStore,
        batch: Batch,
    ) -> Tensor:
        assert isinstance(store, PagedStore)
        pages = Pages.of(store, op.layer, batch.tables[op.lane], op.latent_dim, self.card)
        rotate_and_store(
            latent[:, :0], latent, Rotation(op.rope, op.latent_dim), None, pages, batch
        )
        results = expanded.attend_expanded(queries, op, expansion, store, batch, self.card)
        if count := batch.decodes:
            decodes = queries[:count], latent[:count], op, expansion, store, batch.decodes_alone
            results.insert(0, super().expanded_attention(*decodes))
        return results[0] if len(results) == 1 else torch.cat(results)

    def route(self, logits: Tensor, op: RouteOp) -> tuple[Tensor, Tensor]:
        return router.route(logits, op)

    def pack_experts(
        self,
        gate: Matrix,
        up: Matrix,
        down: Matrix,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
    ) -> Packed:
        gate_up = self.pack_gated(gate, up, gate_up_bias)
        return experts.Stacks(gate.shape[0], gate_up, self.pack(down, down_bias))

    def experts(
        self,
        x: Tensor,
        weight: Packed,
        chosen: Tensor,
        shares: Tensor,
        activation: Activation,
        among: Among | None = None,
    ) -> Tensor:
        return experts.run_experts(x, weight, chosen, shares, activation, self.card, among)

    def count_choices(self, chosen: Tensor, counts: Tensor, batch: Batch) -> None:
        router.count_choices(chosen, counts, batch)

    def gated_delta(
        self, qkv: Tensor, a: Tensor, b: Tensor, op: DeltaOp, store: RecurrentStore, batch: Batch
    ) -> Tensor:
        return delta.gated_delta(qkv, a, b, op, store, batch)

    def accelerate(self, forward: Forward, tables: tuple[Tensor, ...], max_seqs: int) -> Forward:
        return ReplayedForward(forward, tables, max_seqs, self._recorder())

    def record(self, step: Sized, most: int) -> Sized:
        return Recordings(step, most, self._recorder())

    def progress(self) -> int:
        return self._norms + self._plain.progress()

    def find_faults(
        self, trial: Callable[[], None], tokens: int, context: int, tell: Callable[[str], None]
    ) -> dict[str, str]:
        calls, faults = self_check.noted_calls(self, self._plain, trial), {}
        probes = Probes(self._plain, tokens, context)
        for name, fault in self_check.faults_of(self, self._plain, calls, probes, tell):
            faults[name] = fault
            self.fall_back([name])  # or the kernels that call it would fail too
        return faults

    def fall_back(self, names: Iterable[str]) -> bool:
        vars(self).update({name: getattr(self._plain, name) for name in names})
        if vars(self).keys() & {"latent_attention", "expanded_attention"}:
            vars(self)["expands"] = self._plain.expands
        return not vars(self).keys() & _UNRECORDABLE
