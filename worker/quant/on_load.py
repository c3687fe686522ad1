"""`--quantization`: rounds a 16-bit checkpoint's matrices as they are read.

A weight's code depends only on its own row and group, so every number of ranks gets the same model.
"""

import math
import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from kvmesh.worker.kernels.quantized import Matrix, Quantized, paired
from kvmesh.worker.quant.request import as_slice
from kvmesh.worker.quant.source import WeightSource
from kvmesh.worker.quant.stored import Part

Scheme = Literal["int8", "int4", "fp8"]
INT4_GROUP = 32
_READ_AT_ONCE, _ROUNDED_AT_ONCE = 1 << 24, 1 << 17  # weights; the second fits a CPU's cache
# An error in these goes straight to the logits, so they keep 8 bits, spread evenly.
_VOCABULARY = re.compile(r"\b(embed_tokens|embed_tokens_per_layer|lm_head|shared_head\.head)\.")
# Small matrices that choose experts or set decays, and those that layers hold in 16 bits anyway.
# An MTP head's projection makes the whole residual stream, and does not just add to it.
_KEPT = re.compile(
    r"\b(gate|router|shared_expert_gate|in_proj_b?a|in_proj_b|kv_b_proj|embed_positions"
    r"|eh_proj|mtp\.fc)\.weight$"
)


def rounding_name(scheme: Scheme) -> str:
    """For the cache format. Whatever changes a code or a scale needs a new number."""
    return f"{scheme}-1"


def _int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = _above_zero(rows.abs().amax(-1, keepdim=True) / 127)
    return (rows / scales).round_().add_(128).to(torch.uint8), scales


def _fp8(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = _above_zero(rows.abs().amax(-1, keepdim=True) / 448)
    return (rows / scales).clamp_(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8), scales


def _int4(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Tries several codes for each group's largest weight, and keeps the scale that errs least.

    An error counts in proportion to its weight's size. A scale has the sign that puts the largest
    weight on the longer side, which ends at -8.
    """
    groups = F.pad(rows, (0, -rows.shape[-1] % INT4_GROUP)).unflatten(-1, (-1, INT4_GROUP))
    least, most = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    peaks = torch.where(most > -least, most, least)
    relative = groups / torch.where(peaks == 0, 1, peaks)
    sizes = relative.abs()
    best, best_merit = torch.zeros_like(peaks), torch.zeros_like(peaks)
    for reach in (-7, -7.5, -8, -8.5, -9):
        codes = (relative * reach).round_().clamp_(-8, 7)
        weighted = codes * sizes
        agreement = (weighted * relative).sum(-1, keepdim=True)
        fitted = agreement / _above_zero((weighted * codes).sum(-1, keepdim=True))  # least squares
        merit = fitted * agreement
        best = torch.where(merit > best_merit, fitted, best)
        best_merit = torch.maximum(merit, best_merit)
    scales = (best * peaks).bfloat16()
    codes = (groups / torch.where(scales == 0, 1, scales)).round_().clamp_(-8, 7).add_(8)
    return codes.to(torch.uint8).flatten(-2)[..., : rows.shape[-1]], scales[..., 0]


def _above_zero(scales: Tensor) -> Tensor:
    return scales.clamp_(min=1e-30)


# float32 [rows, inputs] -> a code for each weight, and the scales
_ROUND: dict[Scheme, Callable[[Tensor], tuple[Tensor, Tensor]]] = {
    "int8": _int8,
    "int4": _int4,
    "fp8": _fp8,
}


@dataclass(frozen=True)
class QuantizedOnLoad:
    """A `WeightSource`. 8-bit matrices get a scale for each output."""

    plain: WeightSource
    scheme: Scheme
    device: torch.device  # where the rounding is done
    threads: int = min(8, os.cpu_count() or 1)

    def has(self, name: str) -> bool:
        return self.plain.has(name)

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self.plain.shape(name)

    def read(self, name: str, shape: tuple[int, ...], part: Part, dtype: torch.dtype) -> Tensor:
        return self.plain.read(name, shape, part, dtype)

    def unit(self, name: str) -> int:
        return INT4_GROUP if self.scheme == "int4" else 1

    def matrix(
        self, name: str, shape: tuple[int, ...], part: Part, dtype: torch.dtype, transposed: bool
    ) -> Matrix:
        cuts = [*part, *[slice(None)] * (len(shape) - len(part))]
        *rows, own = (range(size)[cut] for size, cut in zip(shape, cuts, strict=True))
        if _KEPT.search(name) or not all([*rows, own]):
            return self.plain.matrix(name, shape, part, dtype, transposed)
        scheme = "int8" if _VOCABULARY.search(name) else self.scheme
        group = INT4_GROUP if scheme == "int4" else shape[-1] + -shape[-1] % INT4_GROUP
        # Whole groups are read, since a scale depends on the weights that other ranks hold too.
        wide = range(own.start - own.start % group, min(own.stop + -own.stop % group, shape[-1]))
        kept = range(wide.start if scheme == "int4" else own.start, own.stop)

        def rounded(chunk: Tensor) -> tuple[Tensor, Tensor]:
            there = chunk if chunk.is_meta else chunk.to(self.device)
            codes, scales = _ROUND[scheme](there.float().contiguous())
            codes = codes[:, kept.start - wide.start : kept.stop - wide.start]
            values = paired(codes) if scheme == "int4" else codes.contiguous()
            return values.to(chunk.device), scales.to(chunk.device)

        results: list[tuple[Tensor, Tensor]] = []
        step = max(1, _READ_AT_ONCE // (len(wide) * math.prod(map(len, rows[1:]))))
        step = len(rows[0]) if self.device.type == "meta" else step  # which takes no memory
        with ThreadPoolExecutor(self.threads) as pool:
            for first in range(0, len(rows[0]), step):
                piece = tuple(map(as_slice, [rows[0][first : first + step], *rows[1:], wide]))
                read = self.plain.matrix(name, shape, piece, dtype, transposed)
                assert isinstance(read, Tensor)
                cached = self.device.type == "cpu" and not read.is_meta
                size = _ROUNDED_AT_ONCE if cached else read.numel()
                results += pool.map(rounded, read.flatten(0, -2).split(max(1, size // len(wide))))

        values, scales = (
            torch.cat(each).unflatten(0, [*map(len, rows)]) for each in zip(*results, strict=True)
        )
        columns = None
        if kept != own:
            places = torch.arange(kept.start - own.start, len(own), device=values.device)
            columns = places.int().clamp(min=-1).repeat(*map(len, rows[:-1]), 1)
        return Quantized(
            scheme, len(own), group, values, scales, columns=columns, narrow_inputs=scheme == "fp8"
        )
