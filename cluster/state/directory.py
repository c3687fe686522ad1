"""What a gateway needs from the cluster around it. Ray supplies it; nothing here imports Ray."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Protocol

from msgspec import Struct

from kvmesh.cluster.cache.key import CacheScope
from kvmesh.cluster.config.roles import Role
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.model_files.adapter import Adapter
from kvmesh.cluster.model_files.agreement import Agree, alone
from kvmesh.cluster.protocol.messages import GroupInfo, GroupState
from kvmesh.cluster.state.orders import Control, Standing
from kvmesh.cluster.state.response_store import KeyValues


class GroupListing(Struct, frozen=True):
    id: str
    state: GroupState
    pid: int  # of the Serve replica
    info: GroupInfo | None = None  # None until it has loaded
    deployment: str = ""  # new with each deploy
    # The Unix time from which new requests go to its version; None while it cannot take them yet.
    serves_from: float | None = 0.0
    refusal: str | None = None  # why it has loaded and does not join
    role: Role = Role.BOTH
    standing: Standing = Standing()

    @property
    def version(self) -> str | None:
        return self.info.model.version if self.info else None


class AdapterChange(Struct, frozen=True):
    """What a name was made to mean at run time. It holds while the settings stay as they were."""

    adapter: Adapter | None  # None unloads one that the settings list
    base: str  # their model
    listed: str | None  # the digest that they gave the name


@dataclass(frozen=True)
class ModelListing:
    id: str  # the same through updates; empty for a lone model
    config: ServeConfig
    deployment: str  # new with each deploy
    directory: "Directory"
    agree: Agree = alone
    failure: str | None = None  # why its groups do not start


class Directory(Protocol):
    """An endpoint's, or one model's. With a lone model they are the same."""

    async def models(self) -> list[ModelListing]:
        """An endpoint's several models, the oldest first. Cheap enough to call every second."""

    def control(self, deployment: str) -> Control: ...

    async def keep_tenants(self, deployment: str, tenants: bytes) -> None:
        """An endpoint's last good list, for a gateway that starts while their file is broken."""

    async def adapter_changes(self) -> Mapping[str, AdapterChange]:
        """By name. Likewise cheap, while nothing changes."""

    async def change_adapter(self, name: str, change: AdapterChange | None) -> None: ...

    @property
    def responses(self) -> KeyValues:
        """Where all gateways keep stored responses."""

    async def groups(self) -> list[GroupListing]:
        """The live groups. Cheap enough to call every second. May raise if Ray's head is away."""

    async def wake(self, role: Role = Role.BOTH) -> None:
        """Say that requests find no such group ready. Returns at once; repeat while they do."""

    async def hold(self, replicas: int | None, role: Role = Role.BOTH) -> None:
        """Hold the number of groups, or with None return it to the autoscaler."""

    async def held(self, role: Role = Role.BOTH) -> int | None:
        """The number being held, if any."""

    async def purge_disks(self, key: CacheScope, but: Collection[str]) -> list[str]:
        """Clear the disk cache on every node `but` those groups'. Returns the nodes that failed."""

    async def exchange(self, gateway: str, report: bytes) -> dict[str, bytes]:
        """Keep this gateway's latest report, and return the other live gateways' by their ids."""
