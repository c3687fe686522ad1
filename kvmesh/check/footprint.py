"""What a rank holds of a model, found by loading it as meta tensors, which have no values.

Of layers that are alike in the config and in the headers, only the first two are loaded.
"""

import gc
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from types import FunctionType, ModuleType

import torch
from msgspec import structs
from torch import Tensor

from kvmesh.cluster.cache.format import CacheFormat
from kvmesh.cluster.cache.layout import CacheLayout, Lane
from kvmesh.cluster.config.group import GroupSettings
from kvmesh.cluster.model_files.draft_files import naming_draft
from kvmesh.cluster.model_files.headers import TensorHeader
from kvmesh.worker.cache.sizing import SlotCells
from kvmesh.worker.distributed.collectives import SingleRank
from kvmesh.worker.distributed.topology import Topology
from kvmesh.worker.kernels.interface import Packed
from kvmesh.worker.kernels.quantized import Matrix
from kvmesh.worker.kernels.reference import TorchKernels
from kvmesh.worker.models.decoder import Decoder
from kvmesh.worker.models.drafted import Drafted
from kvmesh.worker.models.interface import Model
from kvmesh.worker.models.layers import Experts
from kvmesh.worker.models.layers.head import Head
from kvmesh.worker.models.loader import ModelSpec, build_model
from kvmesh.worker.models.stages import bodies_of
from kvmesh.worker.models.weight_sources import CheckpointWeights
from kvmesh.worker.quant.stored import Headers
from kvmesh.worker.sampling.batch import sampling_bytes
from kvmesh.worker.transfer.tiers.device import slot_cells

_IN_LAYER = re.compile(r"layers\.(\d+)\.(.*)")
_Tensors = dict[str, tuple[str, tuple[int, ...]]]


@dataclass(frozen=True)
class Footprint:
    """Of the rank that has the most: of weights, and of each lane."""

    weights: int  # bytes, with the rope tables
    lanes: tuple[Lane, ...]
    cells: list[SlotCells]
    token_bytes: int  # of the activations that one token of a step has at once
    logit_columns: int
    itemsize: int

    def step_bytes(self, tokens: int, rows: int) -> int:
        """An estimate of what a rank on a GPU measures."""
        logits = rows * self.logit_columns * self.itemsize
        return tokens * self.token_bytes + logits + sampling_bytes(rows, self.logit_columns)


