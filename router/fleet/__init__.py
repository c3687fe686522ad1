"""The gateway's side of the groups: finding them, sending them requests, outliving them.

A request goes `wait_queue` -> `dispatcher` -> `link` -> group, and its tokens come back `link` ->
`discovery` -> `dispatcher` -> `generation`. Where a prefill group computes its prompt, `handovers`
keeps the group that will decode it informed. All of it runs on the gateway's event loop.
"""

from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.environment import SYSTEM_ENVIRONMENT, Environment
from kvmesh.cluster.state.directory import Directory
from kvmesh.router.fleet.clear_tracker import ClearTracker
from kvmesh.router.fleet.discovery import Discovery
from kvmesh.router.fleet.dispatcher import Dispatcher
from kvmesh.router.fleet.group_registry import GroupRegistry
from kvmesh.router.fleet.journal import Journal
from kvmesh.router.fleet.request_metrics import RequestMetrics


class Fleet:
    """One gateway's parts for one model. Each is made from those above it, and knows none below."""

    def __init__(
        self,
        config: ServeConfig,
        directory: Directory,
        env: Environment = SYSTEM_ENVIRONMENT,
        clears: ClearTracker | None = None,
        metrics: RequestMetrics | None = None,
    ) -> None:
        self.config = config
        self.directory = directory
        self.clock = clock = env.clock
        self.journal = journal = Journal(clock)
        self.metrics = metrics or RequestMetrics()
        self.clears = clears or ClearTracker()
        self.registry = registry = GroupRegistry(config, journal, env)
        self.dispatcher = Dispatcher(config, registry, journal, self.metrics, self.clears, clock)
        self.discovery = Discovery(config, directory, registry, self.dispatcher, env)
