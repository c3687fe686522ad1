"""Follows the start of an application's groups, until each model is ready or has failed."""

from dataclasses import dataclass, field

from ray.serve.schema import ApplicationStatus, ApplicationStatusOverview

from kvmesh.cluster.config.roles import Role
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.errors import StartupError
from kvmesh.cluster.protocol.messages import GroupState
from kvmesh.cluster.state.app_state import AppState, GroupRecord
from kvmesh.serve.statuses import deployment_name, given_up


@dataclass
class ModelStart:
    config: ServeConfig
    part: str  # empty for a lone model
    state: AppState
    groups: list[GroupRecord] = field(default_factory=list)
    failure: str | None = None
    # Remembered, since with a short downscale delay the first group is soon gone again.
    _loaded: dict[str, Role] = field(default_factory=dict)

    def look(self, status: ApplicationStatusOverview) -> None:
        self.groups = self.state.groups()
        self.failure = self.state.failure() or (given_up(status, self.part) if self.part else None)
        self._loaded |= {
            group.listing.id: group.listing.role
            for group in self.groups
            if group.listing.state is not GroupState.STARTING
        }

    def in_state(self, state: GroupState) -> list[GroupRecord]:
        return [group for group in self.groups if group.listing.state is state]

    @property
    def loaded(self) -> bool:
        roles = [*self._loaded.values()]
        return all(roles.count(r) >= own.initial_groups for r, own in self.config.roles.items())


def _error(failure: str) -> StartupError:
    """What the ranks wrote becomes its notes."""
    reason, *output = failure.split("\n")
    error = StartupError(reason)
    for line in output:
        error.add_note(line)
    return error


def has_started(
    models: list[ModelStart], gateway: AppState, status: ApplicationStatusOverview
) -> bool:
    """Raises `StartupError` if nothing can be served. One failed model of several is no reason."""
    for model in models:
        model.look(status)
    if failure := gateway.failure():
        raise _error(failure)
    if models and all(model.failure for model in models):
        raise StartupError("; ".join(f"{m.config.model_name}: {m.failure}" for m in models))
    excused = {deployment_name(role, m.part) for m in models if m.failure for role in Role}
    others = [each for name, each in status.deployments.items() if name not in excused]
    broken = any(each.status in ("DEPLOY_FAILED", "UNHEALTHY") for each in others)
    if status.status in (ApplicationStatus.DEPLOY_FAILED, ApplicationStatus.UNHEALTHY) and (
        broken or not excused
    ):
        messages = [*(each.message for each in others), status.message * (not excused)]
        cause = max(messages, key=len).strip().rpartition("\n")[2]
        raise StartupError(f"could not start: {cause} (--log-level debug shows more)")
    running = status.status is ApplicationStatus.RUNNING
    if excused:
        running = all(each.status in ("HEALTHY", "UPSCALING", "DOWNSCALING") for each in others)
    return running and all(model.loaded or model.failure for model in models)
