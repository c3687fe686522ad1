"""Sampling in two Triton launches, for any mix of greedy rows, temperatures and filters.

The first reads the logits once, spread over the card. It finds each stretch's peak, its mass, and
its winner of the race in `noise`. The second joins those for a row, and moves the row on.

A filter keeps the tokens that come first by falling logit and rising id. So the winner of all is
right if what comes before it is little enough. If not, the race is run again among only that, and
so on. Those passes read only the tiles whose peaks are high enough, which mostly are a few.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvmesh.worker.sampling import noise

_TILE = tl.constexpr(128)  # columns that have one peak
_TILES = tl.constexpr(32)  # at a time, and in a stretch
_FACTS = tl.constexpr(5)  # of a stretch: its peak and mass; its winner's logit, noise and token
_FAR = tl.constexpr(2**30)
_INF = tl.constexpr(float("inf"))
_STREAM_WORDS = tl.constexpr(noise.STREAM_WORDS)
_POSITION_FLIP = tl.constexpr(noise.POSITION_FLIP)
_AVALANCHE_FACTOR = tl.constexpr(noise.AVALANCHE_FACTOR)


class Samplers(NamedTuple):
    """One argument of a kernel: the tensors of `RowState`, and each token's code."""

    last_tokens: Tensor
    positions: Tensor
    streams: Tensor
    temperatures: Tensor
    filters: Tensor
    codes: Tensor


class Scanned(NamedTuple):
    stretches: Tensor  # [n, stretches, _FACTS]
    peaks: Tensor  # [n, tiles]


class _Row(NamedTuple):
    """What the passes over one row have in common."""

    logits: tl.tensor
    width: tl.tensor
    peaks: tl.tensor  # of its tiles, and NaN past the last
    listed: tl.tensor  # room for the numbers of all tiles
    peak: tl.tensor
    temperature: tl.tensor
    codes: tl.tensor
    flip: tl.tensor
    factor: tl.tensor


