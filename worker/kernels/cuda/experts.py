"""Routed experts as two grouped products, each by plain or by quantised weights."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kvmesh.worker.kernels.cuda import products
from kvmesh.worker.kernels.cuda.choices import Choices, find_tile, sort
from kvmesh.worker.kernels.cuda.coded import Coded
from kvmesh.worker.kernels.cuda.rowwise import gated
from kvmesh.worker.kernels.cuda.tiling import Card, ceil_div, expert_tiles
from kvmesh.worker.kernels.interface import Activation, Among
from kvmesh.worker.kernels.reference.products import Affine

_SUM_COLUMNS = 1024


class Stacks(NamedTuple):
    experts: int
    gate_up: Affine | Coded
    down: Affine | Coded


@triton.jit(do_not_specialize=["shares"])
def _product_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    out: tl.tensor,  # [choices, OUT]
    order: tl.tensor,
    bounds: tl.tensor,
    shares: tl.tensor | None,
    x_stride: tl.tensor,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    FANOUT: tl.constexpr,  # choices for each row of x
    ACTIVATION: tl.constexpr,  # for the gated product; None for the one scaled by `shares`
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    across = (OUT + COLUMNS - 1) // COLUMNS
    expert, first, end = find_tile(bounds, tl.program_id(0) // across, EXPERTS, ROWS)
    if first >= end:
        return

    places = first + tl.arange(0, ROWS)
    present = places < end
    # Spare rows and columns compute on data that exists, and are not stored.
    choices = tl.load(order + places, present, 0).to(tl.int64)
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    depth = tl.arange(0, DEPTH)
    inputs = x + (choices // FANOUT * x_stride)[:, None] + depth[None, :]
    before = expert.to(tl.int64) * (OUT if ACTIVATION is None else 2 * OUT)
    weights = weight + before * IN + (tl.minimum(columns, OUT - 1) * IN)[None, :] + depth[:, None]
    result = tl.zeros([ROWS, COLUMNS], tl.float32)
    up = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, IN, DEPTH):
        inside = tl.full([DEPTH], 1, tl.int1)
        if IN % DEPTH != 0:
            inside = start + depth < IN
        left = tl.load(inputs + start, inside[None, :], 0.0)
        right = tl.load(weights + start, inside[:, None], 0.0)
        result = tl.dot(left, right, result, input_precision="ieee")
        if ACTIVATION is not None:
            right = tl.load(weights + OUT * IN + start, inside[:, None], 0.0)
            up = tl.dot(left, right, up, input_precision="ieee")
    if bias is not None:
        biases = bias + before + tl.minimum(columns, OUT - 1)[None, :]
        result += tl.load(biases).to(tl.float32)
        if ACTIVATION is not None:
            up += tl.load(biases + OUT).to(tl.float32)
    if ACTIVATION is None:
        result *= tl.load(shares + choices)[:, None]
    else:
        result = gated(result, up, ACTIVATION)
    targets = out + choices[:, None] * OUT + columns[None, :]
    tl.store(targets, result.to(out.dtype.element_ty), present[:, None] & (columns < OUT)[None, :])


def _plain_product(
    x: Tensor,
    stack: Affine,
    card: Card,
    gating: Activation | None,
    choices: Choices,
    shares: Tensor | None,
) -> Tensor:
    count, (experts, outputs, _) = len(choices.order), stack.weight.shape
    width = outputs // 2 if gating else outputs
    tiles = expert_tiles(card, count, choices.among.total, x.element_size())
    out = x.new_empty((count, width))
    _product_kernel[(choices.most_tiles(tiles.rows) * ceil_div(width, tiles.columns),)](
        x,
        stack.weight,
        stack.bias,
        out,
        choices.order,
        choices.bounds,
        shares,
        x.stride(0),
        IN=x.shape[1],
        OUT=width,
        FANOUT=count // len(x),
        ACTIVATION=gating,
        EXPERTS=experts,
        ROWS=tiles.rows,
        COLUMNS=tiles.columns,
        DEPTH=tiles.depth,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
    return out


@triton.jit(do_not_specialize=["chosen", "first", "stop"])
def _sum_kernel(
    results: tl.tensor,
    chosen: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Over a token's experts from `first` to `stop`. The others' rows were never written."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([COLUMNS], tl.float32)
    for place in tl.static_range(TOP_K):
        choice = token * TOP_K + place
        expert = tl.load(chosen + choice)
        held = columns < tl.where((expert >= first) & (expert < stop), WIDTH, 0)
        total += tl.load(results + choice * WIDTH + columns, held, 0.0).to(tl.float32)
    tl.store(out + token * WIDTH + columns, total.to(out.dtype.element_ty), columns < WIDTH)


def run_experts(
    x: Tensor,
    stacks: Stacks,
    chosen: Tensor,
    shares: Tensor,
    activation: Activation,
    card: Card,
    among: Among | None,
) -> Tensor:
    choices = sort(chosen, stacks.experts, among)

    def product(
        rows: Tensor, stack: Affine | Coded, gating: Activation | None, scaled: Tensor | None
    ) -> Tensor:
        if isinstance(stack, Coded):
            return products.multiply(rows, stack, card, gating, choices, scaled)
        return _plain_product(rows, stack, card, gating, choices, scaled)

    inner = product(x, stacks.gate_up, activation, None)
    results = product(inner, stacks.down, None, shares.contiguous())
    if among is None:
        return results.unflatten(0, chosen.shape).sum(1)
    out, held = x.new_empty(x.shape), (among.first, among.first + stacks.experts)
    _sum_kernel[(len(x), ceil_div(x.shape[1], _SUM_COLUMNS))](
        results, choices.chosen, out, *held, x.shape[1], chosen.shape[1], _SUM_COLUMNS
    )
    return out
