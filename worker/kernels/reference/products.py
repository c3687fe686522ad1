"""Products by a matrix with its bias. A quantised one is widened anew, a slab at a time."""

from typing import NamedTuple, Protocol, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kvmesh.worker.uploads import upload

WIDENED_AT_ONCE = 2**25  # weights
_MOST_GROUPS = 1023  # of one grouped product on a GPU


class Codes(Protocol):
    """A quantised matrix or stack, in any layout. Its methods are those of `Quantized`."""

    @property
    def shape(self) -> torch.Size: ...

    def __getitem__(self, place: int | Tensor) -> Self: ...

    def pick(self, outputs: Tensor | slice) -> Self: ...

    def widened(self) -> Tensor: ...


class Affine(NamedTuple):
    weight: Tensor | Codes  # [..., out, in]
    bias: Tensor | None = None  # [..., out]


def linear(x: Tensor, affine: Affine) -> Tensor:
    weight, bias = affine
    if isinstance(weight, Tensor):
        return F.linear(x, weight, bias)
    (outputs, inputs), out = weight.shape, x.new_empty((len(x), weight.shape[0]))
    size = max(1, WIDENED_AT_ONCE // max(1, inputs))
    for slab in (slice(first, first + size) for first in range(0, outputs, size)):
        own = weight.pick(slab).widened().to(x.dtype)
        out[:, slab] = F.linear(x, own, None if bias is None else bias[slab])
    return out


def grouped_linear(x: Tensor, stack: Affine, picks: Tensor) -> Tensor:
    """Each row by the matrix that sorted `picks` name. The last names none, as torch demands."""
    weight, bias = stack
    count, outputs, inputs = weight.shape
    matrices = torch.arange(count, dtype=picks.dtype, device=x.device)
    ends = torch.searchsorted(picks, matrices, right=True, out_int32=True)
    aligned = inputs > 0 and inputs % 8 == outputs % 8 == 0 and count <= _MOST_GROUPS
    groups = aligned and (x.device.type == "cpu" or x.dtype == torch.bfloat16)
    if groups and isinstance(weight, Tensor):
        out = F.grouped_mm(x, weight.mT, offs=ends)
    else:
        size = max(1, WIDENED_AT_ONCE // (outputs * inputs)) if groups else 1
        out = _by_runs(x, weight, ends, size)
    return out if bias is None else out.add_(bias[picks.clamp(max=count - 1)])


def _by_runs(x: Tensor, stack: Tensor | Codes, ends: Tensor, size: int) -> Tensor:
    """Over the matrices that have any rows, `size` at a time. It waits for the device."""
    out, bounds = x.new_empty((len(x), stack.shape[1])), [0, *ends.tolist()]
    used = np.diff(bounds).nonzero()[0].tolist()
    for run in (used[n : n + size] for n in range(0, len(used), size)):
        first, end = bounds[run[0]], bounds[run[-1] + 1]
        if len(run) == 1 or isinstance(stack, Tensor):
            out[first:end] = linear(x[first:end], Affine(stack[run[0]]))
            continue
        places = upload(run, np.int64, x.device)
        some = stack[places].widened().to(x.dtype).contiguous()
        out[first:end] = F.grouped_mm(x[first : end + 1], some.mT, offs=ends[places] - first)[:-1]
    return out


def embed(ids: Tensor, table: Tensor | Codes, first: int) -> Tensor:
    rows = ids - first
    held = rows.clamp(0, table.shape[0] - 1)
    found = table[held] if isinstance(table, Tensor) else table.pick(held).widened()
    return torch.where((rows == held)[:, None], found, 0)
