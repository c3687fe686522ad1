"""Products by quantised weights, for dense layers and for experts.

A program computes weights times transposed inputs. Tensor cores take their left side from
registers, which is where weights are widened, and their right side may be as few as 16 tokens.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from kvmesh.worker.kernels.cuda import inputs, lookup, rowwise
from kvmesh.worker.kernels.cuda.choices import Choices, find_tile
from kvmesh.worker.kernels.cuda.coded import Coded, Tensors
from kvmesh.worker.kernels.cuda.narrow import Coding
from kvmesh.worker.kernels.cuda.rowwise import gated
from kvmesh.worker.kernels.cuda.tiling import Card, ceil_div, coded_tiles, product_splits
from kvmesh.worker.kernels.cuda.widening import RUN, Lines, load_run, scale_of, widened_run
from kvmesh.worker.kernels.interface import Activation

_BAND = 8  # tiles of tokens that run side by side, and so share weights in the card's cache
_LEAST_NARROW = 33  # tokens. With fewer the weights' bytes bound a product, and not its arithmetic
# From so many tokens on, widening a whole matrix once costs less than each tile widening its own.
_LEAST_WIDENED = 1024
_LARGEST_WIDENED = 2**28  # weights


@triton.jit
def _wide_sum(
    x: tl.tensor,
    present: tl.tensor,
    tensors: Tensors,
    lines: Lines,
    start: tl.tensor,
    end: tl.tensor,
    STAGES: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros([lines.outputs.shape[0], x.shape[0]], tl.float32)
    for run in tl.range(start, end, num_stages=STAGES):
        columns = run * RUN + tl.arange(0, RUN)
        real = present[None, :]
        if FORM.width < RUN * FORM.runs:
            real &= columns[:, None] < FORM.width
        right = tl.load(x[None, :] + columns[:, None], real, 0.0)
        left = widened_run(tensors, lines, run, right.dtype, FORM)
        total = tl.dot(left, right, total, input_precision="ieee")
    return total


@triton.jit
def _narrow_sum(
    x: tl.tensor,
    x_scales: tl.tensor,
    present: tl.tensor,
    tensors: Tensors,
    lines: Lines,
    start: tl.tensor,
    end: tl.tensor,
    DTYPE: tl.constexpr,
    STAGES: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tensor:
    """Hopper sums products of fp8 in 14 bits, so each run's sum moves on to a float32."""
    SUM: tl.constexpr = tl.int32 if FORM.code == "int8" else tl.float32
    BYTE: tl.constexpr = tl.int8 if FORM.code == "int8" else tl.float8e4nv
    total = tl.zeros([lines.outputs.shape[0], x.shape[0]], SUM)
    codes, places = tensors.words.to(tl.pointer_type(BYTE)), tl.arange(0, RUN)
    x = x.to(tl.pointer_type(BYTE))
    for run in tl.range(start, end, num_stages=STAGES):
        left = load_run(codes, lines, run, places, RUN, FORM)
        right = tl.load(x[None, :] + run * RUN + places[:, None], present[None, :], 0.0)
        if FORM.scale_bytes > 0:
            scales = scale_of(tensors.headers, lines, run, 0, DTYPE, FORM)[:, None]
            total += tl.dot(left, right) * scales * tl.load(x_scales + run, present, 0.0)[None, :]
        elif FORM.code == "int8":
            total = tl.dot(left, right, total, out_dtype=SUM)
        else:
            total = tl.dot(left, right, total, max_num_imprecise_acc=RUN)
    result = total.to(tl.float32)
    if FORM.scale_bytes == 0:
        result *= tl.load(x_scales, present, 0.0)[None, :]
    return result


