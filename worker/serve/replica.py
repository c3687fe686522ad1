"""A group's life as a Serve replica: it joins, follows its orders, and retires.

Requests never pass through this process, and it never imports torch. The ranks are its own actors,
so Ray ends them if it dies.
"""

import asyncio
import contextlib
import logging
import os
import time
from dataclasses import asdict
from functools import partial
from typing import Any, ClassVar

import ray
from msgspec.structs import replace
from ray import serve
from ray.exceptions import ActorDiedError, RayActorError, RayError, RayTaskError

from kvmesh.cluster.config.roles import Role
from kvmesh.cluster.errors import StartupError
from kvmesh.cluster.logs import configure_logging
from kvmesh.cluster.protocol.messages import Counters, GroupInfo, GroupState, Load
from kvmesh.cluster.state import rollout
from kvmesh.cluster.state.app_state import AppState, GroupRecord
from kvmesh.cluster.state.directory import GroupListing
from kvmesh.cluster.state.orders import Orders, Standing, Weights, has_turn, is_behind
from kvmesh.cluster.state.scaling import Pressure
from kvmesh.worker.serve.actor import Pulse, RankActor
from kvmesh.worker.serve.output import CRASHED
from kvmesh.worker.serve.ranks import Ranks, in_words
from kvmesh.worker.serve.spec import GroupSpec

log = logging.getLogger("kvmesh.group")

# What retiring may take beyond `drain_timeout`. Serve must allow for it.
RETIRE_SLACK_SECONDS = 15.0
# Groups that retire together must all say so before any picks its heirs, and gateways must hear.
_SETTLE_SECONDS = 1.5
_RIVAL_SECONDS = 1.0
_STOP_SECONDS = 5.0
_WARM_UP_SECONDS = 20.0
_ORDERS_SECONDS = 1.0  # in case no nudge comes
_TURN_SECONDS = 0.05
_RETRY_SECONDS = 30.0  # for weights that could not be loaded


