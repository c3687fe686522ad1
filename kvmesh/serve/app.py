"""Builds the Serve application: gateways in front, and groups behind them."""

import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ray import serve
from ray.serve.schema import LoggingConfig

from kvmesh.cluster.config.roles import Role
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.config.sources import load_config, with_absolute_paths
from kvmesh.cluster.ray_internals import HEAD_RESOURCE
from kvmesh.cluster.textfile import read_text
from kvmesh.serve.autoscaler import autoscaling_config
from kvmesh.serve.ingress import GatewayReplica, check_text
from kvmesh.serve.resources import Capacity, bundles_of, fit
from kvmesh.worker.serve.replica import RETIRE_SLACK_SECONDS, GroupReplica, GroupSpec

# Folders are left out: one that suits the launching machine may not exist on the nodes.
_HUB_SETTINGS = (
    "HF_ENDPOINT",
    "HF_HUB_OFFLINE",
    "HF_HUB_DOWNLOAD_TIMEOUT",
    "HF_HUB_ETAG_TIMEOUT",
    "HF_HUB_DISABLE_XET",
    "HF_HUB_DISABLE_TELEMETRY",
    "HF_XET_HIGH_PERFORMANCE",
)
# The gateway bounds its own queues and answers 429; Serve must never queue in front of it.
_UNBOUNDED_REQUESTS = 1_000_000
# uvloop accepts one connection in each turn, so beside many streams a burst would wait for seconds.
_PLAIN_EVENT_LOOP = {"RAY_USE_UVLOOP": "0"}
_DEPLOYMENTS = {Role.BOTH: "Group", Role.PREFILL: "PrefillGroup"}
_ON_HEAD = {HEAD_RESOURCE: 0.001}


def build_app(args: Mapping[str, Any] | ServeConfig) -> serve.Application:
    """The application for `serve.run`, `serve run`, `serve deploy` and KubeRay.

    `args` are the settings of `kvmesh serve`. `host`, `port` and `address` have no effect: here
    they are Serve's business.
    """
    if isinstance(args, ServeConfig):
        args = args.model_dump(exclude_unset=True)
    return bind(with_absolute_paths(load_config(args)), Capacity.of_cluster())


def bind(
    config: ServeConfig,
    capacity: Capacity,
    port_at: Path | None = None,
    group_class: type[GroupReplica] = GroupReplica,
) -> serve.Application:
    """With `port_at`, the gateways serve the `SharedPort` that is offered there."""
    placed = fit(config, capacity)
    config, environment = _with_template_text(config), _hub_environment()
    common: dict[str, Any] = {
        "graceful_shutdown_wait_loop_s": 0.1,
        "graceful_shutdown_timeout_s": config.drain_timeout + RETIRE_SLACK_SECONDS,
        "health_check_timeout_s": config.health_timeout,
        "logging_config": LoggingConfig(log_level="WARNING", enable_access_log=False),
    }
    deployment, rank, roles = secrets.token_hex(8), placed.rank, config.roles
    most_ranks = sum(own.replica_bounds[1] * own.group_size for own in roles.values())
    groups = []
    for role, own in roles.items():
        replicas = serve.deployment(
            name=_DEPLOYMENTS[role],
            ray_actor_options={"num_cpus": 0},
            placement_group_bundles=bundles_of(own, rank),
            placement_group_strategy="PACK",
            autoscaling_config=autoscaling_config(own, capacity.serving, role),
            # Starting the new group first lets it take over the old one's cache, but with no room
            # for it the update would wait forever.
            max_surge_percent=1 if placed.spare_group else 0,
            health_check_period_s=1,
            **common,
        )(group_class)
        spec = GroupSpec(
            own.for_groups(),
            most_ranks / own.group_size,
            placed.device,
            rank.cpus,
            rank.gpus,
            environment,
            deployment,
            check_text,
            role,
        )
        groups.append(replicas.bind(spec))
    gateways = serve.deployment(
        name="Gateway",
        ray_actor_options={
            "num_cpus": 0,
            # A lone gateway stays on the head, so that no stream ends with a worker node.
            "resources": _ON_HEAD if config.gateways == 1 else {},
            "runtime_env": {"env_vars": _PLAIN_EVENT_LOOP},
        },
        num_replicas=config.gateways,
        max_ongoing_requests=_UNBOUNDED_REQUESTS,
        max_surge_percent=100,
        health_check_period_s=2,
        **common,
    )(serve.ingress()(GatewayReplica))
    return gateways.bind(config, environment, deployment, port_at, *groups)


def _with_template_text(config: ServeConfig) -> ServeConfig:
    """A template's file is read once, so that a gateway that starts later has the same one."""
    if config.chat_template is None or not os.path.isfile(config.chat_template):
        return config
    return config.model_copy(update={"chat_template": read_text(config.chat_template)})


def _hub_environment() -> dict[str, str]:
    """Passed as arguments: a Ray runtime environment would show the token in the dashboard."""
    from huggingface_hub import get_token

    environment = {name: os.environ[name] for name in _HUB_SETTINGS if name in os.environ}
    if token := get_token():
        environment["HF_TOKEN"] = token
    return environment
