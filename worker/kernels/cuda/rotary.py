"""One launch before attention: norm and rotate queries and keys, and fill the cache.

A head is three runs: the two halves that turn together, and the rest.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from kvmesh.worker.kernels.batch import Batch
from kvmesh.worker.kernels.cuda.narrow import encode, scale_for
from kvmesh.worker.kernels.cuda.paging import Memory, Pages, place_of
from kvmesh.worker.kernels.cuda.tiling import ceil_div, power_of_two
from kvmesh.worker.kernels.interface import Temperature

_HEADS = 8  # for each program


@dataclass(frozen=True)
class Rotation:
    rope: Tensor  # [positions, R]: cosines then sines
    # Where in a head the R turning dimensions begin. They are its first, or a latent's last.
    start: int
    temperature: Temperature | None = None
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    eps: float = 0.0
    chunk: int = 0  # if not 0, the rope starts over after this many positions


@dataclass(frozen=True)
class _Head:
    """A constant of the kernel. Each size comes with the power of two that holds it."""

    dim: int
    padded: int
    start: int
    half: int
    half_padded: int
    rest_padded: int


@triton.jit
def _runs(HEAD: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The numbers of the turning pairs and which exist; the other dimensions and which exist."""
    pairs = tl.arange(0, HEAD.half_padded)[None, :]
    others = tl.arange(0, HEAD.rest_padded)[None, :]
    other = others < HEAD.dim - 2 * HEAD.half
    if HEAD.start == 0:
        others += 2 * HEAD.half
    return pairs, pairs < HEAD.half, others, other


