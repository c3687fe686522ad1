"""Loads one rank's shard of the model, and sizes and allocates its cache. It is collective."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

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
from kvmesh.worker.distributed.collectives import SingleRank
from kvmesh.worker.distributed.consensus import Consensus
from kvmesh.worker.distributed.placement import RankPlacement
from kvmesh.worker.distributed.topology import Topology
from kvmesh.worker.executor.adapters import AdapterRows
from kvmesh.worker.executor.batching import BatchBuilder
from kvmesh.worker.executor.stages import stage_forward
from kvmesh.worker.kernels.interface import Checked, Forward, Kernels
from kvmesh.worker.kernels.reference import TorchKernels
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
from kvmesh.worker.rank.self_check import Faults, Verdict, apply_faults, find_faults, warn_of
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
    verdict: Verdict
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
    faults: Faults | None = None,
) -> Assembly:
    """Any `files.weights` replace the model's own.

    With a `warm_up` no step is timed, and with `faults` no kernel is checked.
    """
    assembler = _Assembler(config, files, placement, device, axes, progress)
    return assembler.finish(depth, warm_up, faults)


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
        self._axes, self._consensus = axes, Consensus(axes.hosts or SingleRank())
        self._progress = progress
        self._files = files
        spec = replace(inspect_model(config), replaced=tuple(files.weights))
        self._generates = not spec.headless
        asked = inspect_speculation(config, spec, device.type)
        self._context = config.max_model_len or spec.max_positions
        self._kernels = self._select_kernels(device, spec.dtype)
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
        if not self._consensus.agree(f"{fingerprint} {files.text.hashes()}"):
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

    def finish(
        self, depth: int, warm_up: WarmUp | None = None, faults: Faults | None = None
    ) -> Assembly:
        config, layout, model = self._config, self._layout, self._model
        cells = slot_cells(model, self._kernels, layout, self._topology.identity.pipeline_rank or 0)
        # Those with the most heads and layers are the ranks whose memory must not be wasted.
        costs = slot_costs([SlotCells(*self._consensus.most(*slot)) for slot in cells])
        shape = PoolShape(model.lanes, costs, layout.block_size, self._step_tokens, self._context)
        probe = self._stores(PoolSize(costs))
        own_bytes = page_bytes(cells, costs), probe.slot_bytes[-1]
        device, verdict = self._kernels.device, self._check(costs, faults)
        measure = partial(self._device_budget, costs, verdict)
        pool = budget.device_pool(
            config, device.type, shape, own_bytes, measure, self._consensus.least
        )
        pool_bytes = pool.nbytes(*self._consensus.total(*own_bytes))

        on_host = host_pages(CacheShard(layout, probe.identity, probe.shapes), costs)
        host_budget = self._consensus.least(memory.host_budget(config, self._placement, pool_bytes))
        host_pool = shape.of_pages(
            shape.pages_within(host_budget, *self._consensus.total(*on_host))
        )

        longest = budget.longest_sequence(config, shape, pool)
        if longest < (config.max_model_len or 0):
            self._progress(f"the KV pool holds {longest} tokens, so no sequence can be longer")
        limits = self._limits(longest, depth)
        warm_up = warm_up or self._trial_steps(costs, limits).warm_up(self._all_stages)
        stores, builder = self._stores(pool), self._builder(limits)

        def accelerate(forward: Forward) -> Forward:
            if not verdict.replays:
                return forward
            return self._kernels.accelerate(forward, builder.tables, limits.decode_rows)

        adapters = AdapterRows(model.adapters, builder) if model.adapters else None
        replayed = partial(adapters.forward, accelerate=accelerate) if adapters else accelerate
        return Assembly(
            model=model,
            files=self._files,
            kernels=self._kernels,
            verdict=verdict,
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
            block_bytes=self._consensus.total(probe.slot_bytes[0])[0],
            quantization=self._quantization,
            speculation=self._speculation,
            warm_up=warm_up,
            adapters=adapters,
            generates=self._generates,
        )

    def _select_kernels(self, device: torch.device, dtype: torch.dtype) -> Kernels:
        kernels = select_kernels(device, dtype, self._placement.threads, self._config.kernels)
        if device.type == "cpu":
            if not self._consensus.agree(str(kernels.activation_dtype)):
                raise StartupError(
                    "the ranks' nodes do not all have the tuned kernels; pass --kernels torch"
                )
            return kernels
        plain = self._consensus.texts("" if isinstance(kernels, Checked) else kernels.description)
        if any(plain):
            kernels = TorchKernels(device, dtype)
            kernels.description = next(filter(None, plain))
        return kernels

    def _place(self, layers: int, cuts: tuple[int, ...]) -> Topology:
        kernels, stage, rank = (
            self._kernels,
            self._axes.tensor or SingleRank(),
            self._placement.rank,
        )
        sites = self._consensus.texts(f"{self._placement.node} {kernels.description}")
        same_host = len({*sites[rank - stage.rank :][: stage.size]}) == 1
        tensor = kernels.collectives(stage, same_host)
        expert = tensor if self._config.enable_expert_parallel else SingleRank()
        return Topology(layers, tensor, self._axes.pipeline or SingleRank(), expert, cuts)

    def _check(self, costs: tuple[int, ...], known: Faults | None) -> Verdict:
        kernels, eager, faults = self._kernels, self._config.enforce_eager, known
        if faults is None:
            trial = partial(self._trial_steps, costs, self._limits(self._context))
            faults = find_faults(kernels, trial, self._consensus, eager, self._progress)
            if self._placement.rank == 0:
                warn_of(faults)
        return apply_faults(kernels, faults, eager)

    def _limits(self, longest: int, depth: int = 1) -> Limits:
        drafts = self._speculation.most_tokens if self._speculation else 0
        stages, slots = self._layout.stages, self._config.adapter_slots
        return Limits(longest, self._max_seqs, self._step_tokens, depth, drafts, stages, slots)

    def _device_budget(self, costs: tuple[int, ...], verdict: Verdict) -> int:
        if self._kernels.device.type != "cuda":
            return memory.cpu_budget(memory.free_host_bytes(), self._placement.ranks_on_node)
        trial = self._trial_steps(costs, self._limits(self._context))
        return memory.measured_gpu_budget(self._config, trial, verdict)

    def _trial_steps(self, costs: tuple[int, ...], limits: Limits) -> TrialSteps:
        stores, builder = self._stores(PoolSize(costs)), self._builder(limits)
        drafter = self._speculation.model if self._speculation else None
        mtp = bool(self._speculation and self._speculation.method == "mtp")
        return TrialSteps(self._model, self._topology, limits, stores, builder, drafter, mtp)

    def _all_stages(self, seconds: float) -> float:
        """A step passes through each stage in turn, and all ranks of a stage take equally long."""
        (microseconds,) = self._consensus.total(round(seconds * 1e6))
        return microseconds / 1e6 * self._layout.stages / self._placement.size

    def _stores(self, size: PoolSize) -> DeviceStores:
        identity = self._topology.identity
        broadcast = self._axes.tensor.broadcast if self._axes.tensor else None
        return DeviceStores(identity, self._model, self._kernels, self._layout, size, broadcast)

    def _builder(self, limits: Limits) -> BatchBuilder:
        blocks = -(-limits.max_model_len // self._layout.block_size)
        return BatchBuilder(self._model.lanes, limits, blocks, self._kernels.device)
