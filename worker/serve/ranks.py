"""A group's rank actors: it places them, has them load and unload, and ends all if one fails."""

import asyncio
import logging
import math
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from kvmesh.cluster.protocol.messages import GroupInfo
from kvmesh.cluster.state.app_state import NAMESPACE, AppState, occupied_nodes
from kvmesh.cluster.state.orders import Weights
from kvmesh.worker.distributed.placement import RankPlacement
from kvmesh.worker.serve.actor import PULSE_SECONDS, Pulse, RankActor, Site
from kvmesh.worker.serve.cores import rank_threads
from kvmesh.worker.serve.output import output_of
from kvmesh.worker.serve.spec import GroupSpec, ranks_in_bundle

log = logging.getLogger("kvmesh.group")

# Allowed silence while loading: importing torch and packing weights hold the interpreter lock.
_LOADING_SECONDS = 300.0
_UNWINDING_SECONDS = 30.0  # for the other ranks, after one has failed to load
_RANK_THREADS = 8


class Ranks:
    def __init__(
        self, spec: GroupSpec, group: str, app_state: AppState, kind: type[RankActor]
    ) -> None:
        self._spec, self._id, self._app_state, self._kind = spec, group, app_state, kind
        self.nodes: tuple[str, ...] = ()
        self.ended: str | None = None  # why they were killed
        self.loaded = False
        self._actors = [self._spawn(rank) for rank in range(spec.config.group_size)]
        self.first = self._actors[0]
        self._watchers: list[asyncio.Task[None]] = []
        self._sites: list[Site] = []
        self.showing: asyncio.Task[None] | None = None  # the output, after a failure

    async def all(self, method: str, *args: Any) -> list[Any]:
        return await asyncio.gather(*(getattr(a, method).remote(*args) for a in self._actors))

    async def find(self, hear: Callable[[Pulse], Awaitable[None]]) -> None:
        """Wait until Ray has placed them. From then on, `hear` gets rank 0's pulses."""
        self._sites = await self.all("site")
        self.nodes = tuple(site.node for site in self._sites)
        self._watchers = [asyncio.create_task(self._watch(n, hear)) for n in range(len(self.nodes))]

    async def create(self) -> None:
        spec, placements = self._spec, await asyncio.to_thread(self._placements, self._sites)
        placed = zip(self._actors, placements, strict=True)
        await asyncio.gather(*(a.create.remote(spec.config, p, spec.deployment) for a, p in placed))

    async def load(self, weights: Weights) -> GroupInfo:
        """After a failure they can load again, once `unwind` has returned."""
        self._calls = [
            asyncio.wrap_future(a.prepare.remote(weights).future()) for a in self._actors
        ]
        port, *_ = await asyncio.gather(*self._calls)
        starts = (actor.start.remote(self._sites[0].host, port) for actor in self._actors)
        self._calls = [asyncio.wrap_future(each.future()) for each in starts]
        info, *_ = await asyncio.gather(*self._calls)
        self.loaded = True
        if info.device == "cuda" and (info.kernel_faults or info.kernels.startswith("plain")):
            await self.show_output()
        return info  # type: ignore[no-any-return]

    async def unwind(self) -> None:
        # gloo tells the others when one end closes. NCCL does not, so each must close its own.
        calls, nccl = zip(self._actors, self._calls, strict=True), self._spec.device == "cuda"
        failed = [actor for actor, call in calls if nccl or call.done()]
        await asyncio.gather(*(actor.stop_starting.remote() for actor in failed))
        async with asyncio.timeout(_UNWINDING_SECONDS):
            await asyncio.gather(*self._calls, return_exceptions=True)
        await self.all("stop_starting")
        await self.all("unload")

    async def unload(self) -> None:
        self.loaded = False
        await self.all("expect_end")
        await self.all("unload")

    async def output(self) -> list[str]:
        return await output_of(self._sites)

    async def show_output(self) -> None:
        for line in await self.output():
            log.warning("group %s: %s", self._id, line)

    def end(self, reason: str) -> None:
        """Kill them. That closes the gateways' streams, and takes the group off the list."""
        if self.ended is None:
            self.ended = reason
            self.stop_watching()
            for actor in self._actors:
                ray.kill(actor)

    def stop_watching(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()

    def _spawn(self, rank: int) -> Any:
        bundles = ray.util.get_current_placement_group()
        assert bundles is not None
        threads: dict[str, Any] = {
            "max_concurrency": _RANK_THREADS,
            "concurrency_groups": {"health": 1},
        }
        return (
            ray.remote(**threads)(self._kind)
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
            planned = min(groups_per_node * self.nodes.count(site.node), resources[kind] / each)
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

    async def _watch(self, rank: int, hear: Callable[[Pulse], Awaitable[None]]) -> None:
        """End the whole group when this rank dies, fails or freezes."""
        while True:
            try:
                pulse = await self._pulse(rank)
            except (RayError, TimeoutError) as error:
                reason = f"rank {rank} {in_words(error)}"
                log.warning("group %s is being replaced: %s", self._id, reason)
                self.end(reason)
                self.showing = asyncio.create_task(self.show_output())
                return
            if rank == 0:
                await hear(pulse)

    async def _pulse(self, rank: int) -> Pulse:
        """Counts waits, not the clock, so a stall of this process is not blamed on the rank."""
        call = asyncio.wrap_future(self._actors[rank].pulse.remote().future())
        waited, loading = 0.0, not self.loaded
        try:
            while not (await asyncio.wait([call], timeout=PULSE_SECONDS))[0]:
                if loading == self.loaded:
                    waited, loading = 0.0, not self.loaded
                waited += PULSE_SECONDS
                patience = max(self._spec.config.health_timeout, _LOADING_SECONDS if loading else 0)
                if waited > patience:
                    raise TimeoutError
            return call.result()
        finally:
            call.cancel()


def in_words(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "did not answer in time"
    if isinstance(error, RayTaskError):
        return f"failed with {error.cause!r}"
    return "died"
