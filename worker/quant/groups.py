"""Turns a rank's columns of a quantised matrix into a `Quantized`, wherever its edges fall.

A group that an edge cuts becomes smaller groups that repeat its scale. If those would be smaller
than the kernels allow, or a group's inputs are scattered (act-order), the columns are sorted into
groups and padded. No weight changes its value either way.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from kvmesh.worker.kernels.quantized import BITS, GROUP_UNIT, Code, Quantized, paired
from kvmesh.worker.quant.request import StoredMatrix, covering, fields

_LARGEST_GROUP = 2**30  # as good as any that is larger, and it fits the kernels' integers
_GROUP_BYTES = 3  # about what a scale and a zero take


@dataclass(frozen=True)
class Groups:
    """Which group each of a rank's inputs belongs to."""

    inputs: range
    size: int
    total: int  # in the whole matrix
    scattered: Tensor | None = None  # int64 [inputs] on the CPU, unless they are in order

    @classmethod
    def in_order(cls, inputs: range, width: int, size: int | None) -> "Groups":
        """With no `size`, all `width` inputs are one group."""
        size = min(size or width, _LARGEST_GROUP)
        return cls(inputs, size, -(-width // size))

    def by_index(self, matrix: StoredMatrix, key: str, width: int, required: bool) -> "Groups":
        """As the tensor `key` assigns them, if there is one."""
        if not required and not matrix.find(key):
            return self
        index = matrix.read(key, (width,), types=("I32", "I64"))
        usual = torch.arange(width, device="cpu") // self.size
        if index.is_meta:  # any shuffle takes about as much memory as the real one
            shuffle = torch.randperm(width, generator=torch.Generator(), device="cpu")
            index = usual[shuffle] if required else usual
        if torch.equal(index.long(), usual) or (not required and (index == -1).all()):
            return self
        if index.min() < 0 or index.max() >= self.total:
            matrix.refuse(key, f"names a group outside the {self.total} that config.json implies")
        own = index[self.inputs.start : self.inputs.stop].long()
        return Groups(self.inputs, self.size, self.total, own)

    @property
    def needed(self) -> slice:
        return covering(self.inputs, self.size) if self.scattered is None else slice(0, self.total)

    def assemble(
        self,
        code: Code,
        values: Tensor,
        first: int,
        scales: Tensor,
        zeros: Tensor | None = None,
        factors: Tensor | None = None,
        narrow_inputs: bool = False,
    ) -> Quantized:
        """`values` are bytes from the input `first` on. `scales` and `zeros` are those `needed`."""
        bits, count, skipped = BITS[code], len(self.inputs), self.inputs.start - first
        group, sources, columns = self._plan(bits)
        if columns is None and skipped * bits % 8 == count * bits % 8 == 0:
            values = values[..., skipped * bits // 8 : (skipped + count) * bits // 8]
        else:
            codes = fields(values, bits)[..., skipped : skipped + count]
            if columns is not None:
                codes = codes.index_select(-1, columns.clamp(min=0).to(codes.device))
            values = codes if bits == 8 else paired(codes)
        if zeros is not None and not zeros.is_meta and (zeros == 1 << bits - 1).all():
            zeros = None

        def regrouped(each: Tensor) -> Tensor:
            return (each if sources is None else each[..., sources]).contiguous()

        return Quantized(
            code=code,
            inputs=count,
            group=group,
            values=values.contiguous(),
            scales=regrouped(scales),
            zeros=None if zeros is None else regrouped(zeros),
            factors=factors,
            columns=columns,
            narrow_inputs=narrow_inputs,
        )

    def _plan(self, bits: int) -> tuple[int, Tensor | None, Tensor | None]:
        """The new groups' size, the old group of each unless that is itself, and `columns`."""
        start, stop, needed = self.inputs.start, self.inputs.stop, self.needed
        if self.scattered is not None:
            return _padded(self.scattered, bits)
        if needed.stop - needed.start == 1:
            return -(-(stop - start) // GROUP_UNIT) * GROUP_UNIT, None, None
        old = torch.arange(start, stop, device="cpu") // self.size - needed.start
        if (size := math.gcd(self.size, start)) % GROUP_UNIT:
            return _padded(old, bits)
        return size, None if size == self.size else old[::size], None


def _padded(groups: Tensor, bits: int) -> tuple[int, Tensor, Tensor]:
    """Each old group begins a new one. Those have the size that takes the fewest bytes."""
    counts = groups.bincount()

    def pieces(size: int) -> Tensor:
        return (counts + size - 1) // size

    sizes = [GROUP_UNIT << shift for shift in range(7)]
    size = min(sizes, key=lambda size: int(pieces(size).sum()) * (size * bits / 8 + _GROUP_BYTES))
    padding = pieces(size) * size - counts
    ordered, inputs = groups.sort(stable=True)
    places = torch.arange(len(groups), device="cpu") + (padding.cumsum(0) - padding)[ordered]
    columns = torch.full([int(places[-1]) + 1], -1, dtype=torch.int32, device="cpu")
    columns[places] = inputs.int()
    return size, torch.repeat_interleave(pieces(size)), columns
