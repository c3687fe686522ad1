"""Loads one rank's shard of the model, and sizes and allocates its cache. It is collective."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from hashlib import sha256

import torch

from kvmesh.cluster.cache.format import CacheFormat
from kvmesh.cluster.cache.layout import HIDDEN_LANE, CacheLayout
from kvmesh.cluster.config.group import GroupSettings
from kvmesh.cluster.config.speculative import Method
from kvmesh.cluster.errors import StartupError
from kvmesh.cluster.model_files.checkpoint import fetch_weights
from kvmesh.cluster.model_files.draft_files import naming_draft
from kvmesh.cluster.model_files.watched import ModelFiles
from kvmesh.worker.cache.meter import WarmUp
from kvmesh.worker.cache.sizing import PoolShape, PoolSize, SlotCells, page_bytes, slot_costs
from kvmesh.worker.distributed.axes import Axes
from kvmesh.worker.distributed.collectives import Collectives, SingleRank
from kvmesh.worker.distributed.placement import RankPlacement
from kvmesh.worker.distributed.topology import Topology
from kvmesh.worker.executor.adapters import AdapterRows
from kvmesh.worker.executor.batching import BatchBuilder
from kvmesh.worker.executor.stages import stage_forward
from kvmesh.worker.kernels.interface import Forward, Kernels
from kvmesh.worker.kernels.select import select_kernels
from kvmesh.worker.models import inspect_model
from kvmesh.worker.models.drafted import Drafted
from kvmesh.worker.models.interface import DraftModel, Model
from kvmesh.worker.models.speculation import (
    SpeculationSpec,
    cuts_with_drafter,
    inspect_speculation,
    load_drafted,
)
from kvmesh.worker.quant.formats import method_of
from kvmesh.worker.quant.on_load import rounding_name
from kvmesh.worker.rank import budget, memory
from kvmesh.worker.rank.trial_steps import TrialSteps
from kvmesh.worker.scheduler.limits import Limits
from kvmesh.worker.transfer.tiers.device import DeviceStores, slot_cells
from kvmesh.worker.transfer.tiers.host import host_pages
from kvmesh.worker.transfer.tiers.shard import CacheShard


@dataclass(frozen=True)
class Speculation:
    method: Method
    most_tokens: int
    model: DraftModel | None  # None if drafts are looked up
    first_lane: int  # of that model; also the number of the target's lanes


@dataclass(frozen=True)
class Assembly:
    model: Model  # with any drafter's lanes after its own
    files: ModelFiles
    kernels: Kernels
    topology: Topology
    forward: Forward
    accelerate: Callable[[Forward], Forward]  # for a drafter's passes; it is collective
    builder: BatchBuilder
    stores: DeviceStores
    layout: CacheLayout
    limits: Limits
    device_pool: PoolSize
    host_pool: PoolSize
    pool_bytes: int  # over all ranks
    block_bytes: int  # of the first lane, over all ranks
    quantization: str | None  # the checkpoint's method, or that of --quantization
    speculation: Speculation | None
    warm_up: WarmUp
    adapters: AdapterRows | None
    generates: bool


def assemble(
    config: GroupSettings,
    files: ModelFiles,
    placement: RankPlacement,
    device: torch.device,
    depth: int,
    axes: Axes,
    progress: Callable[[str], None],
    warm_up: WarmUp | None = None,
) -> Assembly:
    """Any `files.weights` replace the model's own. With a `warm_up`, no step is timed."""
    return _Assembler(config, files, placement, device, axes, progress).finish(depth, warm_up)


def _speculation(asked: SpeculationSpec | None, model: Model) -> Speculation | None:
    if asked is None:
        return None
    if isinstance(model, Drafted):
        return Speculation(asked.method, asked.most_tokens, model.drafter, model.first_lane)
    return Speculation(asked.method, asked.most_tokens, None, len(model.lanes))


