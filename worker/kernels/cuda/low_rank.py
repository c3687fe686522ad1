"""LoRA for a batch that mixes adapters: one kernel shrinks tokens to their rank, and one expands.

A program takes a tile of tokens and one slot, and ends at once unless some of those tokens use that
slot. So nothing is sorted, and a launch depends only on the number of tokens, as a graph needs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvmesh.worker.kernels.cuda.tiling import ceil_div, power_of_two
from kvmesh.worker.kernels.low_rank import DenseLowRank, Selection

_TOKENS = 64
_INPUTS = 128
_OUTPUTS = 128
_WIDEST_RANK = 64  # of a tile
# A few tokens would leave the card idle, so programs then share their inputs.
_MOST_SPLITS = 8
_SPLIT_TOKENS = 512


@triton.jit
def _own_tokens(
    rows: tl.tensor, row_slots: tl.tensor, count: tl.tensor, slot: tl.tensor, TOKENS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    present = tokens < count
    slots = tl.load(row_slots + tl.load(rows + tokens, present, 0), present, -1)
    return tokens.to(tl.int64), slots == slot


@triton.jit(do_not_specialize=["rows", "count", "splits"])
def _shrink_kernel(
    x: tl.tensor,
    x_stride: tl.tensor,
    down: tl.tensor,
    ranks: tl.tensor,
    places: tl.tensor,
    rows: tl.tensor,
    row_slots: tl.tensor,
    middle: tl.tensor,
    count: tl.tensor,
    splits: tl.tensor,
    PARTS: tl.constexpr,
    RANK: tl.constexpr,
    INPUTS: tl.constexpr,
    TOKENS: tl.constexpr,
    RANK_TILE: tl.constexpr,
    DEPTH: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    pair, split = tl.program_id(1), tl.program_id(2) % splits
    slot, part, first = pair // PARTS, pair % PARTS, tl.program_id(2) // splits * RANK_TILE
    rank = tl.load(ranks + pair)
    tokens, own = _own_tokens(rows, row_slots, count, slot, TOKENS)
    if (first < rank) & (tl.max(own.to(tl.int32), 0) > 0):
        columns = first + tl.arange(0, RANK_TILE)
        own_x = x + tokens[:, None] * x_stride + tl.multiple_of(tl.load(places + 3 * part), ALIGN)
        own_down = down + (pair.to(tl.int64) * RANK + columns[None, :]) * INPUTS
        total = tl.zeros((TOKENS, RANK_TILE), tl.float32)
        for start in range(split * DEPTH, INPUTS, splits * DEPTH):
            depth = start + tl.arange(0, DEPTH)
            left = tl.load(own_x + depth[None, :], own[:, None] & (depth < INPUTS)[None, :], 0.0)
            inside = (depth < INPUTS)[:, None] & (columns < rank)[None, :]
            right = tl.load(own_down + depth[:, None], inside, 0.0)
            total = tl.dot(left, right, total, input_precision="ieee")
        sums = middle + ((tokens[:, None] * splits + split) * PARTS + part) * RANK
        tl.store(sums + columns[None, :], total, own[:, None] & (columns < rank)[None, :])


@triton.jit(do_not_specialize=["rows", "count", "splits"])
def _expand_kernel(
    out: tl.tensor,
    out_stride: tl.tensor,
    up: tl.tensor,
    ranks: tl.tensor,
    scales: tl.tensor,
    places: tl.tensor,
    rows: tl.tensor,
    row_slots: tl.tensor,
    middle: tl.tensor,
    count: tl.tensor,
    splits: tl.tensor,
    PARTS: tl.constexpr,
    RANK: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TOKENS: tl.constexpr,
    RANK_TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    pair, first = tl.program_id(1), tl.program_id(2) * COLUMNS
    slot, part = pair // PARTS, pair % PARTS
    rank, outputs = tl.load(ranks + pair), tl.multiple_of(tl.load(places + 3 * part + 2), ALIGN)
    tokens, own = _own_tokens(rows, row_slots, count, slot, TOKENS)
    if (rank > 0) & (first < outputs) & (tl.max(own.to(tl.int32), 0) > 0):
        columns = first + tl.arange(0, COLUMNS)
        inside = columns < outputs
        columns += tl.multiple_of(tl.load(places + 3 * part + 1), ALIGN)
        sums = middle + (tokens[:, None] * splits * PARTS + part) * RANK
        own_up = up + slot.to(tl.int64) * RANK * OUTPUTS + columns[None, :]
        total = tl.zeros((TOKENS, COLUMNS), tl.float32)
        for start in range(0, rank, RANK_TILE):
            depth = start + tl.arange(0, RANK_TILE)
            held = own[:, None] & (depth < rank)[None, :]
            left = tl.zeros((TOKENS, RANK_TILE), tl.float32)
            for split in range(splits):
                left += tl.load(sums + split * (PARTS * RANK) + depth[None, :], held, 0.0)
            left *= tl.load(scales + pair)  # before it is rounded, or float16 could overflow
            present = (depth < rank)[:, None] & inside[None, :]
            right = tl.load(own_up + depth[:, None] * OUTPUTS, present, 0.0)
            total = tl.dot(left.to(right.dtype), right, total, input_precision="ieee")
        results = out + tokens[:, None] * out_stride + columns[None, :]
        written = own[:, None] & inside[None, :]
        total += tl.load(results, written, 0.0).to(tl.float32)
        tl.debug_barrier()  # several threads may read an element that one of them now writes
        tl.store(results, total.to(out.dtype.element_ty), written)


def add_low_rank(out: Tensor, x: Tensor, store: DenseLowRank, selection: Selection) -> None:
    (slots, parts, rank, inputs), count = store.down.shape, len(x)
    widest = max(part.outputs for part in store.parts)
    if not (count and inputs and widest):
        return
    tile = min(max(power_of_two(rank), 16), _WIDEST_RANK)
    splits = min(ceil_div(inputs, 4 * _INPUTS), _MOST_SPLITS) if count <= _SPLIT_TOKENS else 1
    middle = x.new_empty((count, splits, parts, rank), dtype=torch.float32)
    grid = ceil_div(count, _TOKENS), slots * parts
    shared = store.places, *selection, middle, count, splits, parts, rank
    align = 16 if all(edge % 16 == 0 for part in store.parts for edge in part) else 1
    _shrink_kernel[(*grid, ceil_div(rank, tile) * splits)](
        x, x.stride(0), store.down, store.ranks, *shared, inputs, _TOKENS, tile, _INPUTS, align
    )
    _expand_kernel[(*grid, ceil_div(widest, _OUTPUTS))](
        *(out, out.stride(0), store.up, store.ranks, store.scales, *shared),
        *(store.up.shape[2], _TOKENS, tile, _OUTPUTS, align),
    )
