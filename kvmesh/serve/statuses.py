"""What Serve says of the models' applications: which are gone, and which it has given up on."""

import math
import time
from collections.abc import Iterable

from ray import serve
from ray.serve.schema import ApplicationStatus, ApplicationStatusOverview

from kvmesh.cluster.config.roles import Role
from kvmesh.cluster.state.app_state import ModelRecord

_RENEW_SECONDS = 5.0  # asking is costly
_DEPLOYMENTS = {Role.BOTH: "Group", Role.PREFILL: "PrefillGroup"}


def deployment_name(role: Role, part: str) -> str:
    return _DEPLOYMENTS[role] + (f"-{part}" if part else "")


def given_up(status: ApplicationStatusOverview, part: str) -> str | None:
    """Why Serve starts no more groups of a model."""
    for role in Role:
        deployment = status.deployments.get(deployment_name(role, part))
        if deployment is not None and deployment.status == "DEPLOY_FAILED":
            return "its groups could not start: " + deployment.message.strip().rpartition("\n")[2]
    return None


class Statuses:
    def __init__(self) -> None:
        self._applications: dict[str, ApplicationStatusOverview] = {}
        self._covered: set[ModelRecord] = set()
        self._renewed = -math.inf

    def renew(self, records: Iterable[ModelRecord]) -> None:
        """Blocks. A status that is older than a record says nothing of it."""
        records, now = set(records), time.monotonic()
        if records and (now - self._renewed > _RENEW_SECONDS or records - self._covered):
            self._applications = serve.status().applications
            self._covered, self._renewed = records, now

    def is_gone(self, record: ModelRecord) -> bool:
        status = self._applications.get(record.app)
        return status is None or status.status is ApplicationStatus.DELETING

    def failure(self, record: ModelRecord) -> str | None:
        status = self._applications.get(record.app)
        return given_up(status, record.part) if status else None


def is_deleted(app: str) -> bool:
    status = serve.status().applications.get(app)
    return status is None or status.status is ApplicationStatus.DELETING