@triton.jit
def _turn(
    source: tl.tensor,  # [heads, 1] pointers
    present: tl.tensor,
    angles: tl.tensor,
    norm: tl.tensor | None,
    eps: tl.tensor,
    HEAD: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The three runs in float32, with zeros where there is nothing."""
    pairs, paired, others, other = _runs(HEAD)
    firsts, seconds = pairs + HEAD.start, pairs + (HEAD.start + HEAD.half)
    first = tl.load(source + firsts, present & paired, 0.0).to(tl.float32)
    second = tl.load(source + seconds, present & paired, 0.0).to(tl.float32)
    rest = tl.load(source + others, present & other, 0.0).to(tl.float32)
    if norm is not None:
        squares = tl.sum(first * first + second * second, 1) + tl.sum(rest * rest, 1)
        scale = tl.rsqrt(squares / HEAD.dim + eps)[:, None]
        first *= scale * tl.load(norm + firsts, paired, 0.0)
        second *= scale * tl.load(norm + seconds, paired, 0.0)
        rest *= scale * tl.load(norm + others, other, 0.0)
    cos = tl.load(angles + pairs, paired, 0.0)
    sin = tl.load(angles + HEAD.half + pairs, paired, 0.0)
    return first * cos - second * sin, second * cos + first * sin, rest


@triton.jit
def _store_runs(
    target: tl.tensor,
    present: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    rest: tl.tensor,
    HEAD: tl.constexpr,
) -> None:
    pairs, paired, others, other = _runs(HEAD)
    kind = target.dtype.element_ty
    tl.store(target + HEAD.start + pairs, first.to(kind), present & paired)
    tl.store(target + (HEAD.start + HEAD.half) + pairs, second.to(kind), present & paired)
    tl.store(target + others, rest.to(kind), present & other)


@triton.jit
def _peak(x: tl.tensor) -> tl.tensor:
    return tl.max(tl.abs(x.to(tl.float32)), 1)[:, None]


@triton.jit(do_not_specialize=["places", "table", "table_stride", "positions", "token_rows"])
def _rotate_kernel(
    queries: tl.tensor,
    fresh: tl.tensor,
    out: tl.tensor,
    memory: Memory,
    places: tl.tensor | None,
    table: tl.tensor,
    table_stride: tl.tensor,
    rope: tl.tensor,
    q_norm: tl.tensor | None,
    k_norm: tl.tensor | None,
    fixed_scales: tl.tensor | None,
    positions: tl.tensor,
    token_rows: tl.tensor,
    query_stride: tl.tensor,
    fresh_stride: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    HEAD: tl.constexpr,
    CODING: tl.constexpr,
    HEAT: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """One token's next TILE query heads or, once those run out, KV heads."""
    DIM: tl.constexpr = HEAD.dim
    LATENT: tl.constexpr = HEAD.start > 0
    token = tl.program_id(0).to(tl.int64)
    first_head = tl.program_id(1) * TILE
    position = tl.load(positions + token).to(tl.int64)
    angles = rope + (position % CHUNK if CHUNK > 0 else position) * (2 * HEAD.half)
    if first_head < HEADS:
        heads = first_head + tl.arange(0, TILE)[:, None]
        present = heads < HEADS
        source = queries + token * query_stride + heads * DIM
        first, second, rest = _turn(source, present, angles, q_norm, eps, HEAD)
        if HEAT is not None:
            periods = ((position + HEAT.shift) // HEAT.period).to(tl.float32)
            factor = 1.0 + HEAT.strength * tl.log(1.0 + periods)
            first, second, rest = first * factor, second * factor, rest * factor
        _store_runs(out + (token * HEADS + heads) * DIM, present, first, second, rest, HEAD)
        return

    heads = first_head - (HEADS + TILE - 1) // TILE * TILE + tl.arange(0, TILE)[:, None]
    present = heads < KV_HEADS
    row = tl.load(token_rows + token).to(tl.int64)
    place = place_of(tl.load(table + row * table_stride + position // BLOCK), places)
    in_block = position % BLOCK * KV_HEADS + heads
    source = fresh + token * fresh_stride + heads * DIM
    first, second, rest = _turn(source, present, angles, k_norm, eps, HEAD)
    if not LATENT:
        dims = tl.arange(0, HEAD.padded)[None, :]
        value = tl.load(source + KV_HEADS * DIM + dims, present & (dims < DIM), 0.0)
    if CODING is not None:
        # What is quantised is what a wider cache would hold.
        kind = fresh.dtype.element_ty
        first, second, rest = first.to(kind), second.to(kind), rest.to(kind)
        if fixed_scales is not None:
            scale = tl.load(fixed_scales + heads * 2, present, 1.0)
            other_scale = tl.load(fixed_scales + heads * 2 + 1, present, 1.0)
        else:
            turned = tl.maximum(_peak(first), _peak(second))
            scale = scale_for(_peak(rest) if LATENT else tl.maximum(turned, _peak(rest)), CODING)
            other_scale = scale_for(turned if LATENT else _peak(value), CODING)
        scales = memory.scales + place * memory.scale_stride + in_block * 2
        tl.store(scales, scale, present)
        tl.store(scales + 1, other_scale, present)
        first = encode(first, other_scale if LATENT else scale, CODING)
        second = encode(second, other_scale if LATENT else scale, CODING)
        rest = encode(rest, scale, CODING)
        if not LATENT:
            value = encode(value, other_scale, CODING)
    starts = place * memory.stride + in_block * DIM
    _store_runs(memory.key + starts, present, first, second, rest, HEAD)
    if not LATENT:
        tl.store(memory.value + starts + dims, value, present & (dims < DIM))


def rotate_and_store(
    queries: Tensor,
    fresh: Tensor,
    rotation: Rotation,
    fixed_scales: Tensor | None,
    pages: Pages,
    batch: Batch,
) -> Tensor:
    """Store `fresh` (each token's keys, then its values if the cache has any).

    [T, H * size] -> the rotated queries, contiguous [T, H, size].
    """
    _, block, kv_heads, dim = pages.memory.key.shape
    tokens, heads = queries.shape[0], queries.shape[1] // dim
    half = rotation.rope.shape[1] // 2
    padded, half_padded, rest_padded = map(power_of_two, (dim, half, dim - 2 * half))
    out = queries.new_empty((tokens, heads, dim))
    _rotate_kernel[(tokens, ceil_div(heads, _HEADS) + ceil_div(kv_heads, _HEADS))](
        queries,
        fresh,
        out,
        *pages.arguments,
        rotation.rope,
        rotation.q_norm,
        rotation.k_norm,
        fixed_scales,
        batch.positions,
        batch.token_rows,
        queries.stride(0),
        fresh.stride(0),
        rotation.eps,
        HEADS=heads,
        KV_HEADS=kv_heads,
        TILE=_HEADS,
        BLOCK=block,
        HEAD=_Head(dim, padded, rotation.start, half, half_padded, rest_padded),
        CODING=pages.coding,
        HEAT=rotation.temperature,
        CHUNK=rotation.chunk,
        num_warps=2 if dim <= 128 else 4,
    )
    return out
