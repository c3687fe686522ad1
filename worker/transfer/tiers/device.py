"""A rank's cache memory on its device: its own heads of its stage's layers."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import cast

import numpy as np
import torch
from torch import Tensor

from kvmesh.cluster.cache.identity import CacheRankIdentity
from kvmesh.cluster.cache.layout import CacheLayout
from kvmesh.worker.cache.sizing import PoolSize, SlotCells, page_bytes
from kvmesh.worker.cache.work import Copy, Remap
from kvmesh.worker.kernels.arena import Arena, Cells, PartShape
from kvmesh.worker.kernels.interface import HostBlocks, Kernels, SlotStore, Storage
from kvmesh.worker.kernels.kv_types import KV_TYPES
from kvmesh.worker.models.interface import Model
from kvmesh.worker.transfer.tiers.shard import Place
from kvmesh.worker.uploads import upload

_COPY_BYTES = 2**28  # a copy goes through memory of its own, and recurrent states are large


@dataclass(frozen=True)
class HiddenStore:
    """Last hidden states, from which a repeated prompt's first logits are made."""

    rows: Tensor  # [slots, hidden]

    def read(self, slots: Tensor) -> list[Tensor]:
        return [self.rows[slots].unsqueeze(1).float()]  # back ends differ in the type they keep

    def write(self, slots: Tensor, parts: Sequence[Tensor]) -> None:
        self.rows[slots] = parts[0].squeeze(1).to(self.rows.dtype)

    def copy(self, sources: Tensor, targets: Tensor) -> None:
        self.rows[targets] = self.rows[sources]


class AbsentStore:
    """Stands for a lane that lies wholly in other stages. Its slots have no bytes here."""

    def read(self, slots: Tensor) -> list[Tensor]:
        return []

    def write(self, slots: Tensor, parts: Sequence[Tensor]) -> None:
        raise LookupError("this stage has no layer of that lane")

    def copy(self, sources: Tensor, targets: Tensor) -> None:
        pass


def slot_cells(
    model: Model, kernels: Kernels, layout: CacheLayout, stage: int = 0
) -> list[SlotCells]:
    """What this rank's slots are made of, in each of the model's lanes."""
    found = []

    def allot(cells: int, size: int) -> Cells:
        found.append(SlotCells(cells, size))
        return Cells.of(kernels.new_bytes(cells * size), cells, size)

    for lane in range(len(model.lanes)):
        if layout.has_lane(lane, stage):
            model.new_store(lane, 1, layout.block_size, Storage(_kv_type(layout), allot))
        else:
            found.append(SlotCells(0, 0))
    return found


def _kv_type(layout: CacheLayout) -> torch.dtype | None:
    return KV_TYPES[layout.format.kv_type] if layout.format.kv_type else None


