"""One rank of a group, from loading to its last step. Ray's actor is a thin shell around this.

Rank 0 also runs the scheduler and the stream to the gateways. The others follow its plans.
"""

import os
import secrets
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import msgspec
import torch

from kvmesh.cluster.config.group import GroupSettings
from kvmesh.cluster.errors import StartupError
from kvmesh.cluster.model_files.adapter_store import (
    AdapterStore,
    FindCopy,
    listed_adapters,
    naming_adapter,
    no_copy,
)
from kvmesh.cluster.model_files.agreement import Agree, alone
from kvmesh.cluster.model_files.served_model import ServedModel
from kvmesh.cluster.model_files.watched import ModelFiles
from kvmesh.cluster.protocol.messages import (
    HEARTBEAT_SECONDS,
    ExpertTokens,
    GroupInfo,
    GroupState,
    Load,
    RankInfo,
)
from kvmesh.worker.cache.work import Report
from kvmesh.worker.distributed.axes import Axes, connect
from kvmesh.worker.distributed.placement import FindGroup, RankPlacement
from kvmesh.worker.distributed.rendezvous import Rendezvous
from kvmesh.worker.engine.messages import FromRank
from kvmesh.worker.engine.watchdog import Watchdog
from kvmesh.worker.executor.cache_work import CacheWorker
from kvmesh.worker.executor.executor import Executor
from kvmesh.worker.inbox import Inbox
from kvmesh.worker.models.replacement import shapes_of
from kvmesh.worker.rank.assembly import Assembly, assemble
from kvmesh.worker.rank.control import FollowerLinks, LeaderLink
from kvmesh.worker.rank.execution import (
    open_cache_worker,
    open_earlier_stage,
    open_executor,
    open_mover,
)
from kvmesh.worker.rank.expert_load import ExpertMeter
from kvmesh.worker.rank.follower import follow, follow_early
from kvmesh.worker.rank.gpu import enter_gpu
from kvmesh.worker.rank.leader import Leader
from kvmesh.worker.rank.legacy import Legacy
from kvmesh.worker.rank.lifetime import Lifetime
from kvmesh.worker.transfer.mover import Mover
from kvmesh.worker.transfer.peers.protocol import decode_request
from kvmesh.worker.transfer.tiers.disk.catalog import Catalog
from kvmesh.worker.transfer.tiers.disk.folder import CacheFolder
from kvmesh.worker.transfer.transport.channel import Channel
from kvmesh.worker.transfer.transport.links import PeerLinks
from kvmesh.worker.transfer.transport.messages import Answer, Call, Request
from kvmesh.worker.transfer.transport.select import select_transport
from kvmesh.worker.transfer.transport.server import PeerServer

# Ranks wait this long for each other, which must cover the slowest node's download. The control
# links notice a dead or frozen rank much sooner, and the watchdog a collective that hangs.
_MEETING_SECONDS = 4 * 3600.0
# A CPU's kernels hold every core, so nothing could be planned beside them.
_DEPTHS = {"cpu": 1, "cuda": 2}
_ANSWER_SECONDS = 30.0  # for a peer to take an answer

_Member = tuple[RankInfo, tuple[str, int]]  # a rank, and where it answers other groups