class _Assembler:
    def __init__(
        self,
        config: GroupSettings,
        files: ModelFiles,
        placement: RankPlacement,
        device: torch.device,
        axes: Axes,
        progress: Callable[[str], None],
    ) -> None:
        self._config = config
        self._placement = placement
        self._axes = axes
        self._progress = progress
        self._files = files
        spec = replace(inspect_model(config), replaced=tuple(files.weights))
        self._generates = not spec.headless
        asked = inspect_speculation(config, spec, device.type)
        self._context = config.max_model_len or spec.max_positions
        self._kernels = select_kernels(device, spec.dtype, placement.threads, config.kernels)
        self._topology = self._place(
            spec.family.num_hidden_layers, cuts_with_drafter(config, spec, asked)
        )
        if config.load_format != "dummy":
            files.weights = files.weights or fetch_weights(config, spec.folder, progress)
            if asked and (draft := asked.draft):
                with naming_draft():
                    files.watch(fetch_weights(draft.config, draft.spec.folder, progress))
        files.watch(files.weights)
        model, fingerprint = load_drafted(
            config, spec, asked, self._kernels, self._topology, progress
        )
        self._model, self._speculation = model, _speculation(asked, model)
        # What was loaded might be a mix of two models, under the fingerprint of one.
        if changed := files.changed():
            raise StartupError(f"{changed[0]} changed while the model was loading")
        if not self._agree(f"{fingerprint} {files.text.hashes()}"):
            draft_too = f" or {asked.draft.config.model}" if asked and asked.draft else ""
            raise StartupError(
                f"the ranks' nodes hold different files for {config.model}{draft_too}; "
                "make them the same"
            )
        lanes = (*self._model.lanes, HIDDEN_LANE)
        kv_type = None if config.kv_cache_dtype == "auto" else config.kv_cache_dtype
        scheme = None if config.quantization == "auto" else config.quantization
        self._quantization = scheme or method_of(spec.quantization)
        rounding = rounding_name(scheme) if scheme else None
        form = CacheFormat(fingerprint, config.block_size, rounding, kv_type)
        self._layout = CacheLayout(
            form, lanes, placement.size, self._topology.cuts, self._topology.expert.size > 1
        )
        self._step_tokens, self._max_seqs = budget.step_size(config, device.type)

    def finish(self, depth: int, warm_up: WarmUp | None = None) -> Assembly:
        config, layout, model = self._config, self._layout, self._model
        cells = slot_cells(model, self._kernels, layout, self._topology.identity.pipeline_rank or 0)
        # Those with the most heads and layers are the ranks whose memory must not be wasted.
        costs = slot_costs([SlotCells(*self._most(*slot)) for slot in cells])
        shape = PoolShape(model.lanes, costs, layout.block_size, self._step_tokens, self._context)
        probe = self._stores(PoolSize(costs))
        own_bytes = page_bytes(cells, costs), probe.slot_bytes[-1]
        device, trial = self._kernels.device, partial(self._largest_step, costs)
        measure = partial(memory.device_budget, config, self._placement, device, trial)
        pool = budget.device_pool(config, device.type, shape, own_bytes, measure, self._least)
        pool_bytes = pool.nbytes(*self._total(*own_bytes))

        on_host = host_pages(CacheShard(layout, probe.identity, probe.shapes), costs)
        host_budget = self._least(memory.host_budget(config, self._placement, pool_bytes))
        host_pool = shape.of_pages(shape.pages_within(host_budget, *self._total(*on_host)))

        longest = budget.longest_sequence(config, shape, pool)
        if longest < (config.max_model_len or 0):
            self._progress(f"the KV pool holds {longest} tokens, so no sequence can be longer")
        limits = self._limits(longest, depth)
        warm_up = warm_up or self._trial_steps(costs, limits).warm_up(self._all_stages)
        stores, builder = self._stores(pool), self._builder(limits)

        def accelerate(forward: Forward) -> Forward:
            if config.enforce_eager:
                return forward
            return self._kernels.accelerate(forward, builder.tables, limits.decode_rows)

        adapters = AdapterRows(model.adapters, builder) if model.adapters else None
        replayed = partial(adapters.forward, accelerate=accelerate) if adapters else accelerate
        return Assembly(
            model=model,
            files=self._files,
            kernels=self._kernels,
            topology=self._topology,
            forward=stage_forward(
                model, stores.lanes, self._kernels, self._topology, limits.step_tokens, replayed
            ),
            accelerate=accelerate,
            builder=builder,
            stores=stores,
            layout=layout,
            limits=limits,
            device_pool=pool,
            host_pool=host_pool,
            pool_bytes=pool_bytes,
            block_bytes=self._total(probe.slot_bytes[0])[0],
            quantization=self._quantization,
            speculation=self._speculation,
            warm_up=warm_up,
            adapters=adapters,
            generates=self._generates,
        )

    def _place(self, layers: int, cuts: tuple[int, ...]) -> Topology:
        kernels, stage = self._kernels, self._axes.tensor or SingleRank()
        if not self._agree(str(kernels.activation_dtype)):
            raise StartupError(
                "the ranks' nodes do not all have the tuned kernels; pass --kernels torch"
            )
        same_host = self._agree(f"{self._placement.node} {kernels.description}", stage)
        tensor = kernels.collectives(stage, same_host)
        expert = tensor if self._config.enable_expert_parallel else SingleRank()
        return Topology(layers, tensor, self._axes.pipeline or SingleRank(), expert, cuts)

    def _limits(self, longest: int, depth: int = 1) -> Limits:
        drafts = self._speculation.most_tokens if self._speculation else 0
        stages, slots = self._layout.stages, self._config.adapter_slots
        return Limits(longest, self._max_seqs, self._step_tokens, depth, drafts, stages, slots)

    def _largest_step(self, costs: tuple[int, ...]) -> None:
        drafter = self._speculation.model if self._speculation else None
        mtp = bool(self._speculation and self._speculation.method == "mtp")
        self._trial_steps(costs, self._limits(self._context)).largest(drafter, mtp)

    def _trial_steps(self, costs: tuple[int, ...], limits: Limits) -> TrialSteps:
        stores, builder = self._stores(PoolSize(costs)), self._builder(limits)
        return TrialSteps(self._model, self._topology, limits, stores, builder)

    def _all_stages(self, seconds: float) -> float:
        """A step passes through each stage in turn, and all ranks of a stage take equally long."""
        (microseconds,) = self._total(round(seconds * 1e6))
        return microseconds / 1e6 * self._layout.stages / self._placement.size

    def _stores(self, size: PoolSize) -> DeviceStores:
        identity = self._topology.identity
        broadcast = self._axes.tensor.broadcast if self._axes.tensor else None
        return DeviceStores(identity, self._model, self._kernels, self._layout, size, broadcast)

    def _builder(self, limits: Limits) -> BatchBuilder:
        blocks = -(-limits.max_model_len // self._layout.block_size)
        return BatchBuilder(self._model.lanes, limits, blocks, self._kernels.device)

    def _gather(self, numbers: list[int], among: Collectives | None = None) -> list[list[int]]:
        own = torch.tensor(numbers, dtype=torch.int64, device=self._kernels.device)
        return (among or self._axes.world or SingleRank()).all_gather(own).tolist()

    def _total(self, *numbers: int) -> list[int]:
        return [sum(each) for each in zip(*self._gather([*numbers]), strict=True)]

    def _most(self, *numbers: int) -> list[int]:
        return [max(each) for each in zip(*self._gather([*numbers]), strict=True)]

    def _least(self, number: int) -> int:
        return min(self._gather([number]))[0]

    def _agree(self, text: str, among: Collectives | None = None) -> bool:
        digests = self._gather([*sha256(text.encode()).digest()], among)
        return all(digest == digests[0] for digest in digests)
