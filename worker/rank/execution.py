"""Gives a loaded rank what it needs to run steps: lower tiers, transfers, a sampler, a drafter."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from kvmesh.cluster.model_files.adapter_store import AdapterStore
from kvmesh.worker.cache.work import Report
from kvmesh.worker.executor.adapters import AdapterLoader
from kvmesh.worker.executor.cache_work import CacheWorker
from kvmesh.worker.executor.drafters.base import Drafter
from kvmesh.worker.executor.drafters.head import HeadDrafter
from kvmesh.worker.executor.drafters.model import ModelDrafter
from kvmesh.worker.executor.executor import Executor
from kvmesh.worker.executor.stages import EarlierStage
from kvmesh.worker.kernels.interface import Checked
from kvmesh.worker.rank.assembly import Assembly
from kvmesh.worker.sampling.batch import create_batch_sampler
from kvmesh.worker.sampling.interface import BatchSampler
from kvmesh.worker.transfer.mover import Mover
from kvmesh.worker.transfer.storage import RankStorage
from kvmesh.worker.transfer.tiers.disk.folder import CacheFolder
from kvmesh.worker.transfer.tiers.disk.tier import DiskTier
from kvmesh.worker.transfer.tiers.host import HostTier
from kvmesh.worker.transfer.tiers.shard import CacheShard
from kvmesh.worker.transfer.transport.links import PeerLinks
from kvmesh.worker.transfer.transport.select import OpenTransport


def open_mover(
    parts: Assembly,
    folder: CacheFolder | None,
    links: PeerLinks,
    open_transport: OpenTransport,
    report: Callable[[Report], None],
) -> Mover:
    shard = CacheShard(parts.layout, parts.stores.identity, parts.stores.shapes)
    host = HostTier(shard, parts.host_pool)
    disk = DiskTier(folder, shard, report) if folder else None
    storage = RankStorage(shard, parts.stores, host, disk)
    return Mover(storage, links, partial(open_transport, shard, storage.pinned), report)


def open_cache_worker(
    parts: Assembly,
    mover: Mover,
    store: AdapterStore,
    report: Callable[[Report], None],
    resources: ExitStack,
) -> CacheWorker:
    if parts.adapters is None or parts.model.adapters is None:
        return CacheWorker(parts.stores, mover, parts.builder)
    loader = AdapterLoader(parts.model.adapters, store, report)
    resources.callback(loader.close)
    return CacheWorker(parts.stores, mover, parts.builder, (loader.begin, parts.adapters.begin))


def open_executor(
    parts: Assembly, cache: CacheWorker, scratch: Path, resources: ExitStack
) -> Executor:
    model, kernels = parts.model, parts.kernels
    text = parts.files.text.unpack(scratch)
    with parts.files.naming_originals(text):
        sampling = create_batch_sampler(
            text,
            model.vocab_size,
            parts.topology,
            kernels.device,
            parts.limits.max_seqs,
            fused=parts.verdict.fused_sampling,
        )
    resources.callback(sampling.close)
    if parts.verdict.replays and isinstance(kernels, Checked):
        hidden = parts.stores.hidden.rows.new_zeros((parts.limits.max_seqs, model.hidden_size))
        sampling.record(model.logits, hidden, kernels.record)
    return Executor(
        model,
        parts.forward,
        kernels.progress,
        parts.builder,
        parts.stores,
        cache,
        sampling,
        _open_drafter(parts, sampling),
        parts.topology.pipeline,
        parts.adapters,
    )


def open_earlier_stage(parts: Assembly, cache: CacheWorker) -> EarlierStage:
    return EarlierStage(parts.forward, parts.topology, parts.builder, cache)


def _open_drafter(parts: Assembly, sampling: BatchSampler) -> Drafter | None:
    """Collective."""
    if parts.speculation is None or (model := parts.speculation.model) is None:
        return None
    kind = HeadDrafter if parts.speculation.method == "mtp" else ModelDrafter
    return kind(model, parts.builder, sampling, parts.stores, parts.limits, parts.accelerate)
