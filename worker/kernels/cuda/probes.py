"""Random work for each tuned kernel, in the types, shapes and strides of one call by a model.

A method of `Probes` takes that call's arguments. Whatever a kernel is compiled for stays, so that
the check compiles what the steps will launch. Numbers are replaced where a model's own would
magnify rounding, since a sound kernel must not fail.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvmesh.worker.kernels.arena import Cells
from kvmesh.worker.kernels.batch import Batch, Feeds
from kvmesh.worker.kernels.cuda.coded import Coded
from kvmesh.worker.kernels.cuda.experts import Stacks
from kvmesh.worker.kernels.interface import (
    Activation,
    Among,
    AttentionOp,
    DeltaOp,
    Expansion,
    Kernels,
    LatentOp,
    Packed,
    RecurrentStore,
    RouteOp,
    SplitNormOp,
    Storage,
)
from kvmesh.worker.kernels.low_rank import DenseLowRank, Pair, Selection
from kvmesh.worker.kernels.reference.attention import PagedStore

# Of a row's length. Each is a few times what rounding does, and far below what a fault does.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_IN_8_BITS = 0.2  # where one side may round to 8 bits what the other does not, or otherwise
_TOKENS = (1, 24, 100, 300, 1024)  # for each matrix: one size for each of `tiling`'s choices
_PREFIX = 1024  # tokens, and the decodes that share them: enough for any card to read them once
_SHARERS = 24


class Probe(NamedTuple):
    run: Callable[[Kernels], Sequence[Tensor]]  # each result is compared row by row
    tolerance: float
    outliers: int = 0  # rows of a result that may differ, since two choices nearly tie


class Probes:
    def __init__(self, plain: Kernels, tokens: int, context: int) -> None:
        """`tokens` and `context` are the most that a step and a sequence have."""
        self._plain, self._device, self._tokens, self._context = (
            plain,
            plain.device,
            tokens,
            context,
        )
        self._tolerance = _TOLERANCES[plain.dtype]
        self._generator = torch.Generator().manual_seed(0)
        self._few = min(tokens, _TOKENS[1])

    def linear(self, x: Tensor, weight: Packed) -> Probe:
        return self._product(x, weight, lambda kernels, rows: kernels.linear(rows, weight))

    def gated_linear(self, x: Tensor, weight: Packed, activation: Activation) -> Probe:
        return self._product(x, weight, lambda k, rows: k.gated_linear(rows, weight, activation))

    def gated(self, both: Tensor, activation: Activation) -> Probe:
        both = self._like(both, self._few)
        return Probe(lambda kernels: [kernels.gated(both, activation)], self._tolerance)

    def embed(self, ids: Tensor, weight: Coded, first: int) -> Probe:
        ids = self._integers(max(first - 3, 0), first + weight.form.outputs + 3, self._few)
        return Probe(lambda kernels: [kernels.embed(ids, weight, first)], self._tolerance)

    def add_low_rank(self, out: Tensor, x: Tensor, like: DenseLowRank, _: Selection) -> Probe:
        (most, inputs), count = like.down.shape[2:], min(self._tokens, _TOKENS[2])
        store = self._plain.low_rank_store(2, most, inputs, like.parts)
        for slot, rank in enumerate((most, -(-most // 3))):
            shapes = [((rank, inputs), (part.outputs, rank)) for part in like.parts]
            factors = ([self._uniform(*shape) * 2 - 1 for shape in pair] for pair in shapes)
            scale = 3 * (rank * max(inputs, 1)) ** -0.5
            store.write(slot, [Pair(down, up, scale) for down, up in factors])
        out, x = self._like(out, count), self._like(x, count)
        selection = Selection(self._integers(0, 3, count), self._moved(torch.tensor([1, -1, 0])))

        def run(kernels: Kernels) -> list[Tensor]:
            kernels.add_low_rank(total := _copy(out), x, store, selection)
            return [total]

        return Probe(run, self._tolerance)

    def rms_norm(
        self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None
    ) -> Probe:
        return self._norm(x, residual, lambda k, rows, sums: k.rms_norm(rows, weight, eps, sums))

    def layer_norm(
        self, x: Tensor, weight: Tensor, bias: Tensor, eps: float, residual: Tensor | None = None
    ) -> Probe:
        return self._norm(x, residual, lambda k, x, sums: k.layer_norm(x, weight, bias, eps, sums))

    def mean_squares(self, x: Tensor, op: SplitNormOp) -> Probe:
        x = self._like(x, self._few)
        return Probe(lambda kernels: [kernels.mean_squares(x, op)], self._tolerance)

    def split_norm(self, x: Tensor, op: SplitNormOp, means: Tensor) -> Probe:
        x, means = self._like(x, self._few), self._moved(self._uniform(self._few, 2) + 0.5)

        def run(kernels: Kernels) -> list[Tensor]:
            kernels.split_norm(normed := _copy(x), op, means)
            return [normed]

        return Probe(run, self._tolerance)

    def route(self, logits: Tensor, op: RouteOp) -> Probe:
        # Numbers that differ in 16 bits too, since the kernels may break ties differently.
        count = logits.shape[1]
        bits = 0x4080 - torch.arange(count) // 2 - 0x8000 * (torch.arange(count) % 2)
        order = self._uniform(self._few, count).argsort(1)
        logits = self._like(logits, self._few)
        logits.copy_(bits.short().view(torch.bfloat16)[order].to(logits.dtype))

        def run(kernels: Kernels) -> list[Tensor]:
            chosen, shares = kernels.route(logits, op)
            experts = torch.arange(count, device=self._device)
            return [((chosen[..., None] == experts) * shares[..., None]).sum(1)]

        return Probe(run, _TOLERANCES[torch.float32], outliers=self._few > 1)

    def count_choices(self, chosen: Tensor, counts: Tensor, _: Batch) -> Probe:
        chosen = self._integers(0, len(counts), 3, chosen.shape[1])
        table = self._moved(torch.zeros((2, 1), dtype=torch.int32))
        batch = self._batch(Feeds.of_decodes([0, 0, 1], [0, 1, 0]), table, 0)

        def run(kernels: Kernels) -> list[Tensor]:
            kernels.count_choices(chosen, totals := torch.ones_like(counts), batch)
            return [totals[None]]

        return Probe(run, 0.0)

    def experts(
        self,
        x: Tensor,
        weight: Stacks,
        chosen: Tensor,
        _: Tensor,
        activation: Activation,
        among: Among | None = None,
    ) -> Probe:
        total, each = among.total if among else weight.experts, chosen.shape[1]
        sizes = sorted({1, *(min(self._tokens, n * total // each) for n in _TOKENS[1:-1])})
        x = self._like(x, sizes[-1])
        chosen = self._moved(self._uniform(len(x), total).topk(each).indices)
        shares = self._moved(self._uniform(len(x), each))

        def run(kernels: Kernels) -> list[Tensor]:
            some = ((x[:n], weight, chosen[:n], shares[:n], activation, among) for n in sizes)
            return [torch.cat([kernels.experts(*arguments) for arguments in some])]

        return Probe(run, self._tolerance_of(weight.gate_up, weight.down))

    def attention(self, qkv: Tensor, op: AttentionOp, store: PagedStore, _: Batch) -> Probe:
        def near(value: float, like: Tensor | None) -> Tensor | None:
            return None if like is None else self._moved((self._uniform(*like.shape) + 0.5) * value)

        op = replace(
            op,
            layer=0,
            scale=op.head_dim**-0.5,
            q_norm=near(1, op.q_norm),
            k_norm=near(1, op.k_norm),
            sinks=near(3, op.sinks),
            kv_scales=near(0.06, op.kv_scales),
        )
        return self._paged([qkv], op, store, lambda k, x, *cache: k.attention(*x, op, *cache))

    def latent_attention(
        self, queries: Tensor, latent: Tensor, op: LatentOp, store: PagedStore, _: Batch
    ) -> Probe:
        op = replace(op, layer=0, scale=latent.shape[1] ** -0.5)
        inputs = queries, latent
        return self._paged(inputs, op, store, lambda k, x, *at: k.latent_attention(*x, op, *at))

    def expanded_attention(
        self,
        queries: Tensor,
        latent: Tensor,
        op: LatentOp,
        like: Expansion,
        store: PagedStore,
        _: Batch,
    ) -> Probe:
        op = replace(op, layer=0, scale=(queries.shape[1] / op.heads) ** -0.5)
        weights = (self._normal(*each.shape) * op.latent_dim**-0.5 for each in like)
        rest = op, Expansion(*map(self._plain.pack_heads, weights))
        inputs = queries, latent
        return self._paged(
            inputs, op, store, lambda k, x, *at: k.expanded_attention(*x, *rest, *at)
        )

    def gated_delta(
        self, qkv: Tensor, a: Tensor, b: Tensor, op: DeltaOp, like: RecurrentStore, _: Batch
    ) -> Probe:
        op, length = replace(op, layer=0), min(self._context, _TOKENS[3])
        table = self._moved(torch.tensor([[2], [1], [0]]))
        batches = [self._batch(feeds, table, op.lane) for feeds in _steps(length, 1, 0)]
        (channels, kept), (group, key_dim, value_dim) = like.conv.shape[1:], like.state.shape[1:]
        shapes = (channels, kept), (group, key_dim, value_dim)
        new_store = partial(self._plain.recurrent_store, 1, 3, op.key_heads, *shapes)
        run = self._through(
            [qkv, a, b], batches, new_store, lambda k, x, *at: k.gated_delta(*x, op, *at)
        )
        return Probe(run, self._tolerance)

    def _product(self, x: Tensor, weight: Packed, call: Callable[..., Tensor]) -> Probe:
        sizes = sorted({min(self._tokens, size) for size in _TOKENS})
        x = self._like(x, sizes[-1])

        def run(kernels: Kernels) -> list[Tensor]:
            return [torch.cat([call(kernels, x[:size])[-_TOKENS[2] :] for size in sizes])]

        return Probe(run, self._tolerance_of(weight))

    def _tolerance_of(self, *weights: Packed) -> float:
        narrow = any(isinstance(each, Coded) and each.narrow_inputs for each in weights)
        return _IN_8_BITS if narrow and self._plain.dtype != torch.float32 else self._tolerance

    def _norm(self, x: Tensor, residual: Tensor | None, call: Callable[..., Tensor]) -> Probe:
        x, *residuals = (self._like(each, self._few) for each in (x, residual) if each is not None)

        def run(kernels: Kernels) -> list[Tensor]:
            sums = [*map(_copy, residuals)]
            return [call(kernels, x, sums[0] if sums else None), *sums]

        return Probe(run, self._tolerance)

    def _paged(
        self,
        inputs: Sequence[Tensor],
        op: AttentionOp | LatentOp,
        like: PagedStore,
        call: Callable[..., Tensor],
    ) -> Probe:
        block, heads, dim = like.parts[0].shape[1:]
        length = min(self._context, _PREFIX + block + _TOKENS[1])
        sharers = min(_SHARERS, self._tokens // 8)
        steps, rows = _steps(length, block, sharers), 2 + sharers
        shared, width = steps[0].new[-1] // block, -(-length // block)
        slots = torch.zeros((rows + 1, width), dtype=torch.int64)
        slots[:2] = torch.arange(2 * width).view(2, width) + 1
        slots[2:-1, :shared] = slots[0, :shared]
        slots[2:-1, shared] = torch.arange(rows - 2) + 2 * width + 1
        count, table = 2 * width + rows - 1, self._moved(slots)

        def looked_up(cells: int, size: int) -> Cells:
            memory = Cells.of(self._plain.new_bytes(count * size), cells, size)
            return replace(memory, in_order=like.cells.in_order)

        def new_store() -> Any:
            storage = Storage(like.parts[0].dtype if like.quantized else None, looked_up)
            if isinstance(op, LatentOp):
                return self._plain.latent_store(1, count, block, dim, storage)
            return self._plain.kv_store(1, count, heads, block, dim, storage)

        batches = [self._batch(feeds, table, op.lane) for feeds in steps]
        tolerance = _IN_8_BITS if like.quantized else self._tolerance
        return Probe(self._through(inputs, batches, new_store, call), tolerance)

    def _through(
        self,
        likes: Sequence[Tensor],
        batches: Sequence[Batch],
        new_store: Callable[[], Any],
        call: Callable[..., Tensor],
    ) -> Callable[[Kernels], list[Tensor]]:
        """The steps' results, and what they leave in a store that began as NaNs."""
        inputs = [[self._like(each, len(batch.positions)) for each in likes] for batch in batches]

        def run(kernels: Kernels) -> list[Tensor]:
            store, steps = new_store(), zip(inputs, batches, strict=True)
            store.cells.memory.fill_(0xFF)
            results = [call(kernels, map(_copy, x), store, batch) for x, batch in steps]
            held = store.read(torch.arange(store.cells.places.shape[1], device=self._device))
            return [*results, *(part.float().nan_to_num().flatten(1) for part in held)]

        return run

    def _batch(self, feeds: Feeds, table: Tensor, lane: int) -> Batch:
        rows, cached, new = map(torch.tensor, feeds)
        spans = zip(feeds.cached, feeds.new, strict=True)
        positions = torch.cat([torch.arange(first, first + count) for first, count in spans])
        starts = torch.tensor([0, *accumulate(feeds.new)])
        columns = positions, rows.repeat_interleave(new), starts, cached + new, rows
        at, owners, starts, lengths, rows = map(self._moved, columns)
        tables, decodes = (table,) * (lane + 1), [*feeds.new].count(1)
        return Batch(at, at, owners, starts, lengths, rows, tables, decodes, feeds)

    def _like(self, x: Tensor, rows: int) -> Tensor:
        """Random rows, as far apart and as well aligned as those of `x`."""
        offset, stride = int(x.storage_offset()) % 16, max(x.stride(0), x.shape[1])
        values = self._normal(offset + rows * stride).to(x.dtype).to(self._device)
        return values.as_strided((rows, x.shape[1]), (stride, 1), offset)

    def _integers(self, low: int, high: int, *shape: int) -> Tensor:
        return self._moved(torch.randint(low, high, shape, generator=self._generator))

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)

    def _uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator)

    def _moved(self, host: Tensor) -> Tensor:
        return (host if host.is_floating_point() else host.int()).contiguous().to(self._device)


def _steps(length: int, block: int, sharers: int) -> list[Feeds]:
    """Two cold chunks. Then row 0's token and a draft, decodes that go on from its whole blocks,
    and row 1's next chunk."""
    long, short = max(length - 2, 1), max(length // 4, 1)
    rows = [0, 0, *range(2, 2 + sharers), 1]
    cached = [long, long + 1, *[long // block * block] * sharers, short]
    later = Feeds(rows, cached, [1] * (2 + sharers) + [short])
    return [Feeds([1, 0], [0, 0], [short, long]), later][: 1 + (length > 2)]


def _copy(x: Tensor) -> Tensor:
    """With its strides and alignment, for a kernel that may overwrite it."""
    offset = int(x.storage_offset())
    return (
        x.new_empty(offset + len(x) * x.stride(0)).as_strided(x.shape, x.stride(), offset).copy_(x)
    )