class GroupReplica:
    rank_actor: ClassVar[type[RankActor]] = RankActor

    async def __init__(self, spec: GroupSpec) -> None:  # type: ignore[misc]
        context = serve.get_replica_context()
        self._spec = spec
        self._id = context.replica_id.unique_id
        self._app_state = AppState(context.app_name, spec.part)
        self._state = GroupState.STARTING
        self._info: GroupInfo | None = None
        self._progress = ""
        self._refusal: str | None = None
        self._serves_from: float | None = None
        self._load = Load()
        self._reported = Counters(), time.monotonic()
        self._weights: Weights | None = None  # that it last loaded
        self._standing = Standing()
        self._nudged, self._changing = asyncio.Event(), asyncio.Lock()
        self._follower: asyncio.Task[None] | None = None
        self._announcing = asyncio.Lock()
        configure_logging(spec.config)
        self._ranks = Ranks(spec, self._id, self._app_state, self.rank_actor)
        try:
            await self._start()
        except Exception as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            output = await self._ranks.output()
            if crashed := any(CRASHED in line for line in output):
                cause = StartupError(f"a rank crashed while {self._progress or 'starting'}")
            if spec.role is Role.PREFILL and isinstance(cause, StartupError):
                cause = StartupError(f"for the prefill groups, {cause}")
            # A rank that was killed says nothing of the configuration: Serve just tries again.
            if crashed or (self._ranks.ended is None and not isinstance(cause, RayActorError)):
                report, vital = self._app_state.report_start_failure, spec.role is Role.BOTH
                await asyncio.to_thread(report, "a group", cause, spec.deployment * vital, output)
            self._ranks.end("it could not start")
            if isinstance(cause, StartupError):
                raise StartupError(str(cause)) from None
            raise

    async def check_health(self) -> None:
        if self._ranks.ended is not None:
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
            if self._follower is not None and self._ranks.ended is None:
                async with asyncio.timeout(self._spec.config.drain_timeout + _SETTLE_SECONDS):
                    await self._changing.acquire()
                self._follower.cancel()
            if self._ranks.ended is None and self._state is GroupState.READY:
                await self._retire()
        except (RayError, TimeoutError) as error:
            log.warning("group %s did not finish draining: %s", self._id, in_words(error))
        finally:
            self._ranks.end("it retired")
            if self._ranks.showing is not None:
                await self._ranks.showing

    async def _start(self) -> None:
        await self._announce()
        await self._ranks.find(self._hear)
        await self._announce()
        await self._ranks.create()
        while self._state is GroupState.STARTING:
            await self._obey(await self._orders())
            if self._refusal is not None:
                await self._rest(_RETRY_SECONDS)
                self._standing = replace(self._standing, turning=True)
        if self._spec.role is Role.BOTH:
            await asyncio.to_thread(self._app_state.report_start, self._spec.deployment)
        self._follower = asyncio.create_task(self._follow_orders())
        # Serve retires an old group as soon as this returns, and it is needed until then.
        notice = (self._serves_from or 0.0) - time.time()
        await asyncio.sleep(max(0.0, min(notice, rollout.NOTICE_SECONDS)))

    async def _follow_orders(self) -> None:
        pause = _ORDERS_SECONDS
        while True:
            await self._rest(pause)
            try:
                orders, own = await self._orders(), self._listing
                due = is_behind(own, orders) or self._state is GroupState.STARTING
                ours = (
                    [g for g in await self._others() if g.deployment == own.deployment]
                    if due
                    else []
                )
            except (RayError, ConnectionError) as error:
                log.debug("group %s cannot read its orders: %r", self._id, error)
                continue
            try:
                if due and has_turn(own, [own, *ours], orders):
                    async with self._changing:
                        await self._take_turn(orders)
            except Exception as error:  # whatever it is, the group is in no state to go on
                log.warning("group %s is being replaced: %r", self._id, error)
                self._ranks.end("it could not follow its orders")
                return
            pause = _RETRY_SECONDS if self._refusal else _TURN_SECONDS if due else _ORDERS_SECONDS

    async def _rest(self, seconds: float) -> None:
        """Or until there are new orders."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._nudged.wait()
        self._nudged.clear()

    async def _take_turn(self, orders: Orders) -> None:
        before = None if self._state is GroupState.STARTING else self._weights
        self._standing = replace(self._standing, turning=True)
        if self._state is GroupState.READY:
            self._state = GroupState.DRAINING
            await self._announce()
            await self._ranks.first.finish.remote()
            orders = await self._orders()
        await self._obey(orders, before)
        while self._state is GroupState.STARTING and self._refusal is None:
            await self._obey(await self._orders(), before)

    async def _obey(self, orders: Orders, before: Weights | None = None) -> None:
        """It is still starting afterwards if the orders have changed, or it has a `_refusal`.

        If it cannot load weights, the whole deployment goes back to those that it served `before`.
        """
        await self._unload(orders)
        if orders.asleep:
            self._state, self._standing = GroupState.ASLEEP, replace(self._standing, turning=False)
            return await self._announce()
        try:
            await self._load_weights(orders.weights)
        except (StartupError, RayTaskError) as error:
            if not (orders.weights.id or self._standing.life):
                raise
            await self._give_up(
                orders, before, error.cause if isinstance(error, RayTaskError) else error
            )
            return None
        await self._outlast_rivals()
        if not self._standing.turning:
            await self._check_update()
        donors = [peer.id for peer in await self._peers(GroupState.READY, GroupState.DRAINING)]
        tokens = await self._ranks.first.warm_up.remote(donors, _WARM_UP_SECONDS)
        others, latest = await self._others(), await self._orders()
        if latest.weights == orders.weights and not latest.asleep:
            self._serves_from = rollout.takeover_time(self._listing, others, time.time())
            self._state, self._standing = GroupState.READY, replace(self._standing, turning=False)
            await self._announce()
            log.debug("group %s is ready, with %d tokens from its peers", self._id, tokens)
        return None

    async def _unload(self, orders: Orders) -> None:
        if self._ranks.loaded:
            await self._ranks.unload()
        life = self._standing.life + (
            self._info is not None or self._state is not GroupState.STARTING
        )
        self._standing = replace(self._standing, weights=orders.weights.id, life=life)
        self._state, self._info, self._refusal, self._load = GroupState.STARTING, None, None, Load()
        await self._announce()

    async def _load_weights(self, weights: Weights) -> None:
        info = await self._ranks.load(weights)
        if weights.id:
            found, name = info.model.weights, weights.fingerprint_name(self._spec.role)
            agree = partial(self._app_state.agree, self._spec.deployment, name, lambda: found)
            if await asyncio.to_thread(agree) != found:
                raise StartupError(f"{weights.source} no longer holds the weights being served")
            await self._ranks.all("keep_weights", [weights.id, (self._weights or weights).id])
        self._info, self._weights = info, weights

    async def _give_up(self, orders: Orders, before: Weights | None, cause: BaseException) -> None:
        problem = str(cause) if isinstance(cause, StartupError) else repr(cause)
        log.warning("group %s cannot load the weights: %s", self._id, problem)
        await self._ranks.show_output()
        if before not in (None, orders.weights) and await self._orders() == orders:
            back = Orders(before or Weights(), failure=problem)
            await asyncio.to_thread(self._app_state.give_orders, self._spec.deployment, back)
        elif await self._orders() == orders:
            self._refusal = f"group {self._id} does not join: {problem}"
            self._standing = replace(self._standing, turning=False)
        await (self._ranks.unload() if self._ranks.loaded else self._ranks.unwind())
        await self._announce()

    async def _orders(self) -> Orders:
        return await asyncio.to_thread(self._app_state.orders, self._spec.deployment)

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
            if any(await self._ranks.all("files_changed")):
                self._ranks.end("its files have changed")
                raise StartupError("the model's files have changed again, and are loaded anew")

    async def _check_update(self) -> None:
        """A version that no gateway can serve must fail here, before it displaces a sound one."""
        others = await self._others()
        if any(g.state is GroupState.READY and g.version != self._listing.version for g in others):
            # In a process that ends, since a replica has no other use for the gateway's libraries.
            check: Any = ray.remote(num_cpus=0, max_calls=1)(self._spec.check_text)
            await check.remote(self._spec.config, self._info)

    async def _hear(self, pulse: Pulse) -> None:
        if pulse.nudged:
            self._nudged.set()
        if pulse.load is not None:
            self._load = pulse.load
        elif pulse.progress != self._progress:
            self._progress = pulse.progress
            await self._announce()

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
            await self._ranks.first.drain.remote(heirs, timeout)
        self._ranks.stop_watching()
        async with asyncio.timeout(_STOP_SECONDS):
            await self._ranks.all("stop")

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
            self._standing,
        )

    async def _announce(self) -> None:
        async with self._announcing:  # or an older record could overtake a newer one
            record = GroupRecord(self._listing, self._ranks.nodes, self._progress)
            await asyncio.to_thread(self._app_state.announce, record)
