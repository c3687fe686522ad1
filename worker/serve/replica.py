"""A group's life as a Serve replica: start the ranks, warm them, watch them, drain them.

Requests never pass through this process, and it never imports torch. The ranks are its own actors,
so Ray ends them if it dies.
"""

import asyncio
import logging
import math
import os
import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar

import ray
from ray import serve
from ray.exceptions import ActorDiedError, RayActorError, RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from kvmesh.cluster.config.group import GroupSettings
from kvmesh.cluster.config.roles import Role
from kvmesh.cluster.errors import StartupError
from kvmesh.cluster.logs import configure_logging
from kvmesh.cluster.protocol.messages import Counters, GroupInfo, GroupState, Load
from kvmesh.cluster.state import rollout
from kvmesh.cluster.state.app_state import NAMESPACE, AppState, GroupRecord, occupied_nodes
from kvmesh.cluster.state.directory import GroupListing
from kvmesh.cluster.state.scaling import Pressure
from kvmesh.worker.distributed.placement import RankPlacement
from kvmesh.worker.serve.actor import PULSE_SECONDS, Pulse, RankActor, Site
from kvmesh.worker.serve.cores import rank_threads

log = logging.getLogger("kvmesh.group")

# What retiring may take beyond `drain_timeout`. Serve must allow for it.
RETIRE_SLACK_SECONDS = 15.0
# Groups that retire together must all say so before any picks its heirs, and gateways must hear.
_SETTLE_SECONDS = 1.5
_RIVAL_SECONDS = 1.0
_STOP_SECONDS = 5.0
_WARM_UP_SECONDS = 20.0
# Allowed silence while loading: importing torch and packing weights hold the interpreter lock.
_LOADING_SECONDS = 300.0
_RANK_THREADS = 4


def ranks_in_bundle(config: GroupSettings) -> int:
    """Ray keeps a bundle on one node. A stage is one; without stages, ranks may be anywhere."""
    return config.tensor_parallel_size if config.pipeline_parallel_size > 1 else 1


@dataclass(frozen=True)
class GroupSpec:
    """What was settled for every group when the application was built."""

    config: GroupSettings
    most_groups: float  # that may come to share the nodes, with other roles' counted in this size
    device: str
    cpus: float  # reserved in Ray for each rank
    gpus: float
    environment: Mapping[str, str] = field(repr=False)  # hub settings, the token among them
    deployment: str  # tells an update that was asked for from files that have changed
    # Raises `StartupError` if gateways could not use a group's tokenizer and template.
    check_text: Callable[[GroupSettings, GroupInfo], None]
    role: Role
    part: str = ""  # names its model among the application's several


