"""Plain torch on this back end's packed weights, to check a kernel by and to take its place."""

from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from kvmesh.worker.kernels.cuda.coded import E4M3_PEAK, PART, RUN, Coded, Form
from kvmesh.worker.kernels.interface import Activation, Among, Packed
from kvmesh.worker.kernels.quantized import Quantized, paired
from kvmesh.worker.kernels.reference import TorchKernels
from kvmesh.worker.kernels.reference.experts import StackedExperts
from kvmesh.worker.kernels.reference.products import Affine


@dataclass(frozen=True)
class _Unpacked:
    """Implements `Codes`: views of a `Coded`, with each output's data in the last dimensions."""

    words: Tensor  # [..., out, runs, words]
    headers: Tensor | None  # [..., out, runs, words]
    factors: Tensor  # [..., out]
    columns: Tensor | None  # [..., width]
    form: Form
    inputs: int
    dtype: torch.dtype

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.factors.shape, self.inputs))

    def __getitem__(self, place: int | Tensor) -> Self:
        columns = None if self.columns is None else self.columns[place]
        return replace(self._indexed(place), columns=columns)

    def pick(self, outputs: Tensor | slice) -> Self:
        return self._indexed((*[slice(None)] * (self.factors.ndim - 1), outputs))

    def _indexed(self, index: int | Tensor | tuple[Tensor | slice, ...]) -> Self:
        headers = None if self.headers is None else self.headers[index]
        return replace(self, words=self.words[index], headers=headers, factors=self.factors[index])

    def widened(self) -> Tensor:
        form, padded = self.form, self.form.runs * RUN
        fields = _bytes_of(self.words)
        if form.bits == 4:
            fields = torch.stack([fields & 15, fields >> 4], -1).flatten(-2)
        codes = fields.unflatten(-1, (-1, PART, 16 // form.bits)).mT.flatten(-4)
        values = paired(codes) if form.bits == 4 else codes ^ 0x80 * (form.code == "int8")
        columns = self.columns
        if columns is not None:
            columns = F.pad(columns, (0, padded - form.width), value=-1)
        inputs = padded if columns is None else self.inputs
        whole = Quantized(
            form.code, inputs, form.group, values, *self._by_group(), self.factors, columns
        )
        return whole.widened()[..., : self.inputs]

    def _by_group(self) -> tuple[Tensor, Tensor | None]:
        """Scales and zeros."""
        form, groups = self.form, RUN // self.form.group
        scales = self.factors.new_ones((*self.factors.shape, form.runs * groups))
        if self.headers is None:
            return scales, None
        raw, size = _bytes_of(self.headers), groups * form.scale_bytes
        held = raw[..., :size].flatten(-2).contiguous()
        if size and form.scale_type == "e8m0":
            scales = (held.int() << 23).view(torch.float32)
        elif size and form.scale_type == "e4m3":
            scales = held.view(torch.float8_e4m3fn).float() / E4M3_PEAK
        elif size:
            scales = held.view(self.dtype)
        return scales, raw[..., size : size + groups].flatten(-2) if form.zeros else None


def _bytes_of(words: Tensor) -> Tensor:
    return words.flatten().contiguous().view(torch.uint8).view(*words.shape[:-1], -1)


class PlainKernels(TorchKernels):
    def linear(self, x: Tensor, weight: Packed) -> Tensor:
        return super().linear(x, self._affine(weight, stacked=False))

    def embed(self, ids: Tensor, weight: Packed, first: int) -> Tensor:
        return super().embed(ids, self._affine(weight, stacked=False), first)

    def experts(
        self,
        x: Tensor,
        weight: Packed,
        chosen: Tensor,
        shares: Tensor,
        activation: Activation,
        among: Among | None = None,
    ) -> Tensor:
        stacks = (self._affine(each, stacked=True) for each in (weight.gate_up, weight.down))
        return super().experts(x, StackedExperts(*stacks), chosen, shares, activation, among)

    def _affine(self, weight: Affine | Coded, stacked: bool) -> Affine:
        if isinstance(weight, Affine):
            return weight
        words, headers, factors = weight.tensors
        views = words.transpose(1, 2), None if headers is None else headers.permute(0, 3, 1, 2)
        stack = _Unpacked(*views, factors, weight.columns, weight.form, weight.inputs, self.dtype)
        return Affine(stack if stacked else stack[0], weight.bias)