class Rank:
    """Every method may be called from any thread."""

    def __init__(
        self,
        config: GroupSettings,
        placement: RankPlacement,
        find: FindGroup,
        progress: Callable[[str], None],
        depth: int | None = None,
        agree: Agree = alone,
        find_copy: FindCopy = no_copy,
        legacy: Legacy | None = None,
        weights: Sequence[Path] = (),
    ) -> None:
        """`depth` is the number of steps in flight. None is what suits the device.

        Any `weights` replace the model's own.
        """
        self._config, self._placement, self._peers = config, placement, PeerLinks(find)
        self._progress = progress
        self._depth = depth or max(_DEPTHS[placement.device], config.pipeline_parallel_size)
        self._device = (
            torch.device("cuda", 0) if placement.device == "cuda" else torch.device("cpu")
        )
        self._meeting: Rendezvous | None = None
        self._leader: Leader | None = None
        self._mover: Mover | None = None
        self._files: ModelFiles | None = None
        self._life = Lifetime()
        self._life.links.callback(self._peers.close)
        self._scratch = placement.scratch or Path(
            self._life.resources.enter_context(tempfile.TemporaryDirectory(prefix="kvmesh-"))
        )
        self._adapter_store = AdapterStore(self._scratch, config.download_dir, find_copy)
        self._agree, self._weights, self._legacy = agree, weights, legacy or Legacy()
        if legacy is None:
            self._life.resources.callback(self._legacy.untie)

    def rendezvous(self) -> int:
        """Rank 0 opens the meeting point. Every rank's `start` takes the key that this returns."""
        if self._placement.size == 1:
            return 0
        self._meeting = Rendezvous.open(self._placement.host, _MEETING_SECONDS)
        lasts = self._device.type == "cuda" and self._legacy.axes is None  # NCCL goes on using it
        (self._legacy.ties if lasts else self._life.links).callback(self._meeting.close)
        return self._meeting.key

    def start(self, host: str, key: int) -> GroupInfo | None:
        """All ranks at once: load, and begin to serve. Rank 0 describes the group."""
        placement, legacy = self._placement, self._legacy
        self._enter_device()
        self._open_transport = select_transport(self._config.kv_transport, placement.host)
        folder = self._open_disk()
        if placement.size > 1:
            self._meeting = self._meeting or Rendezvous.join(host, key, _MEETING_SECONDS)
            stages, store = self._config.pipeline_parallel_size, self._meeting.store
            legacy.axes = legacy.axes or connect(
                store,
                placement,
                stages,
                self._device,
                _MEETING_SECONDS,
                legacy.ties,
                self._progress,
            )
        axes = legacy.axes or Axes()
        adapters = listed_adapters(self._config, self._adapter_store, self._agree)
        self._files = files = ModelFiles(self._config, adapters)
        files.weights = [*self._weights]
        parts = assemble(
            self._config,
            files,
            placement,
            self._device,
            self._depth,
            axes,
            self._progress,
            legacy.warm_up,
            legacy.faults,
        )
        legacy.faults = parts.verdict.faults
        legacy.warm_up, legacy.files, legacy.shapes = parts.warm_up, files, shapes_of(files.weights)
        if adapters:  # once for each deployment, since it has all of them copied to this node
            stage = parts.topology.pipeline.rank
            self._agree(f"adapters-fit-{stage}", partial(self._check_adapters, parts))
        if parts.topology.tensor is not axes.tensor:
            self._life.resources.callback(parts.topology.tensor.close)
        if placement.rank == 0:
            return self._lead(parts, folder)
        self._follow(parts, folder, host)
        return None

    def check(self) -> None:
        if (failure := self._life.failure) is not None:
            raise RuntimeError(f"rank {self._placement.rank} has failed: {failure!r}")

    def load(self) -> Load:
        return self._leader.gateways.load if self._leader else Load(GroupState.STARTING)

    def files_changed(self) -> bool:
        """Whether a new start would find other files than this one did."""
        return self._files is not None and bool(self._files.changed())

    def warm_up(self, peers: list[str], timeout: float) -> int:
        """Pull those groups' most valuable prefixes. Returns the tokens gained."""
        assert self._leader is not None
        return self._leader.handover.warm_up(peers, timeout)

    def drain(self, peers: list[str], timeout: float) -> None:
        """Take no new work, finish or move the streams, and hand the cache to peers and disk."""
        if self._leader is not None and not self._life.halted:
            self._leader.handover.drain(peers, timeout)

    def finish(self) -> None:
        """Take no new work, and return when what is under way has ended, however long that is."""
        assert self._leader is not None
        self._leader.handover.finish(self._config.drain_timeout)

    def expect_end(self) -> None:
        """The other ranks are about to stop, which is no failure."""
        self._life.ending = True

    def serve_peer(self, request: bytes) -> bytes:
        if self._leader is None:
            raise RuntimeError("this rank leads no group")
        return self._leader.handover.answer(decode_request(request))

    def stop(self) -> None:
        self._life.stop(self._config.health_timeout)

    def _check_adapters(self, parts: Assembly) -> str:
        assert parts.model.adapters is not None
        for name, adapter in parts.files.text.adapters.items():
            with naming_adapter(name):
                parts.model.adapters.check(self._adapter_store.folder_of(adapter))
        return "yes"

    def _lead(self, parts: Assembly, folder: CacheFolder | None) -> GroupInfo:
        placement, life, inbox = self._placement, self._life, Inbox()
        followers, others = self._gather_followers()

        def hear(rank: int, report: Report) -> None:
            inbox.put(FromRank(rank, report))

        def progress() -> int | None:
            own = leader.engine.progress()
            return None if own is None else own + followers.progress()

        executor = self._open_executor(parts, self._open_cache(parts, folder, partial(hear, 0)))
        near = [0, *(info.rank for info, _ in others if info.node == placement.node)]
        catalog = Catalog(folder, parts.layout, near) if folder else None
        leader = Leader(parts, placement, executor, followers, self._peers, inbox, catalog)
        self._leader = leader
        life.links.callback(leader.close)
        life.links.callback(inbox.close)
        timeout = max(self._config.health_timeout, 2 * HEARTBEAT_SECONDS)
        followers.listen(hear, leader.experts.hear, life.fail, timeout)
        self._meter_experts(parts, leader.experts.hear)
        life.links.callback(Watchdog(progress, timeout, life.fail).close)
        self._run(leader.engine.run)
        ranks, addresses = zip(self._join(parts), *others, strict=True)
        return GroupInfo(
            id=placement.group_id,
            host=placement.host,
            port=leader.stream.port,
            secret=leader.secret,
            layout=parts.layout,
            ranks=ranks,
            peer_addresses=addresses,
            peer_secret=placement.peer_secret,
            vocab_size=parts.model.vocab_size,
            max_model_len=parts.limits.max_model_len,
            pool_tokens=parts.device_pool.blocks * parts.layout.block_size,
            pool_bytes=parts.pool_bytes,
            max_num_seqs=parts.limits.max_seqs,
            device=placement.device,
            dtype=str(parts.kernels.dtype).removeprefix("torch."),
            kernels=parts.verdict.description,
            kernel_faults={**parts.verdict.faults},
            quantization=parts.quantization,
            speculation=parts.speculation.method if parts.speculation else None,
            adapter_slots=parts.limits.adapter_slots,
            adapter_rank=self._config.max_lora_rank if parts.limits.adapter_slots else 0,
            generates=parts.generates,
            store_id=folder.store_id if folder else None,
            model=ServedModel.of(
                self._config.model_name, parts.layout.format.fingerprint, parts.files.text.hashes()
            ),
        )

    def _gather_followers(self) -> tuple[FollowerLinks, list[_Member]]:
        placement, secret = self._placement, secrets.token_hex(32)
        followers, ranks = FollowerLinks(placement.host, secret), []
        self._life.links.callback(followers.close)
        if self._meeting is not None:
            store = self._meeting.store
            store.set("control", f"{followers.port} {secret}")
            for rank in range(1, placement.size):
                ranks.append(msgspec.json.decode(store.get(f"rank {rank}"), type=_Member))
        followers.gather(placement.size, _MEETING_SECONDS)
        if self._meeting is not None and self._device.type == "cpu":
            self._meeting.close()  # so that a kill leaves no file; only NCCL goes on using it
        return followers, ranks

    def _follow(self, parts: Assembly, folder: CacheFolder | None, host: str) -> None:
        assert self._meeting is not None
        rank, store = self._placement.rank, self._meeting.store
        store.set(f"rank {rank}", msgspec.json.encode(self._join(parts)).decode())
        port, secret = store.get("control").decode().split()
        leader = LeaderLink(host, int(port), secret, rank, _MEETING_SECONDS, parts.kernels.progress)
        self._life.links.callback(leader.close)
        cache = self._open_cache(parts, folder, leader.report)
        self._meter_experts(parts, partial(leader.report, None))
        plans = leader.plans_read_ahead() if parts.layout.cuts else leader.plans()
        if parts.topology.predicts:
            self._run(partial(follow, plans, self._open_executor(parts, cache)))
        else:
            self._run(partial(follow_early, plans, open_earlier_stage(parts, cache)))

    def _open_cache(
        self, parts: Assembly, folder: CacheFolder | None, report: Callable[[Report], None]
    ) -> CacheWorker:
        self._mover = open_mover(parts, folder, self._peers, self._open_transport, report)
        self._life.resources.callback(self._mover.close)
        resources = self._life.resources
        return open_cache_worker(parts, self._mover, self._adapter_store, report, resources)

    def _meter_experts(self, parts: Assembly, tell: Callable[[ExpertTokens], None]) -> None:
        if counts := parts.model.expert_counts:
            self._life.resources.callback(ExpertMeter(counts, tell).close)

    def _open_executor(self, parts: Assembly, cache: CacheWorker) -> Executor:
        return open_executor(parts, cache, self._scratch, self._life.resources)

    def _join(self, parts: Assembly) -> _Member:
        """Begin to answer other groups."""
        placement, lane = self._placement, parts.layout.lanes[0]
        server = PeerServer(placement.host, placement.peer_secret, parts.stores.form, self._answer)
        self._life.links.callback(server.close)
        tensor, layers = parts.topology.tensor, tuple(parts.topology.layers)
        heads = tuple(lane.head_range(tensor.rank, tensor.size))
        return RankInfo(placement.rank, os.getpid(), placement.node, heads, layers), server.address

    def _answer(self, channel: Channel, request: Request) -> None:
        if isinstance(request, Call):
            channel.send(Answer(self.serve_peer(request.body)), time.monotonic() + _ANSWER_SECONDS)
        elif self._mover is not None:
            self._mover.lend(channel, request)
        else:
            raise RuntimeError("this rank is still loading")

    def _open_disk(self) -> CacheFolder | None:
        if (path := self._config.disk_cache) is None:
            return None
        try:
            return CacheFolder(Path(path).expanduser(), self._config.disk_cache_size)
        except OSError as error:
            raise StartupError(f"--disk-cache {path} cannot be used: {error.strerror}") from error

    def _enter_device(self) -> None:
        if self._device.type == "cuda":
            enter_gpu(self._device)

    def _run(self, loop: Callable[[], None]) -> None:
        def on_the_device() -> None:
            self._enter_device()
            loop()

        self._life.run(on_the_device)
        assert self._mover is not None
        self._mover.pin_in_background()
