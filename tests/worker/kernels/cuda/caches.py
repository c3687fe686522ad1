"""Caches for the attention tests, and one step on such a cache beside the reference.

Every byte that a kernel has no reason to read is part of a NaN, in values and scales alike.
"""

from dataclasses import dataclass, is_dataclass, replace

import torch

from kvmesh.worker.kernels.arena import ALIGN, Cells
from kvmesh.worker.kernels.batch import Feeds
from kvmesh.worker.kernels.interface import AttentionOp, LatentOp, Storage
from kvmesh.worker.kernels.kv_types import KV_TYPES, quantize
from kvmesh.worker.kernels.reference import TorchKernels
from tests.support.gpu import DEVICE, assert_close
from tests.support.models import make_batch

LAYER = 1
POSITIONS = 1024


def rope_table(size):
    angles = torch.rand(POSITIONS, size // 2, device=DEVICE) * 6
    return torch.cat([angles.cos(), angles.sin()], 1)


def attention_op(heads, kv_heads, dim, rotary=None, window=0, norm=False):
    norms = torch.rand(2, dim, device=DEVICE) + 0.5 if norm else (None, None)
    rope = rope_table(rotary or dim)
    return AttentionOp(0, LAYER, heads, kv_heads, dim, dim**-0.5, rope, window, *norms)


def latent_op(heads, latent, rotary):
    return LatentOp(0, LAYER, heads, latent, (latent + rotary) ** -0.5, rope_table(rotary))


def strided(rows, width, dtype):
    return torch.randn(rows, width + 16, device=DEVICE).to(dtype)[:, 8:-8]


def scattered(slots, device=DEVICE):
    """An `Allot` as an arena's is: overlapping rows, and cells in no order with gaps between."""

    def allot(cells, size):
        step = size // ALIGN + 1
        memory = torch.empty(cells * slots * step * ALIGN, dtype=torch.uint8, device=device)
        order = torch.randperm(cells * slots, generator=torch.Generator().manual_seed(0))
        return Cells(memory.unfold(0, size, ALIGN), (order * step).view(cells, slots).to(device))

    return allot


def bytes_of(store):
    """All the memory beneath a store, with the gaps."""
    return store.cells.memory.new_empty(0).set_(store.cells.memory.untyped_storage())


def on_cpu(value):
    """A copy of a tensor, of a tuple of them, or of a dataclass that holds some."""
    if is_dataclass(value):
        return replace(value, **{name: on_cpu(field) for name, field in vars(value).items()})
    if isinstance(value, tuple):
        return value if isinstance(value, Feeds) else tuple(map(on_cpu, value))
    return value.to("cpu", copy=True) if isinstance(value, torch.Tensor) else value


@dataclass
class Case:
    op: AttentionOp | LatentOp
    block: int = 16
    kv: str = ""  # one of `KV_TYPES`
    arena: bool = False
    value_size: float = 1.0  # of the history's values, roughly

    @property
    def latent(self):
        return isinstance(self.op, LatentOp)

    @property
    def key_dim(self):
        return self.op.latent_dim + self.op.rope.shape[1] if self.latent else self.op.head_dim

    def new_store(self, kernels, slots):
        storage = Storage(
            KV_TYPES.get(self.kv), scattered(slots, kernels.device) if self.arena else None
        )
        if self.latent:
            store = kernels.latent_store(2, slots, self.block, self.key_dim, storage)
        else:
            store = kernels.kv_store(2, slots, self.op.kv_heads, self.block, self.key_dim, storage)
        bytes_of(store).fill_(0xFF)
        return store

    def history(self, store, slots):
        """Random blocks for that many slots, as each of the store's parts holds them."""
        shape = (slots * self.block, *store.parts[0].shape[2:])
        keys, values = torch.randn(2, *shape, device=DEVICE)
        halves = keys.tensor_split([self.op.latent_dim], -1) if self.latent else (keys, values)
        halves[0 if self.latent else 1].mul_(self.value_size)
        scales = []
        if self.kv:
            sizes = 0.25 + torch.rand(2, *shape[:2], 1, device=DEVICE)
            pairs = zip(halves, sizes, strict=True)
            pairs = [quantize(half * size, KV_TYPES[self.kv], None) for half, size in pairs]
            halves, scales = [pair[0] for pair in pairs], [torch.stack([p[1] for p in pairs], -1)]
        parts = [torch.cat(halves, -1)] if self.latent else halves
        return [part.unflatten(0, (slots, -1)) for part in (*parts, *scales)]

    def cache(self, kernels, sequences):
        """A store and a batch. Each sequence is (tokens cached, new tokens), and then perhaps names
        for its first blocks. Equal names are one slot."""
        window, block, held = 0 if self.latent else self.op.window, self.block, {}
        table = torch.zeros(len(sequences) + 1, POSITIONS // block, dtype=torch.int32)
        for row, (cached, new, *names) in enumerate(sequences):
            first = max(0, cached - window + 1) if window else 0
            for column in range(first // block, (cached + new - 1) // block + 1):
                name = names[column] if column < len(names) else (row, column, "own")
                table[row, column], tokens = held.setdefault(name, (len(held) + 1, set()))
                start = column * block
                tokens.update(range(max(first - start, 0), min(cached - start, block)))
        # Slot 0 is scratch, and stale entries lead to one more that nobody has.
        shuffled = torch.cat([torch.zeros(1), torch.randperm(len(held)) + 1]).int()
        table = shuffled[table]
        table[:-1][table[:-1] == 0] = len(held) + 1
        store = self.new_store(kernels, len(held) + 2)
        written = [(number, token) for number, tokens in held.values() for token in tokens]
        numbers, tokens = torch.tensor(written, dtype=torch.int64).view(-1, 2).T
        places = store.cells.places[LAYER, shuffled[numbers].long()]
        for part, blocks in zip(store.parts, self.history(store, len(held)), strict=True):
            part[places, tokens] = blocks[numbers - 1, tokens].to(part.dtype)
        chunks = [(row, cached, new) for row, (cached, new, *_) in enumerate(sequences)]
        return store, make_batch(chunks, (table.to(DEVICE),))

    def inputs(self, tokens, dtype):
        if self.latent:
            return [strided(tokens, n * self.key_dim, dtype) for n in (self.op.heads, 1)]
        qkv = strided(tokens, (self.op.heads + 2 * self.op.kv_heads) * self.key_dim, dtype)
        qkv[:, -self.op.kv_heads * self.key_dim :] *= self.value_size
        return [qkv]

    def run(self, kernels, inputs, store, batch, layer=LAYER):
        attend = kernels.latent_attention if self.latent else kernels.attention
        return attend(*inputs, replace(self.op, layer=layer), store, batch)

    def check(self, kernels, store, batch, inputs=None):
        """The step's result, which with all that it stores is the reference's.

        That runs on the CPU: on a GPU torch divides by a number through its reciprocal, and the
        last bit of a scale can change a code.
        """
        inputs = inputs or self.inputs(len(batch.positions), kernels.dtype)
        reference = TorchKernels(torch.device("cpu"), kernels.dtype)
        expected_store = self.new_store(reference, store.cells.places.shape[1])
        bytes_of(expected_store).copy_(bytes_of(store))
        expected = on_cpu(self).run(reference, map(on_cpu, inputs), expected_store, on_cpu(batch))
        actual = self.run(kernels, inputs, store, batch)
        assert_same_cache(store, expected_store, kernels.dtype)
        assert_close(actual.cpu(), expected)
        return actual


def assert_same_cache(store, expected, dtype):
    slots = torch.arange(store.cells.places.shape[1])
    for part, wanted in zip(
        map(on_cpu, store.read(slots.to(DEVICE))), expected.read(slots), strict=True
    ):
        if part.itemsize == 1:
            assert torch.equal(part.view(torch.int8), wanted.view(torch.int8))
        else:
            assert torch.equal(part.isnan(), wanted.isnan())
            assert_close(part.nan_to_num(), wanted.nan_to_num(), dtype)
