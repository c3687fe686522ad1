"""Polls the directory for groups, and keeps a link open to each one that has loaded.

What arrives goes to the group registry, and then to the dispatcher. Links outlive the directory:
while it is away, the known groups go on serving.
"""

import asyncio
import contextlib
import logging
from functools import partial

from kvmesh.cluster.config.roles import Role
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.environment import Environment
from kvmesh.cluster.protocol.messages import HEARTBEAT_SECONDS, Snapshot, Update
from kvmesh.cluster.state.directory import Directory
from kvmesh.router.fleet.disk_lists import DiskLists
from kvmesh.router.fleet.dispatcher import Dispatcher
from kvmesh.router.fleet.group_registry import GroupRegistry, Member
from kvmesh.router.fleet.link import Link

log = logging.getLogger(__name__)

DIRECTORY_TIMEOUT = 10.0
_POLL_SECONDS = 1.0
_EAGER_POLL_SECONDS = 0.25  # while no group is ready
ADVICE_SECONDS = 0.1
_RECONNECT_SECONDS = (0.05, 1.0)  # the first pause and the longest


class Discovery:
    def __init__(
        self,
        config: ServeConfig,
        directory: Directory,
        registry: GroupRegistry,
        dispatcher: Dispatcher,
        env: Environment,
    ) -> None:
        self.disks = DiskLists(registry)
        self._deadline = max(config.health_timeout, 2 * HEARTBEAT_SECONDS)
        self._has_prefill_groups = config.has_prefill_groups
        self._directory = directory
        self._registry = registry
        self._dispatcher = dispatcher
        self._clock = env.clock
        self._connect = env.connect
        self._link_tasks: dict[Member, asyncio.Task[None]] = {}

    async def run(self) -> None:
        """Follow the cluster until cancelled."""
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._follow_directory())
                tasks.create_task(self._advise())
                tasks.create_task(self.disks.run())
        finally:
            await asyncio.gather(*map(self._remove, list(self._registry.members.values())))

    async def linked(self, seconds: float) -> None:
        """List the groups anew, and wait at most that long for a link to each that has loaded."""
        registry, began = self._registry, self._clock.monotonic()
        registry.poll_soon()
        while self._clock.monotonic() < began + seconds:
            listed = registry.polled_at is not None and registry.polled_at >= began
            unlinked = any(member.listed and not member.link for member in self._link_tasks)
            if (listed or not registry.directory_up) and not unlinked:
                return
            await asyncio.sleep(_RECONNECT_SECONDS[0] / 5)

    async def hold(self, replicas: int | None, role: Role = Role.BOTH) -> None:
        async with asyncio.timeout(DIRECTORY_TIMEOUT):
            await self._directory.hold(replicas, role)
        self._registry.note_hold(replicas, role)
        self._registry.poll_soon()

    async def _follow_directory(self) -> None:
        registry = self._registry
        while True:
            registry.poll_wanted.clear()
            try:
                await self._poll()
            except Exception as error:  # Ray's errors, which this package cannot name
                if registry.directory_up:
                    log.warning("cannot list the groups; keeping the known ones: %r", error)
                registry.directory_up = False
            else:
                if not registry.directory_up:
                    log.info("the groups can be listed again")
                registry.directory_up = True
            self._dispatcher.review()
            pause = _POLL_SECONDS if registry.ready() else _EAGER_POLL_SECONDS
            with contextlib.suppress(TimeoutError):
                # Not `wait_for`: in Python 3.11 it can swallow the cancellation that stops us.
                async with asyncio.timeout(pause):
                    await registry.poll_wanted.wait()

    async def _poll(self) -> None:
        registry, began = self._registry, self._clock.monotonic()
        async with asyncio.timeout(DIRECTORY_TIMEOUT):
            listings = await self._directory.groups()
            registry.note_hold(await self._directory.held())
            if self._has_prefill_groups:
                registry.note_hold(await self._directory.held(Role.PREFILL), Role.PREFILL)
        registry.note_unlisted(listings)
        for member in list(registry.members.values()):
            if not member.listed and not self._dispatcher.uses(member):
                await self._remove(member)
                if not any(listing.id == member.id for listing in listings):
                    registry.note_left(member)
        registry.note_listings(listings, began)
        for member in registry.members.values():
            if member.listing.info is not None and member not in self._link_tasks:
                self._link_tasks[member] = asyncio.create_task(self._keep_linked(member))
        if self._dispatcher.waiting and not registry.ready():
            async with asyncio.timeout(DIRECTORY_TIMEOUT):
                await self._directory.wake()
        if self._dispatcher.handovers.take_missed():
            async with asyncio.timeout(DIRECTORY_TIMEOUT):
                await self._directory.wake(Role.PREFILL)

    async def _remove(self, member: Member) -> None:
        self._registry.remove(member)
        if task := self._link_tasks.pop(member, None):
            task.cancel()
            await asyncio.wait([task])

    async def _keep_linked(self, member: Member) -> None:
        first_pause, longest_pause = _RECONNECT_SECONDS
        pause = first_pause
        while True:
            snapshots = member.snapshots
            try:
                await self._link(member)
            except OSError as error:
                # Expected of a dead group that is still listed; otherwise likely a firewall.
                level = logging.DEBUG if snapshots or pause > first_pause else logging.WARNING
                address = f"{member.info.host}:{member.info.port}"
                log.log(level, "cannot reach group %s at %s: %r", member.id, address, error)
            pause = first_pause if member.snapshots > snapshots else min(2 * pause, longest_pause)
            await asyncio.sleep(pause)

    async def _link(self, member: Member) -> None:
        """Connect, and return when the connection has closed."""
        info = member.info
        on_message, on_close = partial(self._on_message, member), partial(self._on_close, member)
        link = Link(info.secret, self._deadline, self._clock, on_message, on_close)
        async with asyncio.timeout(self._deadline):
            await self._connect(link, info.host, info.port)
        try:
            await link.closed.wait()
        finally:
            link.close("the gateway let it go")

    def _on_message(self, member: Member, link: Link, message: Snapshot | Update) -> None:
        if isinstance(message, Snapshot):
            joining = member.link is None
            self._registry.load(member, link, message)
            if joining:
                self._dispatcher.review()
        elif member.link is not None:  # else the first snapshot is to come, and will cover it
            self._dispatcher.hear(member, message)

    def _on_close(self, member: Member, reason: str) -> None:
        if member.link is None:
            log.debug("group %s sent no snapshot: %s", member.id, reason)
            return
        self._registry.unlink(member, reason)
        self._dispatcher.lost(member)
        self._registry.poll_soon()

    async def _advise(self) -> None:
        while True:
            await asyncio.sleep(ADVICE_SECONDS)
            self._registry.send_advice()
