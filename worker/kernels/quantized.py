"""A quantised matrix, in the one form that every published format is read into.

Each output has a row of its own in every tensor, so outputs can be picked and joined freely.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor

# What a stored byte, or half of one, stands for:
#   int8, int4:  itself, less the group's zero, which is 128 or 8 unless `zeros` gives another
#   fp8, fp4:    the E4M3 or E2M1 number with those bits
Code = Literal["int8", "int4", "fp8", "fp4"]
BITS: dict[Code, int] = {"int8": 8, "int4": 4, "fp8": 8, "fp4": 4}
GROUP_UNIT = 16


@dataclass(frozen=True, eq=False)
class Quantized:
    """An [out, in] matrix or an [E, out, in] stack: each code's number times its scale and factor.

    The stored columns are the inputs in order, unless `columns` is given. Every `group` of them
    shares a scale, and the last group may be short. `group` is a multiple of `GROUP_UNIT`, and one
    that is as wide as the matrix gives a scale for each output.
    """

    code: Code
    inputs: int
    group: int
    values: Tensor  # uint8 [..., out, width], or [..., out, ⌈width / 2⌉] with the low half first
    scales: Tensor  # [..., out, ⌈width / group⌉], of any type that converts to float32
    zeros: Tensor | None = None  # uint8, of the shape of `scales`
    factors: Tensor | None = None  # float32 [..., out]
    # int32 [..., width]: the input that each stored column multiplies, or -1 for padding. It sorts
    # inputs into their groups (act-order), and fills up groups that a rank holds only in part.
    columns: Tensor | None = None
    narrow_inputs: bool = False  # the checkpoint was made for activations of 8 bits or fewer

    def __post_init__(self) -> None:
        rows = self.values.shape[:-1]
        assert self.values.dtype == torch.uint8 and self.group % GROUP_UNIT == 0
        assert self.values.shape[-1] == -(-self.width * BITS[self.code] // 8)
        assert self.scales.shape == (*rows, -(-self.width // self.group))
        assert self.zeros is None or self.zeros.shape == self.scales.shape
        assert self.factors is None or self.factors.shape == rows

    @property
    def width(self) -> int:
        return self.inputs if self.columns is None else self.columns.shape[-1]

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.values.shape[:-1], self.inputs))

    @property
    def nbytes(self) -> int:
        held = self.values, self.scales, self.zeros, self.factors, self.columns
        return sum(each.nbytes for each in held if each is not None)

    def _with(self, change: Callable[[Tensor], Tensor], columns: Tensor | None) -> Self:
        """`change` sees [..., out, n] tensors."""
        return replace(
            self,
            values=change(self.values),
            scales=change(self.scales),
            zeros=None if self.zeros is None else change(self.zeros),
            factors=None if self.factors is None else change(self.factors[..., None])[..., 0],
            columns=columns,
        )

    def __getitem__(self, place: int | Tensor | None) -> Self:
        """One or some matrices of a stack, or with None a stack of this one."""
        columns = None if self.columns is None else self.columns[place]
        return self._with(lambda each: each[place], columns)

    def pick(self, outputs: Tensor | slice) -> Self:
        return self._with(lambda each: each[..., outputs, :], self.columns)

    def to(self, device: torch.device) -> Self:
        """A copy that shares no memory with this one."""

        def moved(each: Tensor) -> Tensor:
            return each.to(device, copy=True, memory_format=torch.contiguous_format)

        return self._with(moved, None if self.columns is None else moved(self.columns))

    def codes(self) -> Tensor:
        """uint8 [..., out, width]"""
        if BITS[self.code] == 8:
            return self.values
        return torch.stack([self.values & 15, self.values >> 4], -1).flatten(-2)[..., : self.width]

    def widened(self) -> Tensor:
        """float32 [..., out, in]"""

        def spread(by_group: Tensor) -> Tensor:
            return by_group.float().repeat_interleave(self.group, -1)[..., : self.width]

        codes = self.codes()
        if self.code == "fp8":
            numbers = codes.view(torch.float8_e4m3fn).float()
        elif self.code == "fp4":
            # Each field goes where a float16 has it, whose exponent's bias is larger by 14.
            numbers = (codes.short() << 12 >> 3 & ~0x7000).view(torch.float16).float() * 2**14
        else:
            middle = 1 << BITS[self.code] - 1
            numbers = codes.float() - (middle if self.zeros is None else spread(self.zeros))
        numbers *= spread(self.scales)
        if self.factors is not None:
            numbers *= self.factors[..., None]
        if self.columns is None:
            return numbers
        places = (self.columns.long() + 1)[..., None, :].expand_as(numbers)  # padding goes to 0
        wide = numbers.new_zeros(*numbers.shape[:-1], 1 + self.inputs)
        return wide.scatter_(-1, places, numbers)[..., 1:]


Matrix = Tensor | Quantized


def paired(codes: Tensor) -> Tensor:
    """4-bit `codes`, two to a byte."""
    even = torch.nn.functional.pad(codes, (0, codes.shape[-1] % 2))
    return even[..., ::2] | even[..., 1::2] << 4


def widened(matrix: Matrix) -> Tensor:
    return matrix if isinstance(matrix, Tensor) else matrix.widened()


def same_values(one: Tensor, other: Tensor) -> bool:
    """Meta tensors, which have none, count as the same."""
    return one.is_meta or torch.equal(one, other)


def alike(one: Matrix, other: Matrix) -> bool:
    """Whether they can be joined, so that one product reads both."""
    if isinstance(one, Tensor) or isinstance(other, Tensor):
        return isinstance(one, Tensor) and isinstance(other, Tensor)
    if form(one) != form(other):
        return False
    return one.columns is None or other.columns is None or same_values(one.columns, other.columns)


def joined(parts: Sequence[Matrix]) -> Matrix:
    """Matrices that are `alike`, with their outputs side by side."""
    assert all(alike(parts[0], part) for part in parts)
    return _combined(parts, lambda each: torch.cat(each, -2), lambda columns: columns[0])


def stacked(parts: Sequence[Matrix]) -> Matrix:
    """Matrices of one form, as a stack. Each keeps its own `columns`."""
    return _combined(parts, torch.stack, torch.stack)


def form(matrix: Quantized) -> tuple[object, ...]:
    """What matrices must have in common to be stacked."""
    absent = (each is None for each in (matrix.zeros, matrix.factors, matrix.columns))
    return (
        matrix.code,
        matrix.width,
        matrix.group,
        matrix.scales.dtype,
        matrix.narrow_inputs,
        *absent,
    )


def _combined(
    parts: Sequence[Matrix],
    combine: Callable[[list[Tensor]], Tensor],
    combine_columns: Callable[[list[Tensor]], Tensor],
) -> Matrix:
    if len(plain := [part for part in parts if isinstance(part, Tensor)]) == len(parts):
        return combine(plain)
    held = [part for part in parts if isinstance(part, Quantized)]
    assert not plain and len(set(map(form, held))) == 1
    zeros = [part.zeros for part in held if part.zeros is not None]
    factors = [part.factors[..., None] for part in held if part.factors is not None]
    columns = [part.columns for part in held if part.columns is not None]
    return replace(
        held[0],
        values=combine([part.values for part in held]),
        scales=combine([part.scales for part in held]),
        zeros=combine(zeros) if zeros else None,
        factors=combine(factors)[..., 0] if factors else None,
        columns=combine_columns(columns) if columns else None,
    )
