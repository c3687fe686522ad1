"""Gated DeltaNet: convolve all tokens, keep the last inputs, and run the rule.

Here the rule walks each sequence's tokens in order with the state in registers. The state's columns
do not interact, so a head is spread over several programs. Prompts go to `delta_chunks`, except in
float32, for which there are no tensor cores.

The programs of a run's first token take the whole run, in order, and the others have nothing to do.
So the grids do not depend on where the runs are, and the slots of a ring may repeat.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvmesh.worker.kernels.batch import Batch
from kvmesh.worker.kernels.cuda.delta_chunks import run_chunks
from kvmesh.worker.kernels.cuda.rowwise import activate
from kvmesh.worker.kernels.cuda.states import VARYING, state_place
from kvmesh.worker.kernels.cuda.tiling import ceil_div, power_of_two
from kvmesh.worker.kernels.interface import DeltaOp, RecurrentStore

_STATE_COLUMNS = 16
_SEQUENCES = ["query_starts", "rows", "decodes", "padding_row"]


@triton.jit
def _run_end(
    sequence: tl.tensor, rows: tl.tensor, decodes: tl.tensor, padding_row: tl.tensor
) -> tl.tensor:
    """The sequence after those that this one's programs take: itself, if they take none."""
    row = tl.load(rows + sequence)
    joins = (sequence < decodes) & (row != padding_row)
    follows = tl.load(rows + sequence - 1, joins & (sequence > 0), -1) == row
    end = sequence + 1
    while tl.load(rows + end, joins & ~follows & (end < decodes), -1) == row:
        end += 1
    return tl.where(follows, sequence, end)


