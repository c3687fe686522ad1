"""A real gateway under uvicorn, in a thread, over groups that the test lists by hand. No Ray."""

import asyncio
import contextlib
import socket
import threading
import time

import httpx
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from kvmesh.cluster.config.roles import Role
from kvmesh.cluster.protocol.messages import GroupState
from kvmesh.cluster.state.directory import GroupListing
from kvmesh.router.gateway import Gateway
from tests.support.key_values import MemoryKeyValues


class StaticDirectory:
    """A `Directory` that the test changes. A group is anything with an `.info`."""

    def __init__(self, groups=(), holding=None):
        self.listings = {}
        self.holding = holding
        self.prefill_holding = None
        self.wakes = self.prefill_wakes = 0
        self.purges = []
        self.responses = MemoryKeyValues()
        self.away = False  # while set, every call raises, as when Ray's head is gone
        self.reports = {}
        self.listed_models = []
        self.changes = {}
        self.tenants = None
        for group in groups:
            self.add(group)

    def add(self, group, state=GroupState.READY, **fields):
        info = group.info
        self.listings[info.id] = GroupListing(info.id, state, info.ranks[0].pid, info, **fields)

    def announce(self, group_id):
        """List a group that has not loaded yet."""
        self.listings[group_id] = GroupListing(group_id, GroupState.STARTING, 0)

    def remove(self, group_id):
        del self.listings[group_id]

    async def models(self):
        self._reach()
        return list(self.listed_models)

    async def keep_tenants(self, deployment, tenants):
        self._reach()
        self.tenants = tenants

    async def adapter_changes(self):
        self._reach()
        return dict(self.changes)

    async def change_adapter(self, name, change):
        self._reach()
        self.changes = {k: v for k, v in (self.changes | {name: change}).items() if v is not None}

    async def groups(self):
        self._reach()
        return list(self.listings.values())

    async def wake(self, role=Role.BOTH):
        self._reach()
        self.wakes += role is Role.BOTH
        self.prefill_wakes += role is Role.PREFILL

    async def hold(self, replicas, role=Role.BOTH):
        self._reach()
        if role is Role.PREFILL:
            self.prefill_holding = replicas
        else:
            self.holding = replicas

    async def held(self, role=Role.BOTH):
        self._reach()
        return self.prefill_holding if role is Role.PREFILL else self.holding

    async def purge_disks(self, tenant, but):
        self._reach()
        self.purges.append((tenant, set(but)))
        return []

    async def exchange(self, gateway, report):
        self._reach()
        self.reports[gateway] = report
        return {other: data for other, data in self.reports.copy().items() if other != gateway}

    def _reach(self):
        if self.away:
            raise ConnectionError("the head is away")


def eventually(check, timeout=60):
    """Poll until `check()` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := check()):
        assert time.monotonic() < deadline, f"{check.__qualname__} was not true within {timeout} s"
        time.sleep(0.05)
    return value


@contextlib.contextmanager
def running_gateway(config, groups, context=None):
    """Yields the base URL once the ready groups are linked. `groups` may be a StaticDirectory.

    It listens on a free loopback port, whatever `config.host` and `config.port` say.
    """
    directory = groups if isinstance(groups, StaticDirectory) else StaticDirectory(groups)
    gateway = Gateway(config, directory, context)
    options = uvicorn.Config(gateway.app, lifespan="off", log_config=None, access_log=False)
    options.timeout_graceful_shutdown = 1
    server = uvicorn.Server(options)

    async def serve(listener):
        await gateway.start()
        try:
            await server.serve([listener])
        finally:
            await gateway.stop()

    def linked():
        for fleet in [host.fleet for host in gateway.hosts.current()]:
            listed = {
                g.id for g in fleet.directory.listings.values() if g.state is GroupState.READY
            }
            if listed - {g.id for g in fleet.registry.members.copy().values() if g.link}:
                return False
        return True

    # Naming the protocol makes asyncio set TCP_NODELAY on the accepted connections.
    with socket.socket(proto=socket.IPPROTO_TCP) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.listen(2048)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=asyncio.run, args=(serve(listener),), daemon=True)
        thread.start()
        try:
            eventually(lambda: server.started and linked())
            yield url
        finally:
            server.should_exit = True
            thread.join(60)


def cluster_groups(url, **options):
    """The groups of /admin/cluster, by id."""
    reply = httpx.get(f"{url}/admin/cluster", timeout=60, **options).raise_for_status()
    return {group["id"]: group for group in reply.json()["groups"]}


class Scrape:
    def __init__(self, text):
        self.text = text
        self.samples = [
            s for family in text_string_to_metric_families(text) for s in family.samples
        ]

    def total(self, name, **labels):
        """The sum of a metric's samples that have these labels. There must be one."""
        found = [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]
        assert found, f"/metrics has no {name} with {labels}"
        return sum(sample.value for sample in found)


def scrape(url):
    return Scrape(httpx.get(f"{url}/metrics", timeout=60).raise_for_status().text)
