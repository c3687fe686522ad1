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
from kvmesh.worker.models.adapter_bank import Origin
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
    origin: Origin | None = None  # if adapters may add to its product

    @property
    def outputs(self) -> int:
        return self.matrix.shape[-2]

    def widened(self) -> Tensor:
        return widened(self.matrix)

    def pick(self, outputs: Tensor | slice) -> "Weight":
        whole = self.matrix
        matrix = whole[..., outputs, :] if isinstance(whole, Tensor) else whole.pick(outputs)
        bias = None if self.bias is None else self.bias[..., outputs]
        return Weight(matrix, bias, self.origin and self.origin.pick(outputs))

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
        return adapted(lambda x: kernels.linear(x, packed), [self.origin])

    def activated(self, kernels: Kernels, activation: Activation) -> Linear:
        """x -> activation(self(x))"""
        if self.origin is not None:  # an adapter adds to the product before its activation
            product, one = self.linear(kernels), torch.ones(self.outputs, device=kernels.device)
            ones = one.to(kernels.activation_dtype)
            return lambda x: kernels.gate(ones.expand(len(x), -1), product(x), activation)
        packed = kernels.pack(self.matrix, self.bias)
        return lambda x: kernels.activated_linear(x, packed, activation)

    def table(self, kernels: Kernels, head: Origin | None = None) -> Table:
        """`head` is what adapters know its product as."""
        packed = kernels.pack(self.matrix)
        return Table(
            lambda ids, first: kernels.embed(ids, packed, first),
            adapted(lambda x: kernels.linear(x, packed), [head]),
        )

    def gated(self, kernels: Kernels, up: "Weight", activation: Activation) -> Linear:
        """x -> activation(self(x)) * up(x)"""
        if self.origin is not None:
            both = fused(kernels, [self, up])
            return lambda x: kernels.gated(both(x), activation)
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

    def side_by_side(x: Tensor) -> Tensor:
        return reduce(lambda a, b: kernels.concat(a, b, 1), (each(x) for each in products))

    product = products[0] if len(products) == 1 else side_by_side
    return adapted(product, [part.origin for part in parts])


def adapted(product: Linear, origins: Sequence[Origin | None], by_head: bool = False) -> Linear:
    """With what the step's adapters add, if the model takes any; see `AdapterBank.adapted`."""
    known = [origin for origin in origins if origin is not None]
    return known[0].bank.adapted(product, known, by_head) if known else product


def _joined_bias(parts: Sequence[Weight]) -> Tensor | None:
    if (some := next((part.bias for part in parts if part.bias is not None), None)) is None:
        return None
    each = [some.new_zeros(w.matrix.shape[:-1]) if w.bias is None else w.bias for w in parts]
    return torch.cat(each, -1)