@triton.jit
def _key(samplers: Samplers, row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """As `noise.device_keys`."""
    words = samplers.streams + row * _STREAM_WORDS
    varying = tl.load(samplers.positions + row) ^ _POSITION_FLIP
    low = tl.load(words + 3) + tl.load(words) * varying
    upper = tl.load(words + 4) + tl.load(words + 1) * varying
    lower = tl.load(words + 5) + tl.load(words + 2) * varying
    mixed = ((tl.load(words + 6) + ((upper + (lower >> 32)) >> 32)) ^ low) + tl.load(words + 7)
    mixed = (mixed ^ ((mixed >> 37) & (2**27 - 1))) * _AVALANCHE_FACTOR
    top = (mixed >> 32).to(tl.int32)
    return top, (mixed.to(tl.int32) ^ top) | 1


@triton.jit
def _gumbel(codes: tl.tensor, flip: tl.tensor, factor: tl.tensor) -> tl.tensor:
    bits = ((codes ^ flip) * factor).to(tl.uint32, bitcast=True)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # 1 - u loses the digits of a small u, and those decide races: use the series of -log(1 - u).
    series = u * (1.0 + u * (1.0 / 2 + u * (1.0 / 3 + u * (1.0 / 4 + u * (1.0 / 5 + u / 6)))))
    return -tl.log(tl.where(u < 0.0625, series, -tl.log(1.0 - u)))


@triton.jit(do_not_specialize=["rows", "first_id"])
def _scan_kernel(
    logits: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    first_id: tl.tensor,
    rows: tl.tensor,
    samplers: Samplers,
    scanned: Scanned,
) -> None:
    place, row = tl.program_id(1).to(tl.int64), tl.load(rows + tl.program_id(1))
    if row < 0:
        return
    tiles = tl.program_id(0) * _TILES + tl.arange(0, _TILES)
    columns = tiles[:, None] * _TILE + tl.arange(0, _TILE)[None, :]
    x = tl.load(logits + place * stride + columns, columns < width, -_INF).to(tl.float32)
    x = tl.where(x == x, x, _INF)  # either fails its row, and a maximum would pass over a NaN
    peaks = tl.max(x, 1)
    tl.store(scanned.peaks + place * tl.num_programs(0) * _TILES + tiles, peaks)
    peak, temperature = tl.max(peaks, 0), tl.load(samplers.temperatures + row)
    # Measured from the peak, or a low temperature's noise would be rounded away.
    scores = x - tl.where(tl.abs(peak) < _INF, peak, 0.0)
    mass, luck = temperature * 0, tl.zeros_like(x)
    if temperature > 0:
        flip, factor = _key(samplers, row)
        codes = tl.load(samplers.codes + first_id + columns, columns < width, 0)
        mass, luck = (
            tl.sum(tl.exp(scores / temperature)),
            _gumbel(codes, flip, factor) * temperature,
        )
    scores += luck
    winner = tl.min(tl.where(scores == tl.max(scores), columns, _FAR))
    facts = scanned.stretches + (place * tl.num_programs(0) + tl.program_id(0)) * _FACTS
    tl.store(facts, peak)
    tl.store(facts + 1, mass)
    own = facts + columns * 0  # written by the one thread that holds the winner
    tl.store(own + 2, x, columns == winner)
    tl.store(own + 3, luck, columns == winner)
    tl.store(facts + 4, (first_id + winner).to(tl.float32))


@triton.jit
def _before(
    row: _Row, logit: tl.tensor, token: tl.tensor, RACE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The count and the mass of the tokens that come before one. With RACE, their winner's logit
    and token. Otherwise the lowest of their logits, and the highest of all others."""
    needed = row.peaks >= logit
    listed = tl.sum(needed.to(tl.int32), 0)
    tl.debug_barrier()  # other threads read the last list, and will read this one
    ranks = tl.cumsum(needed.to(tl.int32), 0) - 1
    tl.store(row.listed + ranks, tl.arange(0, row.peaks.shape[0]), needed)
    tl.debug_barrier()
    count, mass = tl.zeros([_TILES, _TILE], tl.int32), tl.zeros([_TILES, _TILE], tl.float32)
    best, leader = mass - _INF, count + _FAR
    lowest = mass + _INF
    for start in range(0, listed, _TILES):
        places = start + tl.arange(0, _TILES)
        tiles = tl.load(row.listed + places, places < listed, _FAR // _TILE)
        columns = tiles[:, None] * _TILE + tl.arange(0, _TILE)[None, :]
        x = tl.load(row.logits + columns, columns < row.width, -_INF).to(tl.float32)
        earlier = (x > logit) | ((x == logit) & (columns < token))
        count += earlier.to(tl.int32)
        mass += tl.where(earlier, tl.exp((x - row.peak) / row.temperature), 0.0)
        if RACE:
            codes = tl.load(row.codes + columns, columns < row.width, 0)
            scores = x - row.peak + _gumbel(codes, row.flip, row.factor) * row.temperature
            leader = tl.where(earlier & (scores > best), columns, leader)
            best = tl.maximum(best, tl.where(earlier, scores, -_INF))
        else:
            lowest = tl.minimum(lowest, tl.where(earlier, x, _INF))
            best = tl.maximum(best, tl.where(earlier, -_INF, x))
    if RACE:
        second = tl.min(tl.where(best == tl.max(best), leader, _FAR))
        first = tl.load(row.logits + second, second < row.width, _INF).to(tl.float32)
    else:
        first = tl.min(lowest)
        second = tl.maximum(tl.max(best), tl.max(tl.where(row.peaks < logit, row.peaks, -_INF), 0))
    return tl.sum(count), tl.sum(mass), first, second


@triton.jit
def _ordinal(x: tl.tensor) -> tl.tensor:
    """An integer that rises with a float, and is 0 for both zeros."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _number(ordinal: tl.tensor) -> tl.tensor:
    size = tl.abs(ordinal).to(tl.float32, bitcast=True)
    return tl.where(ordinal < 0, -size, size)


@triton.jit
def _kth_largest(row: _Row, k: tl.tensor) -> tl.tensor:
    """By bisection, whose bounds move on to logits that exist. The k-th largest of the tiles' peaks
    comes first, since it is a lower bound, above which lie only about k tiles."""
    low = _ordinal(row.peak * 0 - _INF)
    for EXACT in tl.static_range(2):
        high = _ordinal(row.peak)
        while low < high:
            middle = (low | high) - ((low ^ high) >> 1)
            pivot = _number(middle)
            if EXACT:
                count, _, lowest, below = _before(row, pivot, middle * 0 + _FAR, False)
            else:
                count = tl.sum((row.peaks >= pivot).to(tl.int32), 0)
                lowest = tl.min(tl.where(row.peaks >= pivot, row.peaks, _INF), 0)
                below = tl.max(tl.where(row.peaks < pivot, row.peaks, -_INF), 0)
            low = tl.where(count >= k, tl.maximum(_ordinal(lowest), middle), low)
            high = tl.where(count >= k, high, tl.minimum(_ordinal(below), middle - 1))
    return _number(low)


@triton.jit
def _filtered(
    row: _Row, filters: tl.tensor, total: tl.tensor, logit: tl.tensor, token: tl.tensor
) -> tl.tensor:
    """The winner of those that the filters keep, given the winner and the mass of all."""
    top_k, top_p, min_p = tl.load(filters), tl.load(filters + 1), tl.load(filters + 2)
    if top_k < _INF:
        floor = _kth_largest(row, top_k.to(tl.int32))
        above, total, _, _ = _before(row, floor, token * 0, False)
        total += (top_k.to(tl.int32) - above) * tl.exp((floor - row.peak) / row.temperature)
        token = tl.where(logit < floor, _FAR, token)  # a stand-in, just after all that may stay
        logit = tl.maximum(logit, floor)
    kept = token < 0
    while not kept:
        count, mass, next_logit, next_token = _before(row, logit, token, True)
        kept = (count < top_k) & (mass < top_p * total)
        kept = (count == 0) | (kept & (tl.exp((logit - row.peak) / row.temperature) >= min_p))
        logit, token = next_logit, tl.where(kept, token, next_token)
    return token


@triton.jit(do_not_specialize=["rows", "counted", "moves", "ranks", "each"])
def _pick_kernel(
    logits: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    rows: tl.tensor,
    samplers: Samplers,
    scanned: Scanned,  # whose stretches are [ranks, n, each, _FACTS]
    listed: tl.tensor,
    picks: tl.tensor,
    counted: tl.tensor,
    moves: tl.tensor,  # no row moves on if 0, all if 1, and those that are `counted` if 2
    ranks: tl.tensor,
    each: tl.tensor,
    STRETCHES: tl.constexpr,  # a power of two that holds them all
    FILTERS: tl.constexpr,
) -> None:
    place, row = tl.program_id(0).to(tl.int64), tl.load(rows + tl.program_id(0))
    if row < 0:
        return
    some = tl.arange(0, STRETCHES)
    present = some < ranks * each
    facts = (some // each * tl.num_programs(0) + place) * each + some % each
    facts = scanned.stretches + facts * _FACTS
    peaks, leading = tl.load(facts, present, -_INF), tl.load(facts + 2, present, -_INF)
    scores = leading.to(tl.float64) + tl.load(facts + 3, present, 0.0).to(tl.float64)
    won = some == tl.min(tl.where(scores == tl.max(scores, 0), some, _FAR), 0)
    token = tl.sum(tl.where(won, tl.load(facts + 4, present, 0.0), 0.0), 0).to(tl.int32)
    peak = tl.max(peaks, 0)
    if FILTERS:
        filters, temperature = samplers.filters + row * 3, tl.load(samplers.temperatures + row)
        cuts = (tl.minimum(tl.load(filters), tl.load(filters + 1)) < _INF) | (
            tl.load(filters + 2) > 0
        )
        if cuts & (tl.abs(peak) < _INF):
            tiles, first = tl.arange(0, STRETCHES * _TILES), place * each * _TILES
            of_tiles = tl.load(scanned.peaks + first + tiles, tiles < each * _TILES, float("nan"))
            flip, factor = _key(samplers, row)
            own = _Row(
                logits + place * stride, width, of_tiles, listed + first,
                peak, temperature, samplers.codes, flip, factor,
            )  # fmt: skip
            masses = tl.load(facts + 1, present, 0.0) * tl.exp((peaks - peak) / temperature)
            logit = tl.max(tl.where(won, leading, -_INF), 0)
            token = _filtered(own, filters, tl.sum(masses, 0), logit, token)
    tl.store(picks + place * 3, peak)
    tl.store(picks + place * 3 + 1, 0.0)
    tl.store(picks + place * 3 + 2, token.to(tl.float32))
    position = tl.load(samplers.positions + row)
    moving = (moves == 1) | (tl.load(counted + place, moves == 2, 0) != 0)
    tl.debug_barrier()  # every thread has read the position
    tl.store(samplers.last_tokens + row, token, moving)
    tl.store(samplers.positions + row, position + 1, moving)


def scan(logits: Tensor, first_id: int, widest: int, rows: Tensor, samplers: Samplers) -> Scanned:
    """`logits` are [n, at most `widest`], of any float type. A row of -1 is padding."""
    count, each = len(logits), -(-widest // (_TILES.value * _TILE.value))
    shapes = (count, each, _FACTS.value), (count, each * _TILES.value)
    scanned = Scanned(*(logits.new_empty(shape, dtype=torch.float32) for shape in shapes))
    _scan_kernel[(each, count)](
        logits, logits.stride(0), logits.shape[1], first_id, rows, samplers, scanned, num_warps=8
    )
    return scanned


def pick(
    logits: Tensor, rows: Tensor, samplers: Samplers, scanned: Scanned, moves: Tensor | bool
) -> Tensor:
    """Picks as in `choose`. The stretches have a first dimension of ranks. Filters need one rank.

    The samplers move on: all, none, or those for which `moves` is true.
    """
    ranks, count, each, _ = scanned.stretches.shape
    picks = scanned.peaks.new_empty((count, 3))
    listed = torch.empty_like(scanned.peaks, dtype=torch.int32)
    counted = (moves, 2) if isinstance(moves, Tensor) else (listed.view(torch.bool), int(moves))
    _pick_kernel[(count,)](
        *(logits, logits.stride(0), logits.shape[1], rows, samplers, scanned, listed, picks),
        *(*counted, ranks, each, 1 << (ranks * each - 1).bit_length(), ranks == 1),
        num_warps=16 if ranks == 1 else 1,
    )
    return picks