@triton.jit(do_not_specialize=["shares", "count", "splits"])
def _coded_kernel(
    x: tl.tensor,
    x_stride: tl.tensor,
    x_scales: tl.tensor | None,  # if x is bytes
    tensors: Tensors,
    bias: tl.tensor | None,
    out: tl.tensor,
    order: tl.tensor | None,
    bounds: tl.tensor | None,
    shares: tl.tensor | None,
    count: tl.tensor,
    splits: tl.tensor,
    partials: tl.tensor,  # [tiles, splits, ROWS, COLUMNS]
    arrivals: tl.tensor,
    FANOUT: tl.constexpr,  # choices for each row of x
    EXPERTS: tl.constexpr,
    ACTIVATION: tl.constexpr,  # of the first half of the outputs, which gates the second
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = out.dtype.element_ty
    tile = tl.program_id(2) // splits * tl.num_programs(0) + tl.program_id(0)
    expert, first, end = tile * 0, tile * ROWS, count
    if bounds is not None:
        expert, first, end = find_tile(bounds, tile, EXPERTS, ROWS)
    if first >= end:
        return
    rows = first + tl.arange(0, ROWS)
    present = rows < end
    if order is not None:
        rows = tl.load(order + rows, present, 0)
    rows = rows.to(tl.int64)

    # A gated tile has its gates first, and then what they gate.
    HALVES: tl.constexpr = 1 if ACTIVATION is None else 2
    OUT: tl.constexpr = FORM.outputs // HALVES
    OWN: tl.constexpr = COLUMNS // HALVES
    places = tl.arange(0, COLUMNS)
    outputs = tl.program_id(1) * OWN + places % OWN
    lines = Lines(expert.to(tl.int64), outputs + places // OWN * OUT, outputs < OUT)

    split = tl.program_id(2) % splits
    start, stop = FORM.runs * split // splits, FORM.runs * (split + 1) // splits
    tl.assume(start < stop)  # or Hopper's assembler waits for each product before the next
    x += rows // FANOUT * x_stride
    if x_scales is None:
        total = _wide_sum(x, present, tensors, lines, start, stop, STAGES, FORM)
    else:
        x_scales += rows // FANOUT * (FORM.runs if FORM.scale_bytes > 0 else 1)
        total = _narrow_sum(x, x_scales, present, tensors, lines, start, stop, DTYPE, STAGES, FORM)

    if splits > 1:
        # The split that ends last adds up all of them, in their order, so no run differs.
        number = tile * tl.num_programs(1) + tl.program_id(1)
        kept = partials + number * splits * (ROWS * COLUMNS)
        kept += tl.arange(0, ROWS)[None, :] * COLUMNS + places[:, None]
        tl.store(kept + split * (ROWS * COLUMNS), total, present[None, :])
        tl.debug_barrier()
        if tl.atomic_add(arrivals + number, 1, sem="acq_rel") < splits - 1:
            return
        tl.store(arrivals + number, 0)
        total = tl.zeros_like(total)
        for each in range(splits):
            found = kept + each * (ROWS * COLUMNS)
            total += tl.load(found, present[None, :], 0.0, cache_modifier=".cg")

    own = lines.matrix * FORM.outputs + lines.outputs
    total *= tl.load(tensors.factors + own, lines.inside, 0.0)[:, None]
    if bias is not None:
        total += tl.load(bias + own, lines.inside, 0.0).to(tl.float32)[:, None]
    if shares is not None:
        total *= tl.load(shares + rows, present, 0.0)[None, :]
    if ACTIVATION is not None:
        gates, up = tl.split(tl.permute(tl.reshape(total, [2, OWN, ROWS]), 1, 2, 0))
        total = gated(gates, up, ACTIVATION)
    columns = tl.program_id(1) * OWN + tl.arange(0, OWN)
    stored = present[None, :] & (columns < OUT)[:, None]
    tl.store(out + rows[None, :] * OUT + columns[:, None], total.to(DTYPE), stored)


def _narrow_coding(weight: Coded, card: Card, dtype: torch.dtype) -> Coding | None:
    """What inputs are rounded to, if the checkpoint expects it and the card has the arithmetic."""
    form = weight.form
    if not weight.narrow_inputs or dtype == torch.float32 or form.zeros:
        return None
    if form.code == "int8" and not form.scale_bytes:
        return "int8"
    whole_runs = form.group == RUN.value
    return "e4m3" if form.code == "fp8" and whole_runs and card.capability >= 89 else None


def multiply(
    x: Tensor,
    weight: Coded,
    card: Card,
    gating: Activation | None = None,
    choices: Choices | None = None,
    shares: Tensor | None = None,
) -> Tensor:
    """A row for each row of x, or with `choices` for each of those, scaled by `shares`."""
    form, experts = weight.form, len(weight.tensors.words)
    count, halves = len(choices.order) if choices else len(x), 2 if gating else 1
    out = x.new_empty((count, form.outputs // halves))
    if not out.numel():
        return out
    tokens = ceil_div(count, choices.among.total if choices else experts)
    coding = _narrow_coding(weight, card, x.dtype) if tokens >= _LEAST_NARROW else None
    tiles = coded_tiles(card, tokens, form.bits, x.element_size(), coding is not None)
    if weight.columns is not None:
        x = inputs.gathered(x, weight.columns, choices.in_stack() if choices else None)
    x, x_scales = inputs.rounded(x, weight, coding) if coding else (x, None)

    down = choices.most_tiles(tiles.rows) if choices else ceil_div(count, tiles.rows)
    across, band = ceil_div(form.outputs, tiles.columns), min(down, _BAND)
    splits = product_splits(card, tiles, down * across, form.runs)
    kept = down * across * splits * tiles.rows * tiles.columns if splits > 1 else 1
    _coded_kernel[(band, across, ceil_div(down, band) * splits)](
        x,
        x.stride(0),
        x_scales,
        weight.tensors,
        weight.bias,
        out,
        choices.order if choices else None,
        choices.bounds if choices else None,
        shares,
        count,
        splits,
        out.new_empty(kept, dtype=torch.float32),
        weight.arrivals,
        FANOUT=count // len(x),
        EXPERTS=experts,
        ACTIVATION=gating,
        ROWS=tiles.rows,
        COLUMNS=tiles.columns,
        STAGES=tiles.stages,
        FORM=form,
        num_warps=tiles.warps,
    )
    return out


def linear(x: Tensor, weight: Coded, card: Card, gating: Activation | None = None) -> Tensor:
    small = weight.form.outputs * weight.inputs <= _LARGEST_WIDENED
    if len(x) >= _LEAST_WIDENED and small and not _narrow_coding(weight, card, x.dtype):
        out = F.linear(x, lookup.widened_rows(weight, x.dtype), weight.bias)
        return rowwise.gate(out, gating) if gating else out
    return multiply(x, weight, card, gating)