class Outline:
    """A checkpoint without its values. `headers` is None for random weights."""

    def __init__(self, spec: ModelSpec, headers: Mapping[str, TensorHeader] | None) -> None:
        self._spec, self._random = spec, headers is None
        family, count = spec.family, spec.family.num_hidden_layers
        usual_name = CheckpointWeights(Headers({}), count, family.renames).usual_name
        self._outside: _Tensors = {}
        self._inside: list[_Tensors] = [{} for _ in range(count)]
        forms: list[set[object]] = [set() for _ in range(count)]
        for name, header in (headers or {}).items():
            if found := _IN_LAYER.match(usual_name(name) or ""):
                self._inside[int(found[1])][name] = header.dtype, header.shape
                forms[int(found[1])].add((found[2], header.dtype, header.shape))
            else:
                self._outside[name] = header.dtype, header.shape
        described = list(zip(family.layers(), forms, strict=True))
        self._alike: dict[int, list[int]] = {}  # by the first of them
        for layer, each in enumerate(described):
            self._alike.setdefault(described.index(each), []).append(layer)

    def footprint(
        self,
        config: GroupSettings,
        head: Head | None = None,
        draft: "tuple[Outline, GroupSettings] | None" = None,
        cuts: tuple[int, ...] = (),
    ) -> Footprint:
        """Raises `StartupError`, as a rank would, for tensors that do not fit the config."""
        whole, drafter = self._weigh(config, head, None), 0
        if draft is not None:
            target = self._load(config, _MetaKernels(self._spec.dtype), [*self._alike])
            assert isinstance(target, Decoder)
            with naming_draft():
                other = draft[0]._weigh(draft[1], None, target)
            drafter = other.weights
            whole = replace(
                whole,
                weights=whole.weights + drafter,
                lanes=whole.lanes + other.lanes,
                cells=whole.cells + other.cells,
                token_bytes=max(whole.token_bytes, other.token_bytes),
            )
        if not cuts:
            return whole
        stages = [range(*ends) for ends in pairwise((0, *cuts, len(self._inside)))]
        weights = [self._weights(config, layers, head, None) for layers in stages]
        weights[-1] += drafter
        layout = CacheLayout(CacheFormat("", config.block_size), whole.lanes, len(stages), cuts)
        cells = []
        for lane, (number, size) in enumerate(whole.cells):
            most = max(len(layout.layers_of(lane, stage)) for stage in range(len(stages)))
            cells.append(SlotCells(number // len(whole.lanes[lane].layers) * most, size))
        return replace(whole, weights=max(weights), cells=cells)

    def _weights(
        self, config: GroupSettings, stage: range, head: Head | None, target: Decoder | None
    ) -> int:
        kernels = _MetaKernels(self._spec.dtype)
        kinds = [own for alike in self._alike.values() if (own := [n for n in alike if n in stage])]
        firsts = sorted(layers[0] for layers in kinds)
        weights = _held_bytes(self._load(config, kernels, firsts, head, target, stage))
        for layers in kinds:
            if len(layers) > 1:
                one, two = (
                    _held_bytes(self._load(config, kernels, layers[:n], None, target))
                    for n in (1, 2)
                )
                weights += (two - one) * (len(layers) - 1)
        return weights

    def _weigh(self, config: GroupSettings, head: Head | None, target: Decoder | None) -> Footprint:
        spec, kernels = self._spec, _MetaKernels(self._spec.dtype)
        model = self._load(config, kernels, [*self._alike], head, target)
        weights = self._weights(config, range(len(self._inside)), head, target)

        kv_type = None if config.kv_cache_dtype == "auto" else config.kv_cache_dtype
        form = CacheFormat("", config.block_size, kv_type=kv_type)
        layout = CacheLayout(form, model.lanes, config.tensor_parallel_size)
        lanes, cells, offset = [], [], target.layer_count if target else 0
        for lane, slot in zip(model.lanes, slot_cells(model, kernels, layout), strict=True):
            kinds = (self._alike.get(first - offset, [first]) for first in lane.layers)
            layers = sorted(offset + layer for alike in kinds for layer in alike)
            lanes.append(structs.replace(lane, layers=tuple(layers)))
            cells.append(SlotCells(slot.number // len(lane.layers) * len(layers), slot.size))

        bodies = bodies_of(spec.family)
        chosen = max(
            (body.routing.top_k for body in bodies if isinstance(body, Experts)), default=0
        )
        columns, hidden, size = len(model.vocab_range), model.hidden_size, spec.dtype.itemsize
        widths = [
            chosen * (shape[1] + hidden) if len(shape) == 3 else shape[0]
            for shape in kernels.shapes
            if shape[:-1] != (columns,)  # a row for each token of the vocabulary: a table
        ]
        token_bytes = (4 * hidden + 2 * max(widths)) * size
        return Footprint(weights, tuple(lanes), cells, token_bytes, columns, size)

    def _load(
        self,
        config: GroupSettings,
        kernels: TorchKernels,
        layers: Sequence[int],
        head: Head | None = None,
        target: Decoder | None = None,
        stage: range | None = None,
    ) -> Model:
        """With a `target`, only the draft model."""
        tensors = {name: each for n in layers for name, each in self._inside[n].items()}
        stored = None if self._random else Headers(self._outside | tensors)
        ranks = SingleRank()
        ranks.size = config.tensor_parallel_size
        count, expert = len(self._inside), ranks if config.enable_expert_parallel else SingleRank()
        stage = stage or range(count)
        topology = _SomeLayers(count, ranks, expert=expert, chosen=tuple(layers), stage=stage)
        model = build_model(
            config, self._spec, stored, kernels, topology, lambda *_: None, head, target
        )
        if target is None:
            return model
        assert isinstance(model, Drafted) and isinstance(model.drafter, Decoder)
        return model.drafter


@dataclass(frozen=True)
class _SomeLayers(Topology):
    chosen: tuple[int, ...] = ()
    stage: range = range(0)  # the layers that they stand for

    @property
    def embeds(self) -> bool:
        return not self.stage.start

    @property
    def predicts(self) -> bool:
        return self.stage.stop == self.model_layers

    @property
    def all_layers(self) -> Sequence[int]:
        return self.chosen


class _MetaKernels(TorchKernels):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(torch.device("meta"), dtype)
        self.shapes: set[tuple[int, ...]] = set()  # of the matrices

    def pack(self, weight: Matrix, bias: Tensor | None = None) -> Packed:
        self.shapes.add(tuple(weight.shape))
        return super().pack(weight, bias)


def _held_bytes(model: Model) -> int:
    """Of all tensors that it keeps alive. Its layers are closures."""
    seen: dict[int, object] = {}
    waiting: list[object] = [model]
    while waiting:
        each = waiting.pop()
        if id(each) in seen or isinstance(each, type | ModuleType):
            continue
        seen[id(each)] = each
        if isinstance(each, Tensor):
            waiting.append(each.untyped_storage())
        elif isinstance(each, FunctionType):
            waiting += [*(each.__closure__ or ()), each.__defaults__]
        else:
            waiting += gc.get_referents(each)
    return sum(each.nbytes() for each in seen.values() if isinstance(each, torch.UntypedStorage))
