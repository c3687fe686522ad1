"""The Ray actor round one rank.

The group's Serve replica imports this module too, so torch is imported only inside the actor.
"""

import ipaddress
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import ray

from kvmesh.cluster.config.group import GroupSettings
from kvmesh.cluster.logs import configure_logging
from kvmesh.cluster.protocol.messages import GroupInfo, Load
from kvmesh.cluster.state.app_state import AppState, scratch_folder
from kvmesh.worker.distributed.interfaces import interface_of
from kvmesh.worker.distributed.placement import GroupAddress, RankPlacement
from kvmesh.worker.serve.cores import usable_cores
from kvmesh.worker.serve.garbage import collect_seldom

if TYPE_CHECKING:
    from kvmesh.worker.rank.process import Rank

PULSE_SECONDS = 1.0
_CHECKS_PER_PULSE = 4


@dataclass(frozen=True)
class Site:
    """Where Ray put a rank."""

    node: str
    host: str
    cores: int
    scratch: Path


@dataclass(frozen=True)
class Pulse:
    progress: str
    load: Load | None  # from rank 0, once it has started


class RankActor:
    """Runs with several threads. `pulse` has its own, so no long call makes a rank look frozen."""

    _rank: "Rank"

    def __init__(self, app_state: AppState, environment: Mapping[str, str]) -> None:
        self._app_state = app_state
        self._progress = ""
        self._started = False
        self._leads = False
        for name, value in environment.items():
            os.environ.setdefault(name, value)

    def site(self) -> Site:
        node = ray.get_runtime_context().get_node_id()
        return Site(node, ray.util.get_node_ip_address(), usable_cores(), scratch_folder())

    def create(
        self, config: GroupSettings, placement: RankPlacement, deployment: str
    ) -> int | None:
        """Rank 0 returns the port at which the ranks meet."""
        # The hub's library reads its settings on import.
        from kvmesh.cluster.model_files.checkpoint import pinned
        from kvmesh.cluster.model_files.draft_files import pinned_draft

        configure_logging(config)
        self._agree = agree = partial(self._app_state.agree, deployment)
        config = pinned_draft(pinned(config, agree), agree)
        # Ray has set this to the reserved cores, and torch reads it once, on import.
        os.environ["OMP_NUM_THREADS"] = str(placement.threads)
        # Left alone, gloo binds to whatever the host's name resolves to.
        if interface := interface_of(placement.host):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            if ipaddress.ip_address(placement.host).is_loopback:  # which NCCL would pass over
                os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
        self._rank = self._new_rank(config, placement)
        self._leads = placement.rank == 0
        return self._rank.rendezvous() if self._leads else None

    def start(self, host: str, port: int) -> GroupInfo | None:
        info = self._rank.start(host, port)
        self._started = True
        collect_seldom()
        return info

    @ray.method(concurrency_group="health")
    def pulse(self) -> Pulse:
        """Takes `PULSE_SECONDS`, so a call is always in flight and a death fails it at once."""
        for _ in range(_CHECKS_PER_PULSE):
            time.sleep(PULSE_SECONDS / _CHECKS_PER_PULSE)
            if self._started:
                self._rank.check()
        return Pulse(self._progress, self._rank.load() if self._started and self._leads else None)

    def files_changed(self) -> bool:
        return self._rank.files_changed()

    def warm_up(self, peers: list[str], timeout: float) -> int:
        return self._rank.warm_up(peers, timeout)

    def drain(self, peers: list[str], timeout: float) -> None:
        self._rank.drain(peers, timeout)

    def stop(self) -> None:
        self._rank.stop()

    def _new_rank(self, config: GroupSettings, placement: RankPlacement) -> "Rank":
        from kvmesh.cluster.state.adapter_copies import find_copy
        from kvmesh.worker.rank.process import Rank

        return Rank(config, placement, self._find_group, self._note, None, self._agree, find_copy)

    def _find_group(self, group: str) -> GroupAddress:
        record = self._app_state.group(group)
        if record is None or (info := record.listing.info) is None:
            raise LookupError(f"there is no group {group}")
        return GroupAddress(info.peer_addresses, info.peer_secret)

    def _note(self, progress: str) -> None:
        self._progress = progress
