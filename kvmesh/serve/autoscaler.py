"""Runs the scaling policy inside Serve's controller, on the groups' reports and the app_state."""

import time
from dataclasses import fields
from typing import Any

from ray.serve.config import AutoscalingConfig, AutoscalingContext, AutoscalingPolicy

from kvmesh.cluster.config.roles import Role
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.state.app_state import AppState
from kvmesh.cluster.state.scaling import Observation, Pressure, ScalingPolicy

_SETTINGS = {"replicas", "min_replicas", "max_replicas", "upscale_delay", "downscale_delay"}
# The controller asks ten times a second, and each decision reads the app_state.
_DECIDE_SECONDS = 0.4


def autoscaling_config(
    config: ServeConfig, updating: bool, role: Role = Role.BOTH, part: str = ""
) -> AutoscalingConfig:
    """`config` is the role's own."""
    return AutoscalingConfig(
        # Serve applies its bounds and delays to holds too, so the real ones are in the policy.
        min_replicas=config.min_replicas or 0,
        max_replicas=config.max_groups,
        upscale_delay_s=0,
        downscale_delay_s=0,
        # In an update Serve would drop to this count at once, whatever the load.
        initial_replicas=None if updating else config.initial_groups,
        metrics_interval_s=1,
        look_back_period_s=3,
        policy=AutoscalingPolicy(
            policy_function=Autoscaler,
            policy_kwargs={
                "role": role.value,
                "part": part,
                **config.model_dump(include=_SETTINGS),
            },
        ),
    )


class Autoscaler:
    def __init__(self, role: str, part: str, **settings: Any) -> None:
        self._role, self._part = Role(role), part
        self._config = ServeConfig(**settings)
        self._policy = ScalingPolicy(self._config)
        self._decided_at = -_DECIDE_SECONDS
        self._last_wake: bytes | None = None

    def __call__(self, context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
        now = time.monotonic()
        if now - self._decided_at < _DECIDE_SECONDS:
            return context.target_num_replicas, {}
        self._decided_at = now
        assert context.app_name is not None
        app_state = AppState(context.app_name, self._part)
        wake = app_state.last_wake(self._role)
        woken, self._last_wake = wake != self._last_wake, wake
        seen = Observation(
            now=now,
            target=context.target_num_replicas,
            running=context.current_num_replicas,
            pressures=_pressures(context),
            woken=woken,
            held=app_state.held(self._config, self._role),
        )
        return self._policy.decide(seen), {}


def _pressures(context: AutoscalingContext) -> list[Pressure]:
    metrics = context.aggregated_metrics or {}
    names = [field.name for field in fields(Pressure)]
    return [
        Pressure(**{name: metrics[name][replica] for name in names})
        for replica in context.running_replicas
        if all(replica in metrics.get(name, {}) for name in names)
    ]