@triton.jit
def _channels(
    head: tl.tensor,
    PART: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUES: tl.constexpr,
    PADDED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A key head's query (part 0), key (1) or values (2): where they are in a token's row, where
    in the head's stored inputs, and which of the PADDED exist."""
    size = VALUES if PART == 2 else KEY_DIM
    within = tl.arange(0, PADDED)
    return PART * KEY_HEADS * KEY_DIM + head * size + within, PART * KEY_DIM + within, within < size


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    # log(1 + small) loses the digits of `small`, and slow decays live in them: use the series.
    small = tl.exp(-tl.abs(x))
    series = small * (1.0 - small * (0.5 - small * (1.0 / 3.0 - small * 0.25)))
    return tl.maximum(x, 0.0) + tl.where(small < 0.03, series, tl.log(1.0 + small))


@triton.jit(do_not_specialize=[*VARYING, "token_rows", "a", "b"])
def _convolve_kernel(
    qkv: tl.tensor,
    history: tl.tensor,
    positions: tl.tensor,
    places: tl.tensor,
    places_stride: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    ring: tl.tensor,
    qkv_stride: tl.tensor,
    cell_stride: tl.tensor,
    token_rows: tl.tensor,
    taps: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    a_stride: tl.tensor,
    b_stride: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    out: tl.tensor,  # [T, C]
    gates: tl.tensor,  # [T, value heads, 2]: the log of the decay, and beta
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUES: tl.constexpr,  # channels for each key head
    PADDED: tl.constexpr,
    KEPT: tl.constexpr,  # the convolution's width - 1
    GROUP: tl.constexpr,
    GROUP_PADDED: tl.constexpr,
) -> None:
    """All that needs no state, for one token and key head. The rule's loop is then short."""
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row = tl.load(token_rows + token)
    position = tl.load(positions + token)
    # How many of the KEPT inputs before this one are in this step. Padding shares a row, but
    # stays at position 0.
    recent = position * 0
    for back in tl.static_range(1, KEPT + 1):
        neighbour = tl.load(token_rows + token - back, token >= back, -1)
        recent += ((neighbour == row) & (position >= back)).to(tl.int32)
    place = state_place(
        row, position - recent - 1, head, places, places_stride, table, table_stride, ring
    )
    stored = history + place * cell_stride
    for PART in tl.static_range(3):
        channels, kept, inside = _channels(head, PART, KEY_HEADS, KEY_DIM, VALUES, PADDED)
        mixed = tl.zeros([PADDED], tl.float32)
        for back in tl.static_range(KEPT + 1):
            if back <= recent:
                x = tl.load(qkv + (token - back) * qkv_stride + channels, inside, 0.0)
                x = x.to(tl.float32)
            else:
                x = tl.load(stored + kept * KEPT + (KEPT - back + recent), inside, 0.0)
                x = tl.where(position > recent, x, 0.0)
            mixed += x * tl.load(taps + channels * (KEPT + 1) + (KEPT - back), inside, 0.0)
        mixed = activate(mixed, "silu")
        if PART < 2:
            mixed *= tl.rsqrt(tl.sum(mixed * mixed, 0) + 1e-6)
        tl.store(out + token * (KEY_HEADS * (2 * KEY_DIM + VALUES)) + channels, mixed, inside)

    members = tl.arange(0, GROUP_PADDED)
    heads, member = head * GROUP + members, members < GROUP
    step = tl.load(a + token * a_stride + heads, member, 0.0).to(tl.float32)
    step = _softplus(step + tl.load(dt_bias + heads, member, 0.0))
    beta = tl.sigmoid(tl.load(b + token * b_stride + heads, member, 0.0).to(tl.float32))
    pairs = gates + (token * (KEY_HEADS * GROUP) + heads) * 2
    tl.store(pairs, -tl.exp(tl.load(a_log + heads, member, 0.0)) * step, member)
    tl.store(pairs + 1, beta, member)


@triton.jit(do_not_specialize=[*VARYING, *_SEQUENCES])
def _remember_kernel(
    qkv: tl.tensor,
    history: tl.tensor,
    positions: tl.tensor,
    places: tl.tensor,
    places_stride: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    ring: tl.tensor,
    qkv_stride: tl.tensor,
    cell_stride: tl.tensor,
    query_starts: tl.tensor,
    rows: tl.tensor,
    decodes: tl.tensor,
    padding_row: tl.tensor,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUES: tl.constexpr,
    PADDED: tl.constexpr,
    KEPT: tl.constexpr,
    KEPT_PADDED: tl.constexpr,
) -> None:
    """A launch of its own, since all of the convolution must first read the old inputs."""
    first, head = tl.program_id(0), tl.program_id(1)
    row = tl.load(rows + first)
    ages = tl.arange(0, KEPT_PADDED)[None, :]
    for sequence in range(first, _run_end(first, rows, decodes, padding_row)):
        start = tl.load(query_starts + sequence).to(tl.int64)
        length = tl.load(query_starts + sequence + 1) - start
        before = tl.load(positions + start) - 1
        old = state_place(row, before, head, places, places_stride, table, table_stride, ring)
        new = state_place(
            row, before + length, head, places, places_stride, table, table_stride, ring
        )
        source = length - KEPT + ages  # a token of this step, or negative for a stored one
        for PART in tl.static_range(3):
            channels, kept, present = _channels(head, PART, KEY_HEADS, KEY_DIM, VALUES, PADDED)
            inside = present[:, None] & (ages < KEPT)
            cells = history + kept[:, None] * KEPT + ages
            near = tl.load(
                qkv + (start + source) * qkv_stride + channels[:, None], inside & (source >= 0), 0.0
            )
            far = tl.load(cells + old * cell_stride + length, inside & (source < 0), 0.0)
            far = tl.where(before >= 0, far, 0.0)
            tl.debug_barrier()  # the inputs may shift in place, between threads
            tl.store(cells + new * cell_stride, near.to(tl.float32) + far, inside)
        tl.debug_barrier()  # the run's next token reads them


@triton.jit(do_not_specialize=[*VARYING, *_SEQUENCES])
def _rule_kernel(
    mixed: tl.tensor,
    gates: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    query_starts: tl.tensor,
    rows: tl.tensor,
    decodes: tl.tensor,
    padding_row: tl.tensor,
    places: tl.tensor,
    places_stride: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    ring: tl.tensor,
    cell_stride: tl.tensor,
    query_scale: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    KEY_PADDED: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    head = tl.program_id(1)
    key_head = head // GROUP
    first = tl.num_programs(2) - 1 - tl.program_id(2)  # prefills are longest: start them first
    beyond = _run_end(first, rows, decodes, padding_row)
    if beyond == first:
        return

    owner, before = tl.load(rows + first), tl.load(positions + tl.load(query_starts + first)) - 1
    place = state_place(owner, before, key_head, places, places_stride, table, table_stride, ring)
    dims = tl.arange(0, KEY_PADDED)[:, None]
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    is_dim, is_column = dims < KEY_DIM, columns < VALUE_DIM
    cells = states + (head % GROUP * KEY_DIM + dims) * VALUE_DIM + columns[None, :]
    inside = is_dim & is_column[None, :]
    state = tl.where(before >= 0, tl.load(cells + place * cell_stride, inside, 0.0), 0.0)
    for sequence in range(first, beyond):
        start, end = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
        last = tl.load(positions + end - 1)
        place = state_place(owner, last, key_head, places, places_stride, table, table_stride, ring)
        for step in tl.range(start, end, num_stages=3):
            token = tl.cast(step, tl.int64)
            row = mixed + token * (KEY_HEADS * (2 * KEY_DIM + GROUP * VALUE_DIM))
            query = tl.load(row + key_head * KEY_DIM + dims, is_dim, 0.0)
            key = tl.load(row + (KEY_HEADS + key_head) * KEY_DIM + dims, is_dim, 0.0)
            value = tl.load(
                row + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + columns, is_column, 0.0
            )
            pair = gates + (token * (KEY_HEADS * GROUP) + head) * 2
            state *= tl.exp(tl.load(pair))
            beta = tl.load(pair + 1)
            state += key * (beta * (value - tl.sum(state * key, 0)))[None, :]
            result = tl.sum(state * query, 0) * query_scale
            targets = out + (token * (KEY_HEADS * GROUP) + head) * VALUE_DIM + columns
            tl.store(targets, result.to(out.dtype.element_ty), is_column)
        tl.store(cells + place * cell_stride, state, inside)


def gated_delta(
    qkv: Tensor, a: Tensor, b: Tensor, op: DeltaOp, store: RecurrentStore, batch: Batch
) -> Tensor:
    tokens, sequences = qkv.shape[0], batch.rows.shape[0]
    group, kept = op.value_heads // op.key_heads, op.conv.shape[1] - 1
    table, places = batch.tables[op.lane], store.places[op.layer]
    lookup = (places, places.stride(0), table, table.stride(0), table.shape[1])
    runs = (batch.query_starts, batch.rows, batch.decodes, len(table) - 1)
    inputs = (qkv, store.conv, batch.positions, *lookup, qkv.stride(0), store.conv.stride(0))
    shape = {
        "KEY_HEADS": op.key_heads,
        "KEY_DIM": op.key_dim,
        "VALUES": group * op.value_dim,
        "PADDED": power_of_two(max(op.key_dim, group * op.value_dim)),
        "KEPT": kept,
    }
    mixed = qkv.new_empty(qkv.shape, dtype=torch.float32)
    gates = mixed.new_empty((tokens, op.value_heads, 2))
    _convolve_kernel[(tokens, op.key_heads)](
        *inputs,
        batch.token_rows,
        op.conv,
        a,
        b,
        a.stride(0),
        b.stride(0),
        op.a_log,
        op.dt_bias,
        mixed,
        gates,
        **shape,
        GROUP=group,
        GROUP_PADDED=power_of_two(group),
        num_warps=2,
    )
    _remember_kernel[(sequences, op.key_heads)](
        *inputs, *runs, **shape, KEPT_PADDED=power_of_two(kept)
    )
    out = qkv.new_empty((tokens, op.value_heads * op.value_dim))
    walked = sequences if qkv.dtype == torch.float32 else batch.decodes
    if walked < sequences:
        run_chunks(mixed, gates, op, store, batch, lookup, out)
    if not walked:
        return out
    _rule_kernel[(ceil_div(op.value_dim, _STATE_COLUMNS), op.value_heads, walked)](
        mixed,
        gates,
        store.state,
        out,
        batch.positions,
        *runs,
        *lookup,
        store.state.stride(0),
        op.key_dim**-0.5,
        KEY_HEADS=op.key_heads,
        GROUP=group,
        KEY_DIM=op.key_dim,
        KEY_PADDED=power_of_two(op.key_dim),
        VALUE_DIM=op.value_dim,
        COLUMNS=_STATE_COLUMNS,
        num_warps=1,  # sums over the key then need no barrier
    )
    return out
