"""What every group of one role and one deployment is given."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from kvmesh.cluster.config.group import GroupSettings
from kvmesh.cluster.config.roles import Role
from kvmesh.cluster.protocol.messages import GroupInfo


def ranks_in_bundle(config: GroupSettings) -> int:
    """Ray keeps a bundle on one node. A stage is one; without stages, ranks may be anywhere."""
    return config.tensor_parallel_size if config.pipeline_parallel_size > 1 else 1


@dataclass(frozen=True)
class GroupSpec:
    """What was settled for every group when the application was built."""

    config: GroupSettings
    most_groups: float  # that may come to share the nodes, with other roles' counted in this size
    device: str
    cpus: float  # reserved in Ray for each rank
    gpus: float
    environment: Mapping[str, str] = field(repr=False)  # hub settings, the token among them
    deployment: str  # tells an update that was asked for from files that have changed
    # Raises `StartupError` if gateways could not use a group's tokenizer and template.
    check_text: Callable[[GroupSettings, GroupInfo], None]
    role: Role
    part: str = ""  # names its model among the application's several
