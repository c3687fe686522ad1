"""Routed experts. Each rank holds a slice of every expert, or with expert parallelism some whole.

Either way every rank has every token and routes it alike, so only the sum travels. Slices keep the
work even whatever the routing; whole experts make for wider products.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvmesh.cluster.cache.layout import split
from kvmesh.worker.distributed.topology import Topology
from kvmesh.worker.kernels.batch import Batch
from kvmesh.worker.kernels.interface import Activation, Among, RouteOp, SlotStore
from kvmesh.worker.models.layers.block import Norm, Run
from kvmesh.worker.models.layers.feedforward import MLP
from kvmesh.worker.models.weight import Mixture, Weight
from kvmesh.worker.models.weight_slicer import ALL, WeightSlicer, span

_BEST = RouteOp(1, normalize=True)  # the expert with the largest logit, and a share of 1
_NUMBERED = re.compile(r"\bexperts\.(\d+)\.")


@dataclass(frozen=True)
class Experts:
    count: int
    inner: int
    routing: RouteOp
    activation: Activation = "silu"
    router: str = "gate"
    routing_bias: str | None = None  # the tensor for `RouteOp.bias`
    precise_router: bool = False  # its logits are float32, whatever the activations are
    scales_input: bool = False  # a token's one share multiplies its expert's input, not the result
    norms: tuple[Norm, Norm] | None = None  # of the router's input, and of the experts'
    gains: str | None = None  # a tensor that scales each expert's result
    bias: bool = False  # the router and all projections have one
    # Of the tensors that hold all experts:
    transposed: bool = False  # they are [E, in, out]
    interleaved: bool = False  # the gate's outputs alternate with the others
    shared: MLP | None = None  # sees every token
    shared_gate: str | None = None  # a projection whose sigmoid scales the shared result
    name: str = "mlp"

    def __post_init__(self) -> None:
        op = self.routing
        if self.scales_input and op.top_k > 1:
            raise ValueError(f"num_experts_per_tok must be 1 in this family, not {op.top_k}")
        group, uneven = divmod(self.count, op.groups)
        grouped = op.kept_groups < op.groups
        if uneven or op.top_k > min(op.kept_groups, op.groups) * group:
            raise ValueError(
                f"cannot choose {op.top_k} of {self.count} experts from "
                f"{op.kept_groups} of {op.groups} equal groups"
            )
        if grouped and group < op.group_top:
            raise ValueError(f"a group needs at least {op.group_top} experts, not {group}")

    @property
    def max_ranks(self) -> int:
        return min(self.inner, self.shared.inner) if self.shared else self.inner

    def held(self, topology: Topology) -> range:
        """Those that a rank has any of. A drafter with fewer experts than ranks slices them."""
        ranks = topology.expert
        whole = self.count >= ranks.size
        return split(self.count, ranks.rank, ranks.size) if whole else range(self.count)

    def leaves_to_others(self, topology: Topology, name: str) -> bool:
        """Whether it is a tensor of an expert that only other ranks read."""
        if (found := _NUMBERED.search(name)) is None:
            return False
        return int(found[1]) < self.count and int(found[1]) not in self.held(topology)

    def load(self, shard: WeightSlicer) -> Run:
        kernels, op, scales_input = shard.kernels, self.routing, self.scales_input
        if self.routing_bias:
            op = replace(op, bias=shard.floats(self.routing_bias, (self.count,)))
        if self.precise_router:
            router = shard.precise(self.router, self.count)
        else:
            router = shard.fuse(shard.rows(self.router, self.count, bias=self.bias))
        experts = self._load_experts(shard)
        counts = shard.expert_counter(self.count)
        norms = [norm.load(shard, shard.hidden) for norm in self.norms or ()]
        shared = self.shared.load(shard.within(self.shared.name)) if self.shared else None
        shared_gate = shard.fuse(shard.rows(self.shared_gate, 1)) if self.shared_gate else None

        def run(x: Tensor, batch: Batch, stores: Sequence[SlotStore]) -> Tensor:
            seen, x = (norm(x, None) for norm in norms) if norms else (x, x)
            logits = router(seen)
            chosen, shares = kernels.route(logits, op)
            if counts is not None:
                kernels.count_choices(chosen, counts, batch)
            if scales_input:
                routed = experts(kernels.scale(x, shares), *kernels.route(logits, _BEST))
            else:
                routed = experts(x, chosen, shares)
            if shared is None:
                return routed
            common = shared(x, batch, stores)
            if shared_gate is not None:
                common = kernels.gate(common, shared_gate(x), "sigmoid")
            return kernels.add(routed, common)

        return run

    def _load_experts(self, shard: WeightSlicer) -> Mixture:
        """Checkpoints hold either two tensors for all experts, or three for each."""
        stacks, held = shard.within("experts"), self.held(shard.topology)
        among = Among(held.start, self.count) if len(held) < self.count else None
        together = stacks.has("gate_up_proj")
        down_name = "down_proj" if together else "0.down_proj.weight"
        own = slice(0, self.inner) if among else stacks.share(self.inner, down_name)
        gate, up, down = (self._together if together else self._apart)(stacks, held, own)
        if self.gains:
            name = shard.prefix + self.gains
            gains = shard.weights.read(name, (self.count,), (span(held),), torch.float32)
            down = down.scaled(gains)
        if shard.topology.tensor.rank and not among:  # slices are summed, so only one has the bias
            down = replace(down, bias=None)
        return gate.experts(shard.kernels, up, down, self.activation, among)

    def _together(self, shard: WeightSlicer, held: range, own: slice) -> tuple[Weight, ...]:
        """`own` is this rank's part of the inner dimension."""
        inner, hidden, stack = self.inner, shard.hidden, span(held)

        def read(name: str, outputs: int, inputs: int, rows: slice, columns: slice = ALL) -> Weight:
            shape = self.count, outputs, inputs
            weight = shard.matrix(name, shape, stack, rows, columns, transposed=self.transposed)
            return self._biased(weight, shard, f"{name}_bias", shape[:2], stack, rows)

        if self.interleaved:
            both = read("gate_up_proj", 2 * inner, hidden, slice(2 * own.start, 2 * own.stop))
            gate, up = (both.pick(torch.arange(first, both.outputs, 2)) for first in (0, 1))
        else:
            gate, up = (
                read("gate_up_proj", 2 * inner, hidden, rows)
                for rows in (own, slice(inner + own.start, inner + own.stop))
            )
        return gate, up, read("down_proj", hidden, inner, ALL, own)

    def _apart(self, shard: WeightSlicer, held: range, own: slice) -> tuple[Weight, ...]:
        inner, hidden = self.inner, shard.hidden

        def read(name: str, shape: tuple[int, int], rows: slice, columns: slice) -> Weight:
            weight = shard.matrix(f"{name}.weight", shape, rows, columns)
            return self._biased(weight, shard, f"{name}.bias", shape[:1], rows)

        def stacked(name: str, shape: tuple[int, int], *part: slice) -> Weight:
            return Weight.stack([read(f"{n}.{name}", shape, *part) for n in held])

        gate, up = (stacked(name, (inner, hidden), own, ALL) for name in ("gate_proj", "up_proj"))
        return gate, up, stacked("down_proj", (hidden, inner), ALL, own)

    def _biased(
        self, weight: Weight, shard: WeightSlicer, name: str, shape: tuple[int, ...], *part: slice
    ) -> Weight:
        if not self.bias:
            return weight
        bias = shard.weights.read(shard.prefix + name, shape, part, torch.float32)
        return replace(weight, bias=bias)
