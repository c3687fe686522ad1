"""Picks the instruction set. A wide one must first agree with AVX2 on a small decoder layer."""

import errno
import os

import torch
from torch import Tensor

from kvmesh.worker.kernels.batch import Batch
from kvmesh.worker.kernels.cpu import _native
from kvmesh.worker.kernels.cpu.kernels import CpuKernels
from kvmesh.worker.kernels.interface import AttentionOp, Storage
from kvmesh.worker.kernels.kv_types import KV_TYPES
from kvmesh.worker.kernels.quantized import BITS, Quantized

BASELINE = "avx2"
HEIGHTS = (*range(1, 10), 16, 17, 37)  # in rows; AMX's tiles have 16, and go in pairs


def best_kernels(dtype: torch.dtype, threads: int) -> CpuKernels:
    notes = []
    if refusal := _native.amx_refusal():
        small = refusal == errno.ENOSPC
        reason = "a thread's signal stack is too small" if small else os.strerror(refusal)
        notes.append(f"Linux refused AMX: {reason}")
    for isa in _native.runnable_isas():
        if isa == BASELINE or agrees_with_baseline(CpuKernels(dtype, 1, isa)):
            break
        notes.append(f"the {isa.upper()} kernels failed their self-check")
    kernels = CpuKernels(dtype, threads, isa)
    if notes:
        kernels.description += f" ({'; '.join(notes)})"
    return kernels


def agrees_with_baseline(kernels: CpuKernels) -> bool:
    """Whether every inner loop, at every tile height, gives AVX2's results up to rounding."""
    expected = _probe(CpuKernels(kernels.dtype, 1, BASELINE))
    usual = 3e-2 if kernels.dtype == torch.bfloat16 else 3e-3
    rounded = 1 + len(BITS)  # an fp8 cache and quantised weights, whose operands are rounded
    tolerances = [usual] * (len(expected) - rounded) + [3e-2] * rounded
    return all(
        bool((ours - theirs).norm() <= tolerance * theirs.norm())
        for ours, theirs, tolerance in zip(_probe(kernels), expected, tolerances, strict=True)
    )


def _probe(kernels: CpuKernels) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    tokens, hidden, dim, block = 37, 50, 24, 16

    def random(rows: int, cols: int) -> Tensor:
        return torch.randn(rows, cols, generator=generator)

    def ints(*values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32)

    x = random(tokens, hidden)
    projection = kernels.pack(random(4 * dim + 1, hidden) / hidden**0.5)
    gated = kernels.pack_gated(random(dim, hidden), random(dim, hidden))
    results = [kernels.linear(x[:rows], projection) for rows in HEIGHTS]
    results.append(kernels.gated_linear(x, gated, "silu"))

    positions = ints(*range(tokens))
    batch = Batch(
        token_ids=positions,
        positions=positions,
        token_rows=positions * 0,
        query_starts=ints(0, tokens),
        context_lens=ints(tokens),
        rows=ints(0),
        tables=(ints(3, 1, 2)[None],),
        decodes=0,
    )
    op = AttentionOp(0, 0, 2, 1, dim, dim**-0.5, rope=random(tokens, dim).cos())
    qkv = random(tokens, 4 * dim)
    for kv_type in (None, *KV_TYPES.values()):
        store = kernels.kv_store(1, 4, 1, block, dim, Storage(kv_type))
        results.append(kernels.attention(qkv.clone(), op, store, batch))
    for code, bits in BITS.items():
        values = torch.randint(127, (64, hidden * bits // 8), generator=generator).byte()
        coded = kernels.pack(Quantized(code, hidden, 32, values, random(64, 2)))
        results.append(torch.cat([kernels.linear(x[:rows], coded) for rows in HEIGHTS]))
    return results