class DeviceStores:
    def __init__(
        self,
        identity: CacheRankIdentity,
        model: Model,
        kernels: Kernels,
        layout: CacheLayout,
        size: PoolSize,
        broadcast: Callable[[Tensor], None] | None,
    ) -> None:
        """`size` leaves out the scratch slots. `broadcast` is None for a stage of one rank."""
        self.identity = identity
        self.device = kernels.device
        self._broadcast = broadcast
        self._arena = None
        stage = identity.pipeline_rank or 0
        self._held = {lane for lane in range(len(layout.lanes)) if layout.has_lane(lane, stage)}
        if len(size.costs) > 1 and min(self._held, default=len(size.costs)) < len(size.costs):
            page = page_bytes(slot_cells(model, kernels, layout, stage), size.costs)
            self._arena = Arena(kernels.new_bytes, size.pages, page, size.costs)
        self.lanes: list[SlotStore] = []
        for lane, cost in enumerate(size.costs):
            if lane not in self._held:
                self.lanes.append(AbsentStore())
                continue
            allot = partial(self._arena.allot, lane) if self._arena else None
            storage, slots = Storage(_kv_type(layout), allot), 1 + size.pages // cost
            self.lanes.append(model.new_store(lane, slots, layout.block_size, storage))
        has_hidden = len(size.costs) in self._held
        rows = (1 + size.hidden_slots * has_hidden, model.hidden_size)
        self.hidden = HiddenStore(
            torch.empty(rows, dtype=kernels.activation_dtype, device=self.device)
        )
        self.lanes.append(self.hidden if has_hidden else AbsentStore())
        self._last_slots = [*(size.pages // cost for cost in size.costs), size.hidden_slots]
        self._on_host = {n: s for n, s in enumerate(self.lanes) if isinstance(s, HostBlocks)}
        self.form = next((store.form for store in self._on_host.values()), "")
        self.shapes = [
            [PartShape(tuple(part.shape[1:]), part.dtype) for part in self.read(lane, [0])]
            for lane in range(len(self.lanes))
        ]
        self.slot_bytes = [sum(part.nbytes for part in parts) for parts in self.shapes]
        # Padding may hold what an earlier block left there, so only these are shown to peers.
        self._unpadded = {
            lane: store
            for lane, store in self._on_host.items()
            if sum(map(len, store.views([0], slice(None)))) == self.slot_bytes[lane]
        }

    def read(self, lane: int, slots: Sequence[int]) -> list[Tensor]:
        return self.lanes[lane].read(self.index(slots))

    def read_place(
        self, lane: int, slots: Sequence[int], place: Place, into: Sequence[Tensor]
    ) -> None:
        self._check(lane, slots)
        if store := self._on_host.get(lane):
            store.read_heads(slots, place.heads, into, place.layers)
        else:
            for target, part in zip(into, self.read(lane, slots), strict=True):
                target.copy_(part[:, place.heads, place.layers], non_blocking=True)

    def has_views(self, lane: int) -> bool:
        return lane in self._unpadded

    def views(self, lane: int, slots: Sequence[int], place: Place) -> list[memoryview]:
        self._check(lane, slots)
        return self._unpadded[lane].views(slots, place.heads, place.layers)

    def _check(self, lane: int, slots: Sequence[int]) -> None:
        """A peer names them, and on a GPU a wrong one would end the process."""
        if not all(0 < slot <= self._last_slots[lane] for slot in slots):
            raise LookupError("a slot is outside the pool")

    def write(self, lane: int, slots: Sequence[int], parts: Sequence[Tensor]) -> None:
        self.lanes[lane].write(self.index(slots), [part.to(self.device) for part in parts])

    def copy(self, work: Sequence[Copy | Remap]) -> None:
        """As if one after another, in as few calls as that allows."""
        for kind, run in groupby((each for each in work if each.lane in self._held), type):
            if kind is Remap:
                self._remap(cast(list[Remap], list(run)))
            else:
                self._copy(cast(list[Copy], list(run)))

    def _remap(self, remaps: Sequence[Remap]) -> None:
        assert self._arena is not None
        for lane in {remap.lane for remap in remaps}:
            pages = {remap.slot: remap.pages for remap in remaps if remap.lane == lane}
            self._arena.remap(lane, [*pages], [*pages.values()])

    def _copy(self, copies: Sequence[Copy]) -> None:
        batches: dict[int, list[dict[int, int]]] = defaultdict(lambda: [{}])  # target -> source
        for copy in copies:
            batch = batches[copy.lane][-1]
            if copy.source in batch or copy.target in batch or copy.target in batch.values():
                batches[copy.lane].append(batch := {})
            batch[copy.target] = copy.source
        for lane, runs in batches.items():
            for run in runs:
                sources, targets = self.index([*run.values()]), self.index([*run])
                for some in self.runs(lane, len(run), _COPY_BYTES):
                    self.lanes[lane].copy(sources[some], targets[some])

    def spread(self, blocks: Sequence[tuple[int, int]]) -> None:
        """Give a stage's ranks what its first has in these lanes and slots. Collective."""
        if self._broadcast is None:
            return
        for lane in sorted({lane for lane, _ in blocks} & self._held):
            slots = sorted({slot for of, slot in blocks if of == lane})
            for run in self.runs(lane, len(slots)):
                parts = self.read(lane, slots[run])
                for part in parts:
                    self._broadcast(part)
                if self.identity.tensor_parallel_rank:
                    self.write(lane, slots[run], parts)

    def runs(self, lane: int, count: int, most_bytes: int = 2**25) -> list[slice]:
        """Cuts a list of slots into runs whose copies are of a bounded size."""
        step = max(1, most_bytes // self.slot_bytes[lane])
        return [slice(first, first + step) for first in range(0, count, step)]

    def index(self, slots: Sequence[int]) -> Tensor:
        """Unlike indexing with a list, this does not wait for what a GPU has still to run."""
        return upload(slots, np.int64, self.device)
