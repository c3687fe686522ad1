"""Which groups exist, what they hold and how busy they are, as one gateway knows it.

The registry owns the index and the router, and feeds both with what `discovery` hears.
"""

import asyncio
from collections.abc import Container
from dataclasses import dataclass, field

from kvmesh.cluster.config.roles import Role
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.environment import Environment
from kvmesh.cluster.index import BlockIndex, CopyAdvice
from kvmesh.cluster.model_files.adapter import Adapter
from kvmesh.cluster.protocol.messages import (
    HEARTBEAT_SECONDS,
    GroupInfo,
    GroupState,
    Load,
    Snapshot,
    ToGroup,
    Update,
    WantSnapshot,
)
from kvmesh.cluster.state import rollout
from kvmesh.cluster.state.directory import GroupListing
from kvmesh.router.fleet.journal import EventKind, Journal
from kvmesh.router.fleet.link import Link
from kvmesh.router.routing import Policy, Router, TargetSettings

_QUIET_SECONDS = 3 * HEARTBEAT_SECONDS


@dataclass(eq=False)
class Member:
    """One group, as this gateway knows it."""

    listing: GroupListing
    link: Link | None = None  # set from a connection's first snapshot until it closes
    load: Load = field(default_factory=Load)
    snapshots: int = 0
    joined: bool = False  # it has been ready on this link
    listed: bool = True
    retiring: bool = False

    @property
    def id(self) -> str:
        return self.listing.id

    @property
    def info(self) -> GroupInfo:
        assert self.listing.info is not None, "the group has not loaded"
        return self.listing.info

    @property
    def state(self) -> GroupState:
        """Ready means that this gateway can send it work now. A lost group counts as draining."""
        if self.retiring or not self.listed or (self.link is None and self.snapshots):
            return GroupState.DRAINING
        unlinked = self.link is None and self.listing.state is not GroupState.ASLEEP
        return GroupState.STARTING if unlinked else self.listing.state

    @property
    def quiet(self) -> bool:
        """It has missed heartbeats, though not yet enough to be given up."""
        return self.link is None or self.link.silence > _QUIET_SECONDS

    def takes(self, adapter: Adapter | None) -> bool:
        """In a rolling update some groups may have no slots, or too small ones."""
        return adapter is None or adapter.rank <= self.info.adapter_rank

    def send(self, message: ToGroup) -> None:
        if self.link is not None:
            self.link.send(message)


