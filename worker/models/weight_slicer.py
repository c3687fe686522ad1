"""One rank's view of the weights while they load: which part of each is its own."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from kvmesh.worker.distributed.topology import Topology
from kvmesh.worker.kernels.interface import Kernels
from kvmesh.worker.models.adapter_bank import AdapterBank, Origin
from kvmesh.worker.models.rope import Rope
from kvmesh.worker.models.weight import Linear, Weight, adapted, fused
from kvmesh.worker.quant.source import WeightSource

ALL = slice(None)
Value = TypeVar("Value")


def span(units: range, width: int = 1) -> slice:
    """The rows of consecutive units, such as heads, of `width` rows each."""
    return slice(units.start * width, units.stop * width)


@dataclass(frozen=True)
class WeightSlicer:
    """Layers keep nothing of it but `kernels`, so the checkpoint can be let go after the load."""

    weights: WeightSource
    kernels: Kernels
    topology: Topology
    hidden: int
    positions: int  # that the rope tables cover
    kv_calibrated: bool = False  # any KV scales in the checkpoint are for the cache's type
    context: int = 0  # that ropes are tuned for, if not `positions`: a draft's may be shorter
    transposed: bool = False  # `rows` and `output` find their matrices stored as [in, out]
    prefix: str = ""
    # Where the layer being loaded keeps its cache: the lane, and its place among the lane's layers.
    lane: int = -1
    layer: int = -1
    global_layer: int = -1
    expert_counts: dict[int, Tensor] | None = None  # to be filled, if this rank counts
    adapters: AdapterBank | None = None
    _commons: dict[Hashable, Any] = field(default_factory=dict)

    def within(self, name: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.") if name else self

    def common(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """One object for all the layers that ask with this key."""
        if key not in self._commons:
            self._commons[key] = make()
        return self._commons[key]  # type: ignore[no-any-return]

    def expert_counter(self, experts: int) -> Tensor | None:
        """Where the layer being loaded is to count each expert's tokens, if anywhere."""
        if self.expert_counts is None:
            return None
        counts = torch.zeros(experts, dtype=torch.int64, device=self.kernels.device)
        self.expert_counts[self.global_layer] = counts
        return counts

    def has(self, name: str) -> bool:
        return self.weights.has(self.prefix + name)

    def share(self, width: int, name: str) -> slice:
        """This rank's part of the `width` inputs of a matrix, in whole groups if there are enough.

        It is a multiple of 8 as well, if that stays nearly even.
        """
        unit = self.weights.unit(self.prefix + name)
        if width < unit * self.topology.tensor.size:
            unit = 1
        wide = math.lcm(unit, 8)
        if width % wide == 0 and width >= 8 * wide * self.topology.tensor.size:
            unit = wide
        own = span(self.topology.share(-(-width // unit)), unit)
        return slice(min(own.start, width), min(own.stop, width))

    def matrix(
        self, name: str, shape: tuple[int, ...], *part: slice, transposed: bool = False
    ) -> Weight:
        """See `WeightSource.matrix`."""
        dtype = self.kernels.dtype
        return Weight(self.weights.matrix(self.prefix + name, shape, part, dtype, transposed))

    def floats(self, name: str, shape: tuple[int, ...], *part: slice) -> Tensor:
        """On the device in float32, ready to be used."""
        values = self.weights.read(self.prefix + name, shape, part, torch.float32)
        return values.to(self.kernels.device)

    def rows(
        self, name: str, outputs: int, part: slice = ALL, bias: bool = False, inputs: int = 0
    ) -> Weight:
        """Part of the outputs of a projection, from the hidden state unless `inputs` is given."""
        shape = (outputs, inputs or self.hidden)
        weight = self.matrix(f"{name}.weight", shape, part, transposed=self.transposed)
        offset = self._bias(name, outputs, part) if bias else None
        return Weight(weight.matrix, offset, self.origin(name, shape, part))

    def origin(
        self, name: str, shape: tuple[int, int], rows: slice = ALL, columns: slice = ALL
    ) -> Origin | None:
        """None unless the model takes adapters."""
        if self.adapters is None:
            return None
        own = range(shape[0])[rows], range(shape[1])[columns]
        return Origin(self.adapters, f"{self.prefix}{name}.weight", shape, *own)

    def fuse(self, *parts: Weight) -> Linear:
        """Projections of one input as one product, with their outputs side by side."""
        return fused(self.kernels, parts)

    def output(self, name: str, inputs: int, part: slice, bias: bool = False) -> Linear:
        """A projection back to the hidden state. Ranks sum their results, so one adds the bias."""
        shape = (self.hidden, inputs)
        weight = self.matrix(f"{name}.weight", shape, ALL, part, transposed=self.transposed)
        offset = self._bias(name, self.hidden, ALL) if bias else None
        first = self.topology.tensor.rank == 0
        origin = self.origin(name, shape, ALL, part)
        return Weight(weight.matrix, offset if first else None, origin).linear(self.kernels)

    def precise(self, name: str, outputs: int) -> Linear:
        """A small projection whose results are never rounded below float32."""
        kernels = self.kernels
        packed = kernels.pack_precise(self.floats(f"{name}.weight", (outputs, self.hidden)))
        origin = self.origin(name, (outputs, self.hidden))
        return adapted(lambda x: kernels.precise_linear(x, packed), [origin])

    def rope(self, rope: Rope, head_dim: int, rows: int = 0) -> Tensor:
        """One table for all the layers that rotate alike. `rows`, if given, are all they read."""
        context, rows = self.context or self.positions, min(self.positions, rows or self.positions)
        return self.common(
            (rope, head_dim, rows),
            lambda: rope.table(head_dim, context, rows).to(self.kernels.device),
        )

    def times(self, factor: Tensor | float) -> Linear:
        """Multiplies by one number."""
        kernels = self.kernels
        held = torch.as_tensor(factor, dtype=torch.float32, device=kernels.device)
        return lambda x: kernels.scale(x, held.expand(len(x), 1))

    def _bias(self, name: str, outputs: int, part: slice) -> Tensor:
        return self.weights.read(f"{self.prefix}{name}.bias", (outputs,), (part,), torch.float32)
