"""What a deployment's groups are to do at run time: which weights to serve, or to sleep.

Orders rest in Ray's store and each group follows them by itself. So they are carried out whatever
becomes of the gateway that gave them, and they hold for groups that start later.
"""

from collections.abc import Iterable
from typing import Protocol

from msgspec import Struct

from kvmesh.cluster.config.roles import Role
from kvmesh.cluster.protocol.messages import GroupState

_TURNS = 4  # a quarter of the groups change their weights at a time


class Weights(Struct, frozen=True):
    """The first group to load them settles their fingerprint, which all others must then find."""

    id: str = ""  # empty for those that the settings name
    source: str | None = None  # a folder or a hub name; None if a trainer sent them
    revision: str | None = None

    def fingerprint_name(self, role: Role) -> str:
        """Under which the groups of a role agree on it."""
        return f"weights-{self.id}-{role}"


class Orders(Struct, frozen=True):
    weights: Weights = Weights()
    asleep: bool = False
    failure: str | None = None  # why the update before was taken back


class Standing(Struct, frozen=True):
    """How far one group has followed its orders."""

    weights: str = ""  # their id
    life: int = 0  # how often its ranks have let go of a model
    turning: bool = False  # it is between two sets of weights, or between sleep and work

    def outdated_by(self, orders: Orders) -> bool:
        """For a group that is awake."""
        return orders.asleep or self.weights != orders.weights.id


class Trainer(Struct, frozen=True):
    """A process group in which a trainer broadcasts weights. The names are SGLang's."""

    master_address: str
    master_port: int
    rank_offset: int
    world_size: int
    group_name: str
    backend: str


class Announced(Struct, frozen=True):
    """A tensor that the trainer is about to broadcast."""

    name: str
    dtype: str
    shape: tuple[int, ...]


class Follower(Protocol):
    @property
    def id(self) -> str: ...
    @property
    def state(self) -> GroupState: ...
    @property
    def role(self) -> Role: ...
    @property
    def standing(self) -> Standing: ...


def is_behind(group: Follower, orders: Orders) -> bool:
    """One that is starting reads the orders again before it joins, but has memory meanwhile."""
    if group.standing.turning or (orders.asleep and group.state is GroupState.STARTING):
        return True
    if group.state is GroupState.ASLEEP:
        return not orders.asleep
    return group.state is GroupState.READY and group.standing.outdated_by(orders)


def has_turn(own: Follower, groups: Iterable[Follower], orders: Orders) -> bool:
    """`groups` are the deployment's, with its own."""
    if orders.asleep or own.state is not GroupState.READY:
        return True
    alike = [group for group in groups if group.role is own.role]
    behind = sorted((not g.standing.turning, g.id) for g in alike if is_behind(g, orders))
    return (True, own.id) in behind[: max(1, len(alike) // _TURNS)]


class Control(Protocol):
    """Gives one deployment's orders, and returns once they hold. It refuses with `RequestError`."""

    async def load(self, source: str) -> None: ...

    async def sleep(self, asleep: bool) -> None: ...

    async def is_sleeping(self) -> bool: ...

    async def join(self, trainer: Trainer) -> None: ...

    async def receive(self, group_name: str, tensors: list[Announced], last: bool) -> bool:
        """True if the weights are served by now, and False if more tensors are awaited."""

    async def leave(self, group_name: str) -> None: ...
