"""Deploys the application on a connected Ray cluster, follows its start, and takes it down."""

import contextlib
import time
from collections.abc import Callable, Iterator

import httpx
import ray
from pydantic import SecretStr
from ray import serve
from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import RayServeException
from ray.serve.schema import ApplicationStatusOverview

from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.errors import StartupError
from kvmesh.cluster.protocol.messages import GroupState
from kvmesh.cluster.ray_internals import begin_deleting
from kvmesh.cluster.state.app_state import AppState
from kvmesh.local import admin_key, joined_ray
from kvmesh.local.readiness import ModelStart, has_started
from kvmesh.local.terminal import Terminal, base_url
from kvmesh.serve.app import bind, parts_of
from kvmesh.serve.ingress import with_serve_address
from kvmesh.serve.resources import Capacity, fit_all
from kvmesh.serve.shared_port import SharedPort
from kvmesh.worker.serve.replica import RETIRE_SLACK_SECONDS

APP_NAME = "kvmesh"
_POLL_SECONDS = 0.2
_WATCH_SECONDS = 5.0
# The proxy of a joined cluster may be out of this machine's reach, so the wait is short.
_HEALTH_SECONDS = 10.0
# How long Ray may take to find or add nodes for the next group.
_PLACEMENT_SECONDS = 900


