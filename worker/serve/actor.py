"""The Ray actor round one rank.

The group's Serve replica imports this module too, so torch is imported only inside the actor.
"""

import ipaddress
import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING

import ray

from kvmesh.cluster.config.group import GroupSettings
from kvmesh.cluster.logs import configure_logging
from kvmesh.cluster.protocol.messages import GroupInfo, Load
from kvmesh.cluster.ray_internals import output_files
from kvmesh.cluster.state.app_state import AppState, scratch_folder
from kvmesh.cluster.state.orders import Announced, Trainer, Weights
from kvmesh.cluster.state.weight_copies import WeightCopies
from kvmesh.worker.distributed.interfaces import interface_of
from kvmesh.worker.distributed.placement import GroupAddress, RankPlacement
from kvmesh.worker.serve.cores import usable_cores
from kvmesh.worker.serve.garbage import collect_seldom, give_back_memory

if TYPE_CHECKING:
    from kvmesh.worker.rank.process import Rank
    from kvmesh.worker.serve.updates import Updates

PULSE_SECONDS = 1.0
_CHECKS_PER_PULSE = 4


@dataclass(frozen=True)
class Site:
    """Where Ray put a rank."""

    node: str
    host: str
    cores: int
    scratch: Path
    output: tuple[Path, ...]


@dataclass(frozen=True)
class Pulse:
    progress: str
    load: Load | None  # from rank 0, once it has started
    nudged: bool = False  # there are new orders


class RankActor:
    """Runs with several threads. `pulse` has its own, so no long call makes a rank look frozen."""

    _rank: "Rank"

    def __init__(self, app_state: AppState, environment: Mapping[str, str]) -> None:
        self._app_state = app_state
        self._progress = ""
        self._serving: Rank | None = None  # once it has started
        self._leads = False
        self._nudged = threading.Event()
        for name, value in environment.items():
            os.environ.setdefault(name, value)

    def site(self) -> Site:
        node = ray.get_runtime_context().get_node_id()
        host = ray.util.get_node_ip_address()
        return Site(node, host, usable_cores(), scratch_folder(), output_files())

    def create(self, config: GroupSettings, placement: RankPlacement, deployment: str) -> None:
        # The hub's library reads its settings on import.
        from kvmesh.cluster.model_files.checkpoint import pinned
        from kvmesh.cluster.model_files.draft_files import pinned_draft

        configure_logging(config)
        self._agree = agree = partial(self._app_state.agree, deployment)
        config = pinned_draft(pinned(config, agree), agree)
        # Ray has set this to the reserved cores, and torch reads it once, on import.
        os.environ["OMP_NUM_THREADS"] = str(placement.threads)
        if placement.device == "cuda":
            # Ray sets this too, unless RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES tells it not to.
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, ray.get_gpu_ids()))
            os.environ.setdefault("NCCL_DEBUG", "WARN")  # or it says nothing of its failures
            os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")  # its memory before the pool's
        # Left alone, gloo binds to whatever the host's name resolves to.
        if interface := interface_of(placement.host):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            if ipaddress.ip_address(placement.host).is_loopback:  # which NCCL would pass over
                os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
        from kvmesh.worker.rank.legacy import Legacy

        self._config, self._placement, self._legacy = config, placement, Legacy()
        self._copies = WeightCopies(
            sha256(self._app_state.rank_name("", 0).encode()).hexdigest()[:16]
        )
        self._leads = placement.rank == 0

    def prepare(self, weights: Weights) -> int | None:
        """Rank 0 returns the port at which the ranks meet."""
        files = self._updates.files_of(weights) if weights.id else []
        self._rank = self._new_rank(self._config, self._placement, files)
        return self._rank.rendezvous() if self._leads else None

    def start(self, host: str, port: int) -> GroupInfo | None:
        info = self._rank.start(host, port)
        self._serving = self._rank
        collect_seldom()
        return info

    @ray.method(concurrency_group="health")
    def pulse(self) -> Pulse:
        """Takes `PULSE_SECONDS`, so a call is always in flight and a death fails it at once."""
        for _ in range(_CHECKS_PER_PULSE):
            nudged = self._nudged.wait(PULSE_SECONDS / _CHECKS_PER_PULSE)
            if rank := self._serving:
                rank.check()
            if nudged:
                self._nudged.clear()
                break
            del rank
        rank = self._serving
        return Pulse(self._progress, rank.load() if rank and self._leads else None, nudged)

    def nudge(self) -> None:
        self._nudged.set()

    def finish(self) -> None:
        self._rank.finish()

    def expect_end(self) -> None:
        self._serving = None
        self._rank.expect_end()

    def stop_starting(self) -> None:
        """Another rank has failed to load, and this one may be waiting for it."""
        self._legacy.untie()

    def unload(self) -> None:
        if hasattr(self, "_rank"):
            self._rank.stop()
            del self._rank
        give_back_memory()

    def keep_weights(self, ids: list[str]) -> None:
        self._copies.drop_before(ids)

    def check_weights(self, source: str, revision: str | None) -> str | None:
        return self._updates.check(source, revision)

    def join_trainer(self, trainer: Trainer, rank: int) -> None:
        self._updates.join(trainer, rank)

    def receive(
        self, name: str, tensors: list[Announced], last: bool, served: Weights
    ) -> Weights | None:
        return self._updates.receive(name, tensors, last, served)

    def leave_trainer(self, name: str) -> None:
        self._updates.leave(name)

    @cached_property
    def _updates(self) -> "Updates":
        from kvmesh.worker.serve.updates import Updates

        return Updates(self._config, self._placement, self._legacy, self._copies)

    def files_changed(self) -> bool:
        return self._rank.files_changed()

    def warm_up(self, peers: list[str], timeout: float) -> int:
        return self._rank.warm_up(peers, timeout)

    def drain(self, peers: list[str], timeout: float) -> None:
        self._rank.drain(peers, timeout)

    def stop(self) -> None:
        self._rank.stop()
        self._legacy.untie()

    def _new_rank(
        self, config: GroupSettings, placement: RankPlacement, weights: Sequence[Path]
    ) -> "Rank":
        from kvmesh.cluster.state.adapter_copies import find_copy
        from kvmesh.worker.rank.process import Rank

        return Rank(
            config,
            placement,
            self._find_group,
            self._note,
            None,
            self._agree,
            find_copy,
            self._legacy,
            weights,
        )

    def _find_group(self, group: str) -> GroupAddress:
        record = self._app_state.group(group)
        if record is None or (info := record.listing.info) is None:
            raise LookupError(f"there is no group {group}")
        return GroupAddress(info.peer_addresses, info.peer_secret)

    def _note(self, progress: str) -> None:
        self._progress = progress
