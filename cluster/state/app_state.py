"""What the processes of one application know of each other, kept in Ray's key-value store.

No process of ours holds this state, so none is vital, and it survives the loss of the head wherever
Ray's own does. Each group writes its own record. A record counts only while the group's first rank
is a living named actor, so a group that was killed needs nobody to clean up after it.

Every method blocks on Ray's head.
"""

import secrets
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec
import ray
from msgspec import Struct

from kvmesh.cluster.config.roles import Role
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.errors import StartupError
from kvmesh.cluster.protocol.messages import GroupState
from kvmesh.cluster.ray_internals import RayKeyValues, WaitingKeyValues
from kvmesh.cluster.state.directory import AdapterChange, GroupListing
from kvmesh.cluster.state.orders import Orders

NAMESPACE = "kvmesh"


class GroupRecord(Struct, frozen=True):
    listing: GroupListing
    nodes: tuple[str, ...] = ()  # the Ray node of each rank
    progress: str = ""  # what a starting group is doing


class ModelRecord(Struct, frozen=True):
    """One of an endpoint's several models."""

    app: str
    part: str  # as `AppState` takes it
    deployment: str
    settings: str  # its `ServeConfig`, as JSON
    since: float = 0.0  # the Unix time of its first deployment

    @property
    def id(self) -> str:
        return _scope(self.app, self.part)

    def state(self) -> "AppState":
        return AppState(self.app, self.part)


class _Hold(Struct, frozen=True):
    replicas: int | None
    # The configured replicas, minimum and maximum. Deploying with others ends the hold.
    settings: tuple[int | None, int | None, int | None]


def any_group_lives() -> bool:
    """Whether the Ray cluster runs a group of any application."""
    return bool(_actor_names())


def occupied_nodes() -> list[str]:
    """The node of each rank that is to stay, in any application."""
    scopes = {name.rsplit("/", 2)[0] for name in _actor_names()}
    records = (record for scope in scopes for record in AppState(scope).groups())
    return [node for r in records if r.listing.state is not GroupState.DRAINING for node in r.nodes]


def scratch_folder() -> Path:
    """For this node's processes to share. It goes with Ray's own temporary files."""
    context = ray.get_runtime_context()
    return Path(context.get_temp_dir(), context.get_session_name(), NAMESPACE)


def _actor_names() -> set[str]:
    actors = ray.util.list_named_actors(all_namespaces=True)
    return {actor["name"] for actor in actors if actor["namespace"] == NAMESPACE}  # type: ignore[index]


def _settings(config: ServeConfig) -> tuple[int | None, int | None, int | None]:
    return config.replicas, config.min_replicas, config.max_replicas


def _scope(app: str, part: str) -> str:
    return f"{app}:{part}" if part else app


def _key(name: str, role: Role) -> str:
    return name if role is Role.BOTH else f"{name}-{role}"


def _agreed(deployment: str, name: str) -> str:
    return f"agreed/{deployment}/{name}"


