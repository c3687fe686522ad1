"""Layers and a final norm over a residual stream, and the lanes that hold their caches."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from msgspec import structs
from torch import Tensor

from kvmesh.cluster.cache.layout import Lane, LaneKind
from kvmesh.worker.kernels.batch import Batch
from kvmesh.worker.kernels.interface import SlotStore, Storage
from kvmesh.worker.models.layers.block import CachedBody, Norm, Normalize, Residual, Run
from kvmesh.worker.models.weight import Linear
from kvmesh.worker.models.weight_slicer import WeightSlicer


class _Step(NamedTuple):
    body: Run
    rescale: Linear | None
    following: Normalize | None  # the next block's norm, which can add to the residual as well


class Stack:
    def __init__(
        self,
        shard: WeightSlicer,
        layers: Mapping[int, Sequence[Residual]],
        scopes: Iterable[tuple[int, str]],
        final_norm: Norm | None,
        first_lane: int = 0,
    ) -> None:
        """`layers` are the whole model's, by global number.

        `scopes` are those that this rank holds, each with how the names of its tensors begin.
        """
        self._adapters = shard.adapters
        self._kernels, self._ranks = shard.kernels, shard.topology.tensor
        self.lanes, self._lane_bodies = _plan_lanes(layers)
        lanes = {index: lane for lane, rule in enumerate(self.lanes) for index in rule.layers}
        self._held = [0] * len(self.lanes)  # layers of each lane

        norms, bodies, cached = [], [], []
        for index, name in scopes:
            scope = replace(shard.within(name), global_layer=index)
            if (lane := lanes.get(index)) is not None:
                scope = replace(scope, lane=first_lane + lane, layer=self._held[lane])
                self._held[lane] += 1
            for block in layers[index]:
                norms.append(block.load_before(scope))
                bodies.append((block.load_body(scope), block.load_rescale(scope)))
                cached.append(block.every_token or isinstance(block.body, CachedBody))
        norms.append(final_norm.load(shard, shard.hidden) if final_norm else None)
        self._first_norm = norms[0]
        self._steps = [_Step(*body, norm) for body, norm in zip(bodies, norms[1:], strict=True)]
        self._cached_steps = max((n for n, each in enumerate(cached, 1) if each), default=0)
        self._last = final_norm is not None

    def new_store(self, lane: int, slots: int, block_size: int, storage: Storage) -> SlotStore:
        """For one of its own `lanes`, counted from 0, of which it holds some layers."""
        rule, body = self.lanes[lane], self._lane_bodies[lane]
        heads = len(rule.head_range(self._ranks.rank, self._ranks.size))
        return body.new_store(self._kernels, self._held[lane], heads, slots, block_size, storage)

    def __call__(self, residual: Tensor, batch: Batch, stores: Sequence[SlotStore]) -> Tensor:
        """[T, hidden], which it overwrites -> [outputs, hidden]; with no final norm, all T rows."""
        x = self._first_norm(residual, None) if self._first_norm else residual
        x, residual = self._through(self._steps[: self._cached_steps], x, residual, batch, stores)
        # From here on nothing is cached, and no token sees another.
        if self._last and batch.outputs is not None:
            x, residual = x[batch.outputs], residual[batch.outputs]
            if not len(x):
                return x
            if self._adapters is not None:
                self._adapters.narrow(batch.outputs)
        return self._through(self._steps[self._cached_steps :], x, residual, batch, stores)[0]

    def _through(
        self,
        steps: Sequence[_Step],
        x: Tensor,
        residual: Tensor,
        batch: Batch,
        stores: Sequence[SlotStore],
    ) -> tuple[Tensor, Tensor]:
        for body, rescale, following in steps:
            x = body(x, batch, stores)
            if following and not rescale:
                x = following(x, residual)
            else:
                residual = self._kernels.add(residual, x)
                residual = rescale(residual) if rescale else residual
                x = following(residual, None) if following else residual
        return x, residual


def _plan_lanes(
    layers: Mapping[int, Sequence[Residual]],
) -> tuple[tuple[Lane, ...], list[CachedBody]]:
    """Group the layers by cache rule: the lanes, and a body of each to make its store."""
    members: dict[Lane, dict[int, CachedBody]] = {}
    for index, blocks in layers.items():
        bodies = [block.body for block in blocks if isinstance(block.body, CachedBody)]
        assert len(bodies) <= 1
        for body in bodies:
            members.setdefault(body.lane, {})[index] = body
    rules = sorted(members, key=lambda rule: (rule.kind is LaneKind.STATE, rule.window))
    lanes = tuple(structs.replace(rule, layers=tuple(members[rule])) for rule in rules)
    return lanes, [next(iter(members[rule].values())) for rule in rules]
