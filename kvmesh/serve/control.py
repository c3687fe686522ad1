"""Gives a deployment's groups their orders through Ray, and waits until they are carried out."""

import asyncio
import contextlib
import secrets
from collections.abc import Iterable
from typing import Any

import ray
from msgspec.structs import replace
from ray.exceptions import RayActorError, RayTaskError

from kvmesh.cluster.config.roles import Role
from kvmesh.cluster.errors import RequestError, StartupError
from kvmesh.cluster.protocol.messages import GroupState
from kvmesh.cluster.state.app_state import NAMESPACE, AppState, GroupRecord
from kvmesh.cluster.state.directory import GroupListing
from kvmesh.cluster.state.orders import Announced, Orders, Trainer, Weights, is_behind

_POLL_SECONDS = 0.03


class RayControl:
    """Implements `Control`."""

    def __init__(self, app_state: AppState, deployment: str) -> None:
        self._state, self._deployment = app_state, deployment

    async def load(self, source: str) -> None:
        groups = await self._settled()
        # One rank on each node, and the first alone, so that all take one commit from the hub.
        ranks = {node: (g.listing.id, n) for g in groups for n, node in enumerate(g.nodes)}
        first, *others = ranks.values()
        (revision,) = await self._ask([first], "check_weights", source, None)
        await self._ask(others, "check_weights", source, revision)
        await self._serve(Weights(secrets.token_hex(8), source, revision))

    async def sleep(self, asleep: bool) -> None:
        await self._groups()
        await self._carry_out(replace(await self._orders(), asleep=asleep, failure=None))

    async def is_sleeping(self) -> bool:
        return (await self._orders()).asleep

    async def join(self, trainer: Trainer) -> None:
        group, count = (await self._settled())[0], trainer.world_size - trainer.rank_offset
        if count > len(group.nodes):
            raise RequestError(
                f"From 'rank_offset' on there are {count} ranks, and a group has "
                f"{len(group.nodes)}. One is enough, however many groups there are.",
                param="world_size",
            )
        name = group.listing.id
        joins = (
            self._ask([(name, n)], "join_trainer", trainer, trainer.rank_offset + n)
            for n in range(count)
        )
        await asyncio.gather(*joins)
        await asyncio.to_thread(
            self._state.note, self._deployment, _key(trainer.group_name), f"{name} {count}"
        )

    async def receive(self, group_name: str, tensors: list[Announced], last: bool) -> bool:
        ranks, served = await self._receivers(group_name), (await self._orders()).weights
        weights, *_ = await self._ask(ranks, "receive", group_name, tensors, last, served)
        if weights is not None:
            await self._serve(weights)
        return weights is not None

    async def leave(self, group_name: str) -> None:
        ranks = await self._receivers(group_name)
        await asyncio.to_thread(self._state.note, self._deployment, _key(group_name), None)
        with contextlib.suppress(RequestError):  # they have gone already
            await self._ask(ranks, "leave_trainer", group_name)

    async def _receivers(self, group_name: str) -> list[tuple[str, int]]:
        noted = await asyncio.to_thread(self._state.noted, self._deployment, _key(group_name))
        if noted is None:
            message = f"No process group is named '{group_name}'. Call /init_weights_update_group."
            raise RequestError(message, param="group_name", status=404)
        group, count = noted.split()
        return [(group, rank) for rank in range(int(count))]

    async def _serve(self, weights: Weights) -> None:
        await self._groups()
        before = await self._orders()
        await self._carry_out(Orders(weights, before.asleep))
        for role in Role:
            name = before.weights.fingerprint_name(role)
            await asyncio.to_thread(self._state.note, self._deployment, name, None)

    async def _carry_out(self, orders: Orders) -> None:
        await asyncio.to_thread(self._state.give_orders, self._deployment, orders)
        told = None
        while True:
            standing, groups = await self._orders(), await self._groups()
            if standing != told:
                await asyncio.to_thread(self._nudge, [group.listing.id for group in groups])
                told = standing
            if standing != orders and standing.failure is None:
                raise RequestError("Another call has changed the orders meanwhile.", status=409)
            listings = [group.listing for group in groups]
            if not any(is_behind(each, standing) or _lags(each, standing) for each in listings):
                break
            await asyncio.sleep(_POLL_SECONDS)
        if standing != orders:
            raise _refusal(f"the weights before are served again, since {standing.failure}")
        if refusals := [each.refusal for each in listings if each.refusal and each.info is None]:
            raise _refusal(refusals[0])

    async def _orders(self) -> Orders:
        return await asyncio.to_thread(self._state.orders, self._deployment)

    async def _groups(self) -> list[GroupRecord]:
        groups = await asyncio.to_thread(self._state.groups)
        others = [g.listing for g in groups if g.listing.deployment != self._deployment]
        if any(each.state is not GroupState.DRAINING for each in others):
            raise RequestError("A deployment is under way.", status=409, retry_after=5)
        return [group for group in groups if group.listing.deployment == self._deployment]

    async def _settled(self) -> list[GroupRecord]:
        """Those whose ranks can be asked. It waits for one that is starting."""
        while groups := await self._groups():
            if found := [group for group in groups if _can_be_asked(group)]:
                return sorted(found, key=lambda group: group.listing.role is Role.PREFILL)
            await asyncio.sleep(10 * _POLL_SECONDS)
        raise RequestError("No group is running.", status=503, code="unavailable", retry_after=5)

    def _nudge(self, groups: list[str]) -> None:
        for group in groups:
            with contextlib.suppress(ValueError):  # it has gone
                self._actor(group, 0).nudge.remote()

    def _actor(self, group: str, rank: int) -> Any:
        return ray.get_actor(self._state.rank_name(group, rank), NAMESPACE)

    async def _ask(self, ranks: Iterable[tuple[str, int]], method: str, *args: Any) -> list[Any]:
        try:
            actors = await asyncio.to_thread(lambda: [self._actor(*each) for each in ranks])
            return await asyncio.gather(*(getattr(each, method).remote(*args) for each in actors))
        except RayTaskError as error:
            cause = error.cause
            raise _refusal(str(cause) if isinstance(cause, StartupError) else repr(cause)) from None
        except (ValueError, RayActorError):
            message = (
                "The group that was asked has gone. Join any process group anew, and try again."
            )
            raise RequestError(message, status=503, code="unavailable", retry_after=1) from None


def _can_be_asked(group: GroupRecord) -> bool:
    listing = group.listing
    settled = listing.state in (GroupState.READY, GroupState.ASLEEP)
    return settled or listing.standing.turning or listing.refusal is not None


def _lags(listing: GroupListing, orders: Orders) -> bool:
    """It could not load the weights before, and has yet to try these."""
    other = listing.standing.outdated_by(orders)
    return listing.refusal is not None and listing.info is None and other


def _key(group_name: str) -> str:
    return f"trainer/{group_name}"


def _refusal(problem: str) -> RequestError:
    return RequestError(f"The update failed: {problem.rstrip('.')}.", code="update_failed")
