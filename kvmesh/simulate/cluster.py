"""A simulated cluster: one of the product's gateways, without its HTTP, before simulated groups."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import cast

from kvmesh.cluster.cache.format import CacheFormat
from kvmesh.cluster.cache.identity import CacheRepresentation
from kvmesh.cluster.cache.layout import HIDDEN_LANE, CacheLayout, Lane, LaneKind
from kvmesh.cluster.config.roles import Role
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.environment import SYSTEM_ENVIRONMENT
from kvmesh.cluster.model_files.served_model import ServedModel
from kvmesh.cluster.protocol.messages import GroupInfo, GroupState, Snapshot, ToGateway, Update
from kvmesh.cluster.protocol.request import Delta
from kvmesh.cluster.state.directory import GroupListing
from kvmesh.router.fleet.clear_tracker import ClearTracker
from kvmesh.router.fleet.discovery import ADVICE_SECONDS
from kvmesh.router.fleet.dispatcher import Dispatcher
from kvmesh.router.fleet.group_registry import GroupRegistry
from kvmesh.router.fleet.journal import Journal
from kvmesh.router.fleet.link import Link
from kvmesh.router.fleet.request_metrics import RequestMetrics
from kvmesh.router.routing import Policy
from kvmesh.simulate.device import Decoded
from kvmesh.simulate.group import SimulatedGroup
from kvmesh.simulate.scenario import Scenario
from kvmesh.simulate.timeline import Timeline

_LANES = Lane(LaneKind.PAGED, CacheRepresentation.KEY_VALUE, (0,), 1), HIDDEN_LANE
_MODEL = ServedModel("simulated", "simulated")


class SimulatedCluster:
    def __init__(
        self,
        scenario: Scenario,
        block_size: int,
        policy: Policy,
        timeline: Timeline,
        heard: Callable[[list[Delta]], None],
    ) -> None:
        """`heard` gets every message's deltas, after the gateway has taken them."""
        config = ServeConfig(
            max_waiting=scenario.max_waiting,
            prefill_replicas=scenario.prefill_groups or None,
            first_token_ms=1000 * scenario.fair_first_token_seconds,
            prompt_token_ms=1000 * scenario.prompt_token_seconds,
            token_ms=1000 * scenario.token_seconds,
        )
        journal, env = Journal(timeline), replace(SYSTEM_ENVIRONMENT, clock=timeline, seed=0)
        self.metrics = RequestMetrics()
        self._registry = registry = GroupRegistry(config, journal, env, deepcopy(policy))
        self.dispatcher = Dispatcher(
            config, registry, journal, self.metrics, ClearTracker(), timeline
        )
        self.decoded = Decoded()
        self.groups: dict[str, SimulatedGroup] = {}
        self._timeline, self._delay, self._heard = timeline, scenario.event_delay, heard
        self._advised_at = 0.0

        layout = CacheLayout(CacheFormat(_MODEL.weights, block_size), _LANES, 1)
        roles = [Role.BOTH] * scenario.groups + [Role.PREFILL] * scenario.prefill_groups
        listings = []
        for number, role in enumerate(roles):
            own = scenario.for_prefill_groups() if role is Role.PREFILL else scenario
            name = str(number)
            tell = partial(self._tell, name)
            group = SimulatedGroup(own, layout, timeline, self.decoded, self.groups, tell)
            self.groups[name] = group
            listings.append(GroupListing(name, GroupState.READY, 0, _info(name, group), role=role))
        registry.note_listings(listings, 0.0)
        timeline.run_until(self._delay)

    def _tell(self, name: str, message: ToGateway) -> None:
        self._timeline.at(self._timeline.now + self._delay, partial(self._hear, name, message))

    def _hear(self, name: str, message: ToGateway) -> None:
        member = self._registry.members[name]
        if isinstance(message, Update):
            self.dispatcher.hear(member, message)
            self._heard(message.deltas)
        elif isinstance(message, Snapshot):
            self._registry.load(member, cast(Link, self.groups[name]), message)
        if self._timeline.now >= self._advised_at + ADVICE_SECONDS:
            self._advised_at = self._timeline.now
            self._registry.send_advice()


def _info(name: str, group: SimulatedGroup) -> GroupInfo:
    return GroupInfo(
        id=name,
        host="",
        port=0,
        secret="",
        model=_MODEL,
        layout=group.cache.layout,
        ranks=(),
        vocab_size=2**32,
        max_model_len=group.limits.max_model_len,
        pool_tokens=group.limits.max_model_len,
        pool_bytes=0,
        max_num_seqs=group.limits.max_seqs,
        device="",
        dtype="",
        kernels="",
    )
