"""`kvmesh serve` from start to finish: check, get a Ray cluster, deploy, await a signal, drain."""

import contextlib
import logging
import os
import signal
import warnings
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from types import FrameType

from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.config.sources import with_absolute_paths
from kvmesh.cluster.config.tenants import read_tenants
from kvmesh.cluster.logs import LOG_LINE
from kvmesh.cluster.model_files.checkpoint import fetch_metadata
from kvmesh.cluster.model_files.draft_files import draft_settings, naming_draft
from kvmesh.local.child import PARENT_VARIABLE
from kvmesh.local.joined_ray import joined_ray
from kvmesh.local.private_ray import prepare_environment, private_ray, short_temp_folder
from kvmesh.local.reaper import reaped
from kvmesh.local.terminal import Terminal
from kvmesh.serve.shared_port import SharedPort

_QUIET_RAY = {
    # Of all that the cluster's processes write, only kvmesh's own log lines reach the terminal.
    "RAY_DEDUP_LOGS_ALLOW_REGEX": LOG_LINE,
    "RAY_DEDUP_LOGS_SKIP_REGEX": "^",
    "RAY_DISABLE_WORKER_LOG_PREFIX": "1",
    "RAY_SCHEDULER_EVENTS": "0",
    "RAY_SERVE_LOG_TO_STDERR": "0",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}
_PATH_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HF_TOKEN_PATH", "XDG_CACHE_HOME")


class StopRequest:
    """The first SIGINT or SIGTERM asks for a drain; a second one for no further waiting."""

    def __init__(self) -> None:
        self._signals = 0
        self._parent = os.environ.pop(PARENT_VARIABLE, None)
        self.listen()

    def listen(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN or number is not signal.SIGHUP:
                signal.signal(number, self._count)

    def asked(self) -> bool:
        orphaned = self._parent is not None and self._parent != str(os.getppid())
        return self._signals > 0 or orphaned

    def insisted(self) -> bool:
        return self._signals > 1

    def _count(self, number: int, frame: FrameType | None) -> None:
        self._signals += 1


def serve_until_stopped(config: ServeConfig) -> None:
    config = with_absolute_paths(config)
    if config.log_level != "debug":
        _quieten_ray()
    terminal, port = Terminal(), None
    if config.address is None:
        prepare_environment()
        if config.tenants is not None:
            read_tenants(Path(config.tenants), config.key_digests)
        # An existing cluster's nodes may have ports, folders and hub access that we lack.
        port = SharedPort(config.host, config.port)
        if config.models is None:  # of several, one may fail and the others serve
            _fetch_early(config, terminal)
    stop = StopRequest()
    logs = contextlib.nullcontext() if config.log_level == "debug" else terminal.holding_logs()
    with logs, _working_folder() as folder, _ray(config, folder, terminal):
        stop.listen()  # Ray has put in handlers of its own
        from kvmesh.local.deployment import Deployment

        logging.getLogger("ray.serve").setLevel(logging.CRITICAL)
        if port is not None:
            port.offer(folder)
        deployment = Deployment(config, terminal, port)
        deployment.run(stop.asked, stop.insisted)


def _fetch_early(config: ServeConfig, terminal: Terminal) -> None:
    with terminal.step(f"Reading {config.model_name}"):
        fetch_metadata(config)
    asked = config.speculative_config
    if asked and asked.model and asked.num_speculative_tokens != 0:
        with terminal.step(f"Reading {asked.model}"), naming_draft():
            fetch_metadata(draft_settings(config))


def _quieten_ray() -> None:
    for name, value in _QUIET_RAY.items():
        os.environ.setdefault(name, value)
    warnings.filterwarnings("ignore", module=r"ray\b")


@contextlib.contextmanager
def _working_folder() -> Iterator[Path]:
    """Ray puts its driver's folder on every worker's import path, so move to an empty one."""
    for name in _PATH_VARIABLES:
        if os.environ.get(name):
            os.environ[name] = os.path.abspath(os.path.expanduser(os.environ[name]))
    folder = short_temp_folder()
    with reaped(folder) as mark, contextlib.chdir(folder):
        os.environ.update(mark)
        yield folder


@contextlib.contextmanager
def _ray(config: ServeConfig, folder: Path, terminal: Terminal) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if config.address is not None:
            with terminal.step(f"Joining Ray at {config.address}"):
                stack.enter_context(joined_ray(config.address))
        else:
            cpu_only_torch = metadata.version("torch").endswith("+cpu")
            devices = {each.device for each in config.served}
            use_gpus = "cuda" in devices or ("auto" in devices and not cpu_only_torch)
            with terminal.step("Starting a private Ray cluster"):
                stack.enter_context(private_ray(folder, use_gpus))
        yield