class GroupReplica:
    rank_actor: ClassVar[type[RankActor]] = RankActor

    async def __init__(self, spec: GroupSpec) -> None:  # type: ignore[misc]
        context = serve.get_replica_context()
        self._spec = spec
        self._id = context.replica_id.unique_id
        self._app_state = AppState(context.app_name, spec.part)
        self._state = GroupState.STARTING
        self._info: GroupInfo | None = None
        self._nodes: tuple[str, ...] = ()
        self._progress = ""
        self._refusal: str | None = None
        self._serves_from: float | None = None
        self._load = Load()
        self._reported = Counters(), time.monotonic()
        self._ended: str | None = None  # why the ranks were killed
        self._announcing = asyncio.Lock()
        self._ranks: list[Any] = []
        self._watchers: list[asyncio.Task[None]] = []
        configure_logging(spec.config)
        try:
            await self._start()
        except Exception as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            if spec.role is Role.PREFILL and isinstance(cause, StartupError):
                cause = StartupError(f"for the prefill groups, {cause}")
            # A rank that was killed says nothing of the configuration: Serve just tries again.
            if self._ended is None and not isinstance(cause, RayActorError):
                report, vital = self._app_state.report_start_failure, spec.role is Role.BOTH
                await asyncio.to_thread(report, "a group", cause, spec.deployment * vital)
            self._end("it could not start")
            if isinstance(cause, StartupError):
                raise StartupError(str(cause)) from None
            raise

    async def check_health(self) -> None:
        if self._ended is not None:
            # Serve replaces a replica at once for this error, and only on the third of any other.
            raise ActorDiedError

    async def record_autoscaling_stats(self) -> dict[str, float]:
        before, then = self._reported
        counters, now = self._reported = self._load.counters or Counters(), time.monotonic()
        worked, pace = counters.steps != before.steps, 0.0
        if self._spec.role is Role.PREFILL and now > then:
            pace = (counters.prefill_tokens - before.prefill_tokens) / (now - then)
        return asdict(Pressure.of(self._load, self._spec.config.max_num_seqs, worked, pace))

    async def __del__(self) -> None:
        """Serve's graceful stop. It also runs after a failure, when there is nothing to drain."""
        try:
            if self._ended is None and self._state is GroupState.READY:
                await self._retire()
        except (RayError, TimeoutError) as error:
            log.warning("group %s did not finish draining: %s", self._id, _reason(error))
        finally:
            self._end("it retired")

    async def _start(self) -> None:
        config = self._spec.config
        self._ranks = [self._spawn(rank) for rank in range(config.group_size)]
        await self._announce()
        sites: list[Site] = await asyncio.gather(*(rank.site.remote() for rank in self._ranks))
        self._nodes = tuple(site.node for site in sites)
        self._watchers = [asyncio.create_task(self._watch(n)) for n in range(len(sites))]
        await self._announce()

        placements = await asyncio.to_thread(self._placements, sites)
        port, *_ = await asyncio.gather(
            *(
                rank.create.remote(config, p, self._spec.deployment)
                for rank, p in zip(self._ranks, placements, strict=True)
            )
        )
        self._info, *_ = await asyncio.gather(
            *(rank.start.remote(sites[0].host, port) for rank in self._ranks)
        )
        await self._outlast_rivals()
        await self._check_update()
        donors = [peer.id for peer in await self._peers(GroupState.READY, GroupState.DRAINING)]
        tokens = await self._ranks[0].warm_up.remote(donors, _WARM_UP_SECONDS)
        others = await self._others()
        self._serves_from = rollout.takeover_time(self._listing, others, time.time())
        self._state = GroupState.READY
        await self._announce()
        if self._spec.role is Role.BOTH:
            await asyncio.to_thread(self._app_state.report_start, self._spec.deployment)
        log.debug("group %s is ready, with %d tokens from its peers", self._id, tokens)
        # Serve retires an old group as soon as this returns, and it is needed until then.
        notice = (self._serves_from or 0.0) - time.time()
        await asyncio.sleep(max(0.0, min(notice, rollout.NOTICE_SECONDS)))

    async def _outlast_rivals(self) -> None:
        """Stay out, but loaded, while this deployment serves other files than these ranks found."""
        assert self._info is not None
        await self._announce()  # before looking, so that of two rivals at least one sees the other
        while True:
            rivals = rollout.rivals(self._listing, await self._others())
            winner = next((r.info for r in rivals if rollout.prevails(r, self._listing)), None)
            if not rivals:
                if self._refusal is None:
                    return
                self._refusal = None
                await self._announce()
                continue
            if winner is not None and self._refusal is None:
                self._refusal = rollout.refusal(self._info, winner)
                await self._announce()
                report = self._app_state.report_start_failure
                await asyncio.to_thread(report, "a group", StartupError(self._refusal))
            await asyncio.sleep(_RIVAL_SECONDS)
            if any(await asyncio.gather(*(rank.files_changed.remote() for rank in self._ranks))):
                self._end("its files have changed")
                raise StartupError("the model's files have changed again, and are loaded anew")

    async def _check_update(self) -> None:
        """A version that no gateway can serve must fail here, before it displaces a sound one."""
        others = await self._others()
        if any(g.state is GroupState.READY and g.version != self._listing.version for g in others):
            # In a process that ends, since a replica has no other use for the gateway's libraries.
            check: Any = ray.remote(num_cpus=0, max_calls=1)(self._spec.check_text)
            await check.remote(self._spec.config, self._info)

    def _spawn(self, rank: int) -> Any:
        bundles = ray.util.get_current_placement_group()
        assert bundles is not None
        threads: dict[str, Any] = {
            "max_concurrency": _RANK_THREADS,
            "concurrency_groups": {"health": 1},
        }
        return (
            ray.remote(**threads)(self.rank_actor)
            .options(
                name=self._app_state.rank_name(self._id, rank),
                namespace=NAMESPACE,
                num_cpus=self._spec.cpus,
                num_gpus=self._spec.gpus,
                enable_task_events=False,
                scheduling_strategy=PlacementGroupSchedulingStrategy(
                    bundles, placement_group_bundle_index=rank // ranks_in_bundle(self._spec.config)
                ),
            )
            .remote(self._app_state, self._spec.environment)
        )

    def _placements(self, sites: list[Site]) -> list[RankPlacement]:
        """Give each rank its share of a node, leaving room for the groups that may follow."""
        spec, config = self._spec, self._spec.config
        kind, each = ("GPU", spec.gpus) if spec.gpus else ("CPU", spec.cpus)
        nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
        hosts = sum(resources.get(kind, 0) >= each for resources in nodes.values())
        groups_per_node = math.ceil(spec.most_groups / max(hosts, 1))
        placed = occupied_nodes()
        placements, secret = [], secrets.token_hex()
        for rank, site in enumerate(sites):
            resources = nodes[site.node]
            planned = min(groups_per_node * self._nodes.count(site.node), resources[kind] / each)
            sharing = max(int(planned), placed.count(site.node), 1)
            cores = max(1, min(site.cores, int(resources.get("CPU", site.cores))))
            placements.append(
                RankPlacement(
                    group_id=self._id,
                    rank=rank,
                    size=len(sites),
                    node=f"{site.host}/{site.node[-8:]}",
                    host=site.host,
                    device=spec.device,
                    threads=rank_threads(cores, sharing, spec.device, config.cpus_per_rank),
                    ranks_on_node=sharing,
                    scratch=site.scratch,
                    peer_secret=secret,
                )
            )
        return placements

    async def _watch(self, rank: int) -> None:
        """End the whole group when this rank dies, fails or freezes."""
        while True:
            try:
                pulse = await self._pulse(rank)
            except (RayError, TimeoutError) as error:
                reason = f"rank {rank} {_reason(error)}"
                log.warning("group %s is being replaced: %s", self._id, reason)
                self._end(reason)
                return
            if pulse.load is not None:
                self._load = pulse.load
            elif rank == 0 and pulse.progress != self._progress:
                self._progress = pulse.progress
                await self._announce()

    async def _pulse(self, rank: int) -> Pulse:
        """Counts waits, not the clock, so a stall of this process is not blamed on the rank."""
        call = asyncio.wrap_future(self._ranks[rank].pulse.remote().future())
        waited, loading = 0.0, self._info is None
        try:
            while not (await asyncio.wait([call], timeout=PULSE_SECONDS))[0]:
                if loading and self._info is not None:
                    waited, loading = 0.0, False
                waited += PULSE_SECONDS
                patience = max(self._spec.config.health_timeout, _LOADING_SECONDS if loading else 0)
                if waited > patience:
                    raise TimeoutError
            return call.result()
        finally:
            call.cancel()

    async def _retire(self) -> None:
        self._state = GroupState.DRAINING
        await self._announce()
        await asyncio.sleep(_SETTLE_SECONDS)
        peers, timeout = await self._peers(GroupState.READY), self._spec.config.drain_timeout
        # A prefill group cannot take a stream, and is the first choice for another's blocks.
        if self._spec.role is Role.BOTH:
            peers = [peer for peer in peers if peer.role is Role.BOTH]
        peers.sort(key=lambda peer: peer.role is Role.BOTH)
        # Streams move to the heirs, so equal blocks are not enough.
        assert self._info is not None
        model = self._info.model
        heirs = [peer.id for peer in peers if peer.info and peer.info.model.can_continue(model)]
        async with asyncio.timeout(timeout + _STOP_SECONDS):
            await self._ranks[0].drain.remote(heirs, timeout)
        self._stop_watching()
        async with asyncio.timeout(_STOP_SECONDS):
            await asyncio.gather(*(rank.stop.remote() for rank in self._ranks))

    def _end(self, reason: str) -> None:
        """Kill the ranks. That closes the gateways' streams, and takes the group off the list."""
        if self._ended is None:
            self._ended = reason
            self._stop_watching()
            for rank in self._ranks:
                ray.kill(rank)

    def _stop_watching(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()

    async def _peers(self, *states: GroupState) -> list[GroupListing]:
        """The other groups in those states whose blocks mean the same as ours."""
        assert self._info is not None
        ours = self._info.layout.format
        return [
            peer
            for peer in await self._others()
            if peer.state in states and peer.info and peer.info.layout.format == ours
        ]

    async def _others(self) -> list[GroupListing]:
        records = await asyncio.to_thread(self._app_state.groups)
        return [record.listing for record in records if record.listing.id != self._id]

    @property
    def _listing(self) -> GroupListing:
        return GroupListing(
            self._id,
            self._state,
            os.getpid(),
            self._info,
            self._spec.deployment,
            self._serves_from,
            self._refusal,
            self._spec.role,
        )

    async def _announce(self) -> None:
        async with self._announcing:  # or an older record could overtake a newer one
            record = GroupRecord(self._listing, self._nodes, self._progress)
            await asyncio.to_thread(self._app_state.announce, record)


def _reason(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "did not answer in time"
    if isinstance(error, RayTaskError):
        return f"failed with {error.cause!r}"
    return "died"