class GroupRegistry:
    def __init__(
        self, config: ServeConfig, journal: Journal, env: Environment, policy: Policy | None = None
    ) -> None:
        """`policy` stands in for the one that `config` names."""
        self.members: dict[str, Member] = {}
        self._advice = CopyAdvice()
        self.index = BlockIndex(self._advice)
        self.router = Router(
            self.index, policy or config.routing_policy, env.seed, TargetSettings.of(config)
        )
        self.held: int | None = config.replicas
        self.prefill_held: int | None = config.prefill_replicas
        self.polled_at: float | None = None  # when the last answered poll began (monotonic)
        self.poll_wanted = asyncio.Event()
        self.directory_up = True
        self.failure: str | None = None  # why no group is to be expected; only among several models
        self.removed = False
        self._journal = journal
        self._clock = env.clock

    def ready(self, version: str | None = None, role: Role = Role.BOTH) -> list[Member]:
        """Of that version of the model, or of any. Prefill groups count only if asked for."""
        return [
            member
            for member in self.members.values()
            if member.listing.role is role
            and member.state is GroupState.READY
            and version in (None, member.listing.version)
        ]

    def serving(self, but: Container[str] = ()) -> str | None:
        """The version that new requests go to; None if no group is ready."""
        listings = [
            member.listing for member in self.ready() if member.info.model.version not in but
        ]
        return rollout.serving(listings, self._clock.time())

    def link_of(self, group_id: str) -> Link:
        """Raises `ConnectionError` if it has none."""
        member = self.members.get(group_id)
        if member is None or member.link is None:
            raise ConnectionError("its connection closed")
        return member.link

    def poll_soon(self) -> None:
        self.poll_wanted.set()

    def note_hold(self, replicas: int | None, role: Role = Role.BOTH) -> None:
        if role is Role.PREFILL:
            before, self.prefill_held, groups = self.prefill_held, replicas, "prefill groups"
        else:
            before, self.held, groups = self.held, replicas, "groups"
        if replicas != before:
            text = "returned to the autoscaler" if replicas is None else f"held at {replicas}"
            self._journal.note(EventKind.SCALE, f"the number of {groups} is {text}")

    def note_unlisted(self, listings: list[GroupListing]) -> None:
        """A group that is no longer listed stays a member until it is removed."""
        lives = {listing.id: listing.standing.life for listing in listings}
        for member in self.members.values():  # one that loads anew is another, under the same id
            member.listed = lives.get(member.id) == member.listing.standing.life

    def note_listings(self, listings: list[GroupListing], polled_at: float) -> None:
        self.polled_at = polled_at
        for listing in listings:
            if listing.id not in self.members or self.members[listing.id].listed:
                self._note_listing(listing)

    def retire(self, member: Member) -> None:
        if not member.retiring:
            member.retiring = True
            self._journal.note(EventKind.DRAINING, f"group {member.id} is draining")

    def remove(self, member: Member) -> None:
        member.listed = False
        del self.members[member.id]

    def note_left(self, member: Member) -> None:
        self._journal.note(EventKind.LEFT, f"group {member.id} has left")

    def load(self, member: Member, link: Link, snapshot: Snapshot) -> None:
        """A connection's first snapshot makes it the member's link."""
        info = member.info
        if member.link is None:
            self.index.add_group(info.id, info.layout, info.store_id)
            self.router.add_group(info.id, info.layout, info.pool_tokens, info.max_num_seqs)
        member.link = link
        member.snapshots += 1
        if self.index.load(info.id, snapshot):
            link.send(WantSnapshot())
        self._observe(member, snapshot.load, None)
        self._note_if_joined(member)

    def apply(self, member: Member, update: Update) -> None:
        if self.index.apply(member.id, update):
            member.send(WantSnapshot())
        self._observe(member, update.load, update.submits)

    def unlink(self, member: Member, reason: str) -> None:
        member.link, member.joined = None, False
        member.load = Load(counters=member.load.counters)
        self.router.remove_group(member.id)
        self.index.remove_group(member.id)
        if member.listed and not (member.retiring or member.listing.refusal):
            self._journal.note(EventKind.LOST, f"group {member.id} was lost: {reason}")

    def send_advice(self) -> None:
        for group_id, copies in self._advice.take().items():
            if member := self.members.get(group_id):
                member.send(copies)

    def _note_listing(self, listing: GroupListing) -> None:
        member = self.members.get(listing.id)
        if listing.refusal and not (member and member.listing.refusal):
            self._journal.note(EventKind.REFUSED, listing.refusal)
        if member is None:
            member = self.members[listing.id] = Member(listing)
            if listing.state is GroupState.STARTING:
                self._journal.note(EventKind.STARTING, f"group {member.id} is starting")
        elif listing.info is not None or member.listing.info is None:
            member.listing = listing
        if listing.state is GroupState.DRAINING:
            self.retire(member)
        self._note_if_joined(member)

    def _note_if_joined(self, member: Member) -> None:
        if member.state is GroupState.READY and not member.joined:
            member.joined, spans = True, self.index.spans(member.id)
            cache = f"{spans:,} spans cached" if spans else "an empty cache"
            self._journal.note(EventKind.JOINED, f"group {member.id} joined with {cache}")

    def _observe(self, member: Member, load: Load, submits: int | None) -> None:
        member.load = load
        self.router.observe(member.id, load, submits)
        if load.state is GroupState.DRAINING:
            self.retire(member)
