"""Fits the groups to a Ray cluster: the device, what each rank reserves, and whether all fit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import ray

from kvmesh.cluster.config.group import GroupSettings
from kvmesh.cluster.config.roles import Role
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.errors import StartupError
from kvmesh.cluster.ray_internals import local_gpus
from kvmesh.cluster.state.app_state import any_group_lives
from kvmesh.worker.serve.cores import usable_cores
from kvmesh.worker.serve.spec import ranks_in_bundle

# Enough for Ray to spread groups over nodes and keep them off a head with no CPUs, while leaving
# room for any number of ranks on a small machine.
_TOKEN_CPU = 0.01
# KubeRay and the cluster launcher put this label on their nodes. It is the only sign that a cluster
# can grow: Ray does not publish what its autoscaler may add.
_MANAGED_LABEL = "ray.io/node-group"


@dataclass(frozen=True)
class Resources:
    cpus: float = 0.0
    gpus: float = 0.0

    def holds(self, rank: "Resources") -> float:
        """How many such ranks fit."""
        by_cpu = self.cpus // rank.cpus if rank.cpus else math.inf
        # A rank cannot straddle two GPUs.
        whole, rest = divmod(self.gpus + 1e-9, 1)
        by_gpu = whole * ((1 + 1e-9) // rank.gpus) + rest // rank.gpus if rank.gpus else math.inf
        return min(by_cpu, by_gpu)


@dataclass(frozen=True)
class Capacity:
    total: Resources
    free: Resources
    grows: bool = False
    serving: bool = False  # groups run already, so this deployment may be an update
    nodes: tuple[Resources, ...] = ()  # each one's total; none if it is this machine alone

    @classmethod
    def of_cluster(cls) -> "Capacity":
        """`serve run` builds an application before it connects, so this may have to connect too."""
        if ray.is_initialized():
            return cls._read()
        try:
            ray.init(address="auto", log_to_driver=False, configure_logging=False)
        except ConnectionError:
            this_machine = Resources(usable_cores(), local_gpus())
            return cls(this_machine, this_machine)
        try:
            return cls._read()
        finally:
            ray.shutdown()

    @classmethod
    def _read(cls) -> "Capacity":
        alive = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        total, free, *nodes = (
            Resources(found.get("CPU", 0), found.get("GPU", 0))
            for found in (ray.cluster_resources(), ray.available_resources(), *alive)
        )
        grows = any(node["Labels"].get(_MANAGED_LABEL) for node in ray.nodes())
        return cls(total, free, grows, any_group_lives(), tuple(nodes))


@dataclass(frozen=True)
class Fit:
    device: str
    rank: Resources  # reserved for each rank
    spare_group: bool  # an update can start a new group before it retires an old one


def fit(config: ServeConfig, capacity: Capacity) -> Fit:
    """Raises StartupError if the groups that must start cannot be placed."""
    device = config.device if config.device != "auto" else "cuda" if capacity.total.gpus else "cpu"
    cpus: float | None = config.cpus_per_rank
    if cpus is None and device == "cpu":
        # Only a real reservation makes Ray add nodes; a fixed cluster is better shared.
        cpus = 1 if capacity.grows else _TOKEN_CPU
    rank = Resources(cpus or 0, config.gpus_per_rank if device == "cuda" else 0)
    largest = max(own.group_size for own in config.roles.values())
    if largest > 1 and 0 < rank.gpus <= 0.5:
        # Ray would pack two ranks onto one GPU, which NCCL refuses.
        raise StartupError("a group's ranks need a GPU each: set gpus_per_rank above 0.5")
    if not capacity.grows:
        # What is taken may be taken by the groups that this deployment replaces.
        _check_room(config, rank, capacity.total if capacity.serving else capacity.free)
        for own in config.roles.values():
            _check_stages(own, rank, capacity.nodes)
    return Fit(device, rank, capacity.free.holds(rank) >= largest)


def fit_all(models: Sequence[ServeConfig], capacity: Capacity) -> list[Fit]:
    """As `fit`, for models that start together."""
    fits = []
    for config in models:
        try:
            fits.append(fit(config, capacity))
        except StartupError as error:
            beside = " beside the models before it" * bool(fits)
            named = f"for {config.model_name}{beside}, " * (len(models) > 1)
            raise StartupError(f"{named}{error}") from None
        rank, count = fits[-1].rank, _first_ranks(config)
        total, free = (
            Resources(room.cpus - count * rank.cpus, room.gpus - count * rank.gpus)
            for room in (capacity.total, capacity.free)
        )
        capacity = replace(capacity, total=total, free=free)
    return fits


def bundles_of(config: GroupSettings, rank: Resources) -> list[dict[str, float]]:
    """A group's placement group."""
    count = ranks_in_bundle(config)
    # Each rank has a GPU of its own, and Ray takes no fraction above 1.
    gpus = rank.gpus if count == 1 else math.ceil(rank.gpus) * count
    bundle = {
        kind: amount for kind, amount in (("CPU", rank.cpus * count), ("GPU", gpus)) if amount
    }
    return [bundle] * (config.group_size // count)


def _check_stages(config: GroupSettings, rank: Resources, nodes: tuple[Resources, ...]) -> None:
    count, stages = ranks_in_bundle(config), config.pipeline_parallel_size
    if count > 1 and nodes and sum(node.holds(rank) // count for node in nodes) < stages:
        fitting = (n for n in range(1, count) if sum(e.holds(rank) // n for e in nodes) >= stages)
        most = max(fitting, default=1)
        raise StartupError(
            f"a stage's {count} ranks must be on one node, and the cluster's nodes have no room "
            f"for {stages} such stages: --tensor-parallel-size can be from 1 to {most}"
        )


def _first_ranks(config: ServeConfig) -> int:
    ranks = max(config.initial_groups, 1) * config.group_size
    if prefill := config.roles.get(Role.PREFILL):
        ranks += prefill.initial_groups * prefill.group_size
    return ranks


def _check_room(config: ServeConfig, rank: Resources, room: Resources) -> None:
    ranks = _first_ranks(config)
    for kind, alone, each, given in (
        ("GPU", Resources(gpus=rank.gpus), rank.gpus, room.gpus),
        ("CPU", Resources(cpus=rank.cpus), rank.cpus, room.cpus),
    ):
        if room.holds(alone) < ranks:
            raise StartupError(
                f"not enough {kind}s: the ranks need {ranks} × {each:g}, "
                f"and the Ray cluster can give {given:g}"
            )