class AppState:
    def __init__(self, app: str, part: str = "") -> None:
        """Each of an application's several models is a `part`, with a state of its own."""
        self._app = _scope(app, part)
        self._values = WaitingKeyValues(NAMESPACE)
        self.responses = RayKeyValues(f"{NAMESPACE}/{app}/responses")

    def rank_name(self, group: str, rank: int) -> str:
        """The name of a rank's actor, in `NAMESPACE`."""
        return f"{self._app}/{group}/{rank}"

    def announce(self, record: GroupRecord) -> None:
        """Call only once the group's first rank exists."""
        self._put(f"group/{record.listing.id}", msgspec.msgpack.encode(record))

    def withdraw(self, group: str) -> None:
        self._delete(f"group/{group}")

    def group(self, group: str) -> GroupRecord | None:
        """Its last record, though it may have died since."""
        data = self._get(f"group/{group}")
        return msgspec.msgpack.decode(data, type=GroupRecord) if data else None

    def groups(self) -> list[GroupRecord]:
        # Records first: one without a living rank afterwards is then dead, not merely new.
        stored = self._under("group/")
        living = _actor_names() if stored else set()
        records = []
        for group, data in sorted(stored.items()):
            if self.rank_name(group, 0) in living:
                records.append(msgspec.msgpack.decode(data, type=GroupRecord))
            else:
                self.withdraw(group)
        return records

    def hold(self, config: ServeConfig, replicas: int | None, role: Role = Role.BOTH) -> None:
        """Here and in `held`, `config` is the role's own."""
        self._put(_key("hold", role), msgspec.msgpack.encode(_Hold(replicas, _settings(config))))

    def held(self, config: ServeConfig, role: Role = Role.BOTH) -> int | None:
        data = self._get(_key("hold", role))
        hold = msgspec.msgpack.decode(data, type=_Hold) if data else None
        return hold.replicas if hold and hold.settings == _settings(config) else config.replicas

    def wake(self, role: Role = Role.BOTH) -> None:
        self._put(_key("wake", role), str(time.time_ns()).encode())

    def last_wake(self, role: Role = Role.BOTH) -> bytes | None:
        """Changes with each `wake`. Not a time to compare: the nodes' clocks may differ."""
        return self._get(_key("wake", role))

    def agree(self, deployment: str, name: str, propose: Callable[[], str]) -> str:
        """One value for all of a deployment's processes: that of the first to propose one."""
        key = _agreed(deployment, name)
        while (value := self._get(key)) is None:
            self._put(key, propose().encode(), overwrite=False)
        return value.decode()

    def keep_tenants(self, deployment: str, tenants: bytes) -> None:
        self._put(_agreed(deployment, "tenants"), tenants)

    def tenants(self, deployment: str) -> bytes | None:
        return self._get(_agreed(deployment, "tenants"))

    def orders(self, deployment: str) -> Orders:
        data = self._get(_agreed(deployment, "orders"))
        return msgspec.msgpack.decode(data, type=Orders) if data else Orders()

    def give_orders(self, deployment: str, orders: Orders) -> None:
        self._put(_agreed(deployment, "orders"), msgspec.msgpack.encode(orders))

    def note(self, deployment: str, name: str, value: str | None) -> None:
        """Replace a value of the kind that `agree` gives, or with None drop it."""
        if value is None:
            self._delete(_agreed(deployment, name))
        else:
            self._put(_agreed(deployment, name), value.encode())

    def noted(self, deployment: str, name: str) -> str | None:
        data = self._get(_agreed(deployment, name))
        return None if data is None else data.decode()

    def report_start_failure(
        self, part: str, error: BaseException, deployment: str = "", output: Sequence[str] = ()
    ) -> None:
        """Leave the reason why a group or gateway could not start, for `kvmesh serve` to show.

        A `deployment` is then `broken`, until one of its groups has started. Any lines of `output`
        follow the reason.
        """
        message = str(error)
        if not isinstance(error, StartupError):
            message = f"{part} could not start: {type(error).__name__}: {message}"
        self._put(
            "failure", "\n".join([" ".join(message.split()), *output]).encode(errors="replace")
        )
        if deployment:
            self._put("broken", f"{deployment} {message}".encode(errors="replace"))

    def broken(self, deployment: str) -> str | None:
        failed, _, message = (self._get("broken") or b"").decode().partition(" ")
        return message if failed == deployment else None

    def report_start(self, deployment: str) -> None:
        if self.broken(deployment):
            self._delete("broken")

    def attach(self, record: ModelRecord) -> None:
        """Put a model of another application behind this one's gateways."""
        self._put(f"model/{record.app}", msgspec.msgpack.encode(record))

    def attached(self) -> list[ModelRecord]:
        stored = self._under("model/").values()
        return [msgspec.msgpack.decode(data, type=ModelRecord) for data in stored]

    def detach(self, record: ModelRecord) -> None:
        self._delete(f"model/{record.app}")

    def change_adapter(self, name: str, change: AdapterChange | None) -> None:
        if change is None:
            self._delete(f"adapter/{name}")
        else:
            self._put(f"adapter/{name}", msgspec.msgpack.encode(change))
        self._put("adapters", secrets.token_bytes(8))

    def adapters_stamp(self) -> bytes | None:
        """Changes after each `change_adapter`."""
        return self._get("adapters")

    def adapter_changes(self) -> dict[str, AdapterChange]:
        stored = self._under("adapter/").items()
        return {name: msgspec.msgpack.decode(data, type=AdapterChange) for name, data in stored}

    def failure(self) -> str | None:
        data = self._get("failure")
        return data.decode() if data else None

    def share_report(self, gateway: str, report: bytes) -> None:
        self._put(f"report/{gateway}", report)

    def reports(self) -> dict[str, bytes]:
        return self._under("report/")

    def drop_report(self, gateway: str) -> None:
        self._delete(f"report/{gateway}")

    def forget(self) -> None:
        """Drop what an earlier run left, except the records of groups that still live."""
        self._delete("failure")
        self._delete("broken")
        for name in self._under("adapter/"):
            self.change_adapter(name, None)
        for role in Role:
            self._delete(_key("hold", role))
            self._delete(_key("wake", role))
        living = {record.listing.deployment for record in self.groups()}
        for key in self._under("agreed/"):
            if key.partition("/")[0] not in living:
                self._delete(f"agreed/{key}")

    def _get(self, key: str) -> bytes | None:
        return self._values.get(f"{self._app}/{key}")

    def _put(self, key: str, value: bytes, overwrite: bool = True) -> None:
        self._values.put(f"{self._app}/{key}", value, overwrite)

    def _delete(self, key: str) -> None:
        self._values.delete(f"{self._app}/{key}")

    def _under(self, prefix: str) -> dict[str, bytes]:
        names = self._values.names(f"{self._app}/{prefix}")
        return {name: data for name in names if (data := self._get(prefix + name)) is not None}
