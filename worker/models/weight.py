"""A weight as it loads, and the kernel calls that it turns into.

Layers cut and join weights, and then call the functions that those become. They never look at the
values, so no layer knows whether a weight is quantised.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from kvmesh.worker.kernels.interface import Activation, Among, Kernels
from kvmesh.worker.kernels.quantized import Matrix, alike, joined, stacked, widened
from kvmesh.worker.quant.uniform import joinable, uniform

# These make only kernel calls, so that a back end can record and replay them.
Linear = Callable[[Tensor], Tensor]
Mixture = Callable[[Tensor, Tensor, Tensor], Tensor]  # hidden states, chosen experts, their shares


class Table(NamedTuple):
    """Embeddings, which are held once even if they are the output head too."""

    embed: Callable[[Tensor, int], Tensor]  # token ids, and the id of its first row
    linear: Linear


@dataclass(frozen=True, eq=False)
class Weight:
    """A rank's part of an [out, in] matrix, or of an [E, out, in] stack, on the CPU."""

    matrix: Matrix
    bias: Tensor | None = None  # [..., out] float32

    @property
    def outputs(self) -> int:
        return self.matrix.shape[-2]

    def widened(self) -> Tensor:
        return widened(self.matrix)

    def pick(self, outputs: Tensor | slice) -> "Weight":
        whole = self.matrix
        matrix = whole[..., outputs, :] if isinstance(whole, Tensor) else whole.pick(outputs)
        return Weight(matrix, None if self.bias is None else self.bias[..., outputs])

    def scaled(self, gains: Tensor) -> "Weight":
        """Each matrix of a stack without a bias, times its own gain. This one is used up."""
        whole, by_row = self.matrix, gains[:, None].expand(self.matrix.shape[:-1])
        if isinstance(whole, Tensor):
            return Weight(whole.mul_(by_row[..., None]))
        factors = by_row.contiguous() if whole.factors is None else whole.factors * by_row
        return Weight(replace(whole, factors=factors))

    @staticmethod
    def stack(experts: Sequence["Weight"]) -> "Weight":
        biases = [each.bias for each in experts if each.bias is not None]
        bias = torch.stack(biases) if biases else None
        return Weight(stacked(uniform([each.matrix for each in experts])), bias)

    def linear(self, kernels: Kernels) -> Linear:
        packed = kernels.pack(self.matrix, self.bias)
        return lambda x: kernels.linear(x, packed)

    def activated(self, kernels: Kernels, activation: Activation) -> Linear:
        """x -> activation(self(x))"""
        packed = kernels.pack(self.matrix, self.bias)
        return lambda x: kernels.activated_linear(x, packed, activation)

    def table(self, kernels: Kernels) -> Table:
        packed = kernels.pack(self.matrix)
        return Table(
            lambda ids, first: kernels.embed(ids, packed, first),
            lambda x: kernels.linear(x, packed),
        )

    def gated(self, kernels: Kernels, up: "Weight", activation: Activation) -> Linear:
        """x -> activation(self(x)) * up(x)"""
        if not alike(self.matrix, up.matrix):
            gates, values = self.linear(kernels), up.linear(kernels)
            return lambda x: kernels.gate(values(x), gates(x), activation)
        packed = kernels.pack_gated(self.matrix, up.matrix, _joined_bias([self, up]))
        return lambda x: kernels.gated_linear(x, packed, activation)

    def experts(
        self,
        kernels: Kernels,
        up: "Weight",
        down: "Weight",
        activation: Activation,
        among: Among | None,
    ) -> Mixture:
        """Three stacks, of which this is the gates'."""
        biases = _joined_bias([self, up]), down.bias
        gates, ups = joinable(self.matrix, up.matrix)
        packed = kernels.pack_experts(gates, ups, down.matrix, *biases)
        return lambda x, chosen, shares: kernels.experts(
            x, packed, chosen, shares, activation, among
        )


def fused(kernels: Kernels, parts: Sequence[Weight]) -> Linear:
    """Projections of one input, with their outputs side by side, in as few products as can be."""
    runs: list[list[Weight]] = []
    for part in parts:
        if runs and alike(runs[-1][0].matrix, part.matrix):
            runs[-1].append(part)
        else:
            runs.append([part])
    products = [
        Weight(joined([part.matrix for part in run]), _joined_bias(run)).linear(kernels)
        for run in runs
    ]
    if len(products) == 1:
        return products[0]
    return lambda x: reduce(lambda a, b: kernels.concat(a, b, 1), (each(x) for each in products))


def _joined_bias(parts: Sequence[Weight]) -> Tensor | None:
    if (some := next((part.bias for part in parts if part.bias is not None), None)) is None:
        return None
    each = [some.new_zeros(w.matrix.shape[:-1]) if w.bias is None else w.bias for w in parts]
    return torch.cat(each, -1)