class Deployment:
    def __init__(self, config: ServeConfig, terminal: Terminal, port: SharedPort | None) -> None:
        """A private cluster has a `port` of its own. A joined one is reached through Serve's."""
        self._made_key = admin_key.new_key() if config.needs_key and not config.admin_key else None
        if self._made_key:
            config = config.model_copy(update={"admin_key": SecretStr(self._made_key)})
        self._config = config
        self._port = port
        self._terminal = terminal
        self._app_state = AppState(APP_NAME)
        self._models = [
            ModelStart(each, part, AppState(APP_NAME, part))
            for part, each in parts_of(config).items()
        ]

    def run(self, stop_asked: Callable[[], bool], stop_insisted: Callable[[], bool]) -> None:
        if stop_asked():
            return
        if self._port is None:
            joined_ray.refuse_to_replace(APP_NAME)
        capacity = Capacity.of_cluster()
        fit_all(self._config.served, capacity)  # refuse before anything is started
        with self._terminal.step("Starting Ray Serve"):
            self._start_serve()
            self._deploy(capacity)
        served = False
        try:
            # The key is withdrawn before the drain, which frees the port for any other server.
            with self._sharing_made_key() as link:
                with self._terminal.step("Starting the groups"):
                    served = self._wait_until_ready(stop_asked)
                if served:
                    self._terminal.ready(self._config, self._models, link)
                    self._watch(stop_asked)
        except RayError as error:
            raise StartupError(f"lost the Ray cluster: {type(error).__name__}") from error
        except StartupError:
            self._remove_from_joined_cluster()
            raise
        if served:
            with self._terminal.step("Draining; interrupt again to stop at once"):
                self._drain(stop_insisted)
        else:
            self._remove_from_joined_cluster()

    @contextlib.contextmanager
    def _sharing_made_key(self) -> Iterator[str | None]:
        """Yields a link that opens the page, if there is one that may be printed."""
        if self._made_key is None:
            yield None
            return
        host = self._config.host if self._port else joined_ray.head_host(self._config.host)
        if host is None:
            self._terminal.warn("/admin can be reached only on Ray's head; set KVMESH_ADMIN_KEY")
            yield None
            return
        made, page = admin_key.key_for(self._made_key, host, self._config.port), None
        with contextlib.ExitStack() as stack:
            try:
                page = stack.enter_context(admin_key.kept(made))
            except OSError as error:
                self._terminal.warn(
                    f"`kvmesh status` will not find the admin key ({error}); set KVMESH_ADMIN_KEY"
                )
            yield self._terminal.admin_link(made.link, page)

    def _start_serve(self) -> None:
        config = self._config
        if self._port is None:
            joined_ray.check_port(config)
        proxies = "HeadOnly" if config.gateways == 1 else "EveryNode"
        try:
            serve.start(
                proxy_location="Disabled" if self._port else proxies,
                http_options={"host": config.host, "port": config.port},
                logging_config={"log_level": "WARNING", "enable_access_log": False},
            )
        except RayTaskError as error:
            raise StartupError(
                f"cannot listen on {config.host}:{config.port}: {error.cause}"
            ) from None
        except TimeoutError as error:
            raise StartupError(f"Ray Serve did not start: {error}") from None
        if self._port is None:  # where Serve was running already, it keeps its address
            self._config = with_serve_address(config)
            joined_ray.check_exposure(config, self._config)

    def _deploy(self, capacity: Capacity) -> None:
        self._forget()
        port_at = self._port.offered_at if self._port else None
        target = serve.RunTarget(bind(self._config, capacity, port_at), name=APP_NAME)
        try:
            serve.run_many(
                [target],
                wait_for_ingress_deployment_creation=False,
                wait_for_applications_running=False,
            )
        except RayServeException as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            raise StartupError(f"Ray Serve refused the application: {cause}") from None
        if self._port is None:
            joined_ray.mark_as_ours(APP_NAME)

    def _wait_until_ready(self, stop_asked: Callable[[], bool]) -> bool:
        last_busy = time.monotonic()
        while not stop_asked():
            if has_started(self._models, self._app_state, self._status()):
                self._wait_for_health()
                return True
            sound = [model for model in self._models if not model.failure]
            starting = [(m, group) for m in sound for group in m.in_state(GroupState.STARTING)]
            if starting:
                (model, group), last_busy = starting[0], time.monotonic()
                named = f" for {model.config.model_name}" * bool(model.part)
                self._terminal.progress((group.progress or "starting the ranks") + named)
            elif not all(model.loaded for model in sound):
                self._await_room(time.monotonic() - last_busy)
            time.sleep(_POLL_SECONDS)
        return False

    def _await_room(self, waited: float) -> None:
        if waited > _PLACEMENT_SECONDS:
            raise StartupError(
                f"the Ray cluster found no room for a group in {_PLACEMENT_SECONDS // 60} minutes; "
                "see `ray status`"
            )
        if waited > 2 * _WATCH_SECONDS and self._config.address is not None:
            self._terminal.progress("waiting for Ray to find or add a node for a group")

    def _wait_for_health(self) -> None:
        deadline = time.monotonic() + _HEALTH_SECONDS
        expected = any(each.initial_groups for each in self._config.served)
        with httpx.Client(base_url=base_url(self._config), trust_env=False, verify=False) as client:
            while time.monotonic() < deadline:
                try:
                    status = client.get("/health").status_code
                except httpx.TransportError:
                    status = None
                if status == 200 or (status == 503 and not expected):
                    return
                time.sleep(_POLL_SECONDS / 4)

    def _watch(self, stop_asked: Callable[[], bool]) -> None:
        """Until asked to stop, pass on why later groups cannot start, and notice a lost cluster."""
        checked = time.monotonic()
        states = {"": self._app_state} | {
            m.config.model_name: m.state for m in self._models if m.part
        }
        shown = {model.config.model_name: model.failure for model in self._models}
        while not stop_asked():
            time.sleep(_POLL_SECONDS)
            if time.monotonic() - checked > _WATCH_SECONDS:
                checked = time.monotonic()
                if self._port is None:  # it is costly, and nobody else can reach a private cluster
                    self._status()
                elif not any(node["Alive"] for node in ray.nodes()):  # nothing would start again
                    raise StartupError("lost the Ray cluster: its raylet has ended")
                for name, state in states.items():
                    if (failure := state.failure()) and failure != shown.get(name):
                        shown[name] = failure
                        self._terminal.warn(f"{name}: {failure}" if name else failure)

    def _forget(self) -> None:
        for state in (self._app_state, *(model.state for model in self._models if model.part)):
            state.forget()

    def _status(self) -> ApplicationStatusOverview:
        status = serve.status().applications.get(APP_NAME)
        if status is None:
            raise StartupError("the application was deleted from the Ray cluster")
        return status

    def _drain(self, stop_insisted: Callable[[], bool]) -> None:
        if self._port is not None:
            self._port.close()
        begin_deleting(APP_NAME)
        longest = max(each.drain_timeout for each in (self._config, *self._config.served))
        deadline = time.monotonic() + longest + RETIRE_SLACK_SECONDS + 5
        while APP_NAME in serve.status().applications:
            if stop_insisted() or time.monotonic() > deadline:
                break
            time.sleep(_POLL_SECONDS)
        else:
            self._forget()
        self._app_state.responses.delete_all()  # a joined cluster would keep them

    def _remove_from_joined_cluster(self) -> None:
        if self._config.address is not None and ray.is_initialized():
            begin_deleting(APP_NAME)
            self._app_state.responses.delete_all()
            serve.status()  # the request above is lost if we disconnect before it is sent
