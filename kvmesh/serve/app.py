"""Builds the Serve applications: gateways in front, and groups behind them."""

import os
import re
import secrets
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any

from ray import serve
from ray.serve.schema import LoggingConfig

from kvmesh.cluster.config.serve import ENDPOINT_SETTINGS, ServeConfig
from kvmesh.cluster.config.sources import load_config, load_model_config, with_absolute_paths
from kvmesh.cluster.ray_internals import HEAD_RESOURCE
from kvmesh.cluster.textfile import read_text
from kvmesh.serve.attachment import Attachment
from kvmesh.serve.autoscaler import autoscaling_config
from kvmesh.serve.ingress import GatewayReplica, check_text
from kvmesh.serve.resources import Capacity, bundles_of, fit_all
from kvmesh.serve.statuses import deployment_name
from kvmesh.worker.serve.replica import RETIRE_SLACK_SECONDS, GroupReplica
from kvmesh.worker.serve.spec import GroupSpec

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
_ENDPOINT = "kvmesh"
_ON_HEAD = {HEAD_RESOURCE: 0.001}


def build_app(args: Mapping[str, Any] | ServeConfig) -> serve.Application:
    """The application for `serve.run`, `serve run`, `serve deploy` and KubeRay.

    `args` are the settings of `kvmesh serve`. `host`, `port` and `address` have no effect: here
    they are Serve's business.
    """
    if isinstance(args, ServeConfig):
        args = args.model_dump(exclude_unset=True)
    return bind(with_absolute_paths(load_config(args)), Capacity.of_cluster())


def build_model(args: Mapping[str, Any]) -> serve.Application:
    """One model as an application of its own, which can be updated without touching the others.

    `args` are its settings, and `endpoint`: the name of an application that `build_app` made with
    `models`, by default "kvmesh". Give this one no route prefix.
    """
    settings = dict(args)
    endpoint = str(settings.pop("endpoint", None) or _ENDPOINT)
    config = with_absolute_paths(load_model_config(settings))
    capacity, deployment = Capacity.of_cluster(), secrets.token_hex(8)
    groups = _groups({"": config}, capacity, deployment, GroupReplica)
    attachment = serve.deployment(
        name="Model", ray_actor_options={"num_cpus": 0}, max_surge_percent=100, **_common(config)
    )(Attachment)
    return attachment.bind(endpoint, deployment, _as_json(config), *groups)


def bind(
    config: ServeConfig,
    capacity: Capacity,
    port_at: Path | None = None,
    group_class: type[GroupReplica] = GroupReplica,
) -> serve.Application:
    """With `port_at`, the gateways serve the `SharedPort` that is offered there."""
    deployment, models = secrets.token_hex(8), parts_of(config)
    groups = _groups(models, capacity, deployment, group_class)
    # A gateway's drain outlasts that of any of its groups.
    drain = max(each.drain_timeout for each in (config, *models.values()))
    config = _with_template_text(config).model_copy(update={"drain_timeout": drain})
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
        **_common(config),
    )(serve.ingress()(GatewayReplica))
    listed = {part: _as_json(each) for part, each in models.items() if part}
    traces = {name: value for name, value in os.environ.items() if name.startswith("OTEL_")}
    return gateways.bind(config, _hub_environment() | traces, deployment, port_at, listed, *groups)


def parts_of(config: ServeConfig) -> dict[str, ServeConfig]:
    """Each model's settings, by what its deployments and its state are called."""
    if config.models is None:
        return {"": config}
    return {_part_name(each.model_name): each for each in config.served}


def _part_name(name: str) -> str:
    plain = re.sub(r"[^A-Za-z0-9.-]+", "-", name)[-40:].strip("-")
    return name if plain == name else f"{plain}-{sha256(name.encode()).hexdigest()[:6]}"


def _groups(
    models: Mapping[str, ServeConfig],
    capacity: Capacity,
    deployment: str,
    group_class: type[GroupReplica],
) -> list[serve.Application]:
    roles = [(part, *role) for part, config in models.items() for role in config.roles.items()]
    most_ranks = sum(own.replica_bounds[1] * own.group_size for *_, own in roles)
    fits, groups = dict(zip(models, fit_all([*models.values()], capacity), strict=True)), []
    for part, role, own in roles:
        placed = fits[part]
        replicas = serve.deployment(
            name=deployment_name(role, part),
            ray_actor_options={"num_cpus": 0},
            placement_group_bundles=bundles_of(own, placed.rank),
            placement_group_strategy="PACK",
            autoscaling_config=autoscaling_config(own, capacity.serving, role, part),
            # Starting the new group first lets it take over the old one's cache, but with no room
            # for it the update would wait forever.
            max_surge_percent=1 if placed.spare_group else 0,
            health_check_period_s=1,
            **_common(own),
        )(group_class)
        spec = GroupSpec(
            _with_template_text(own).for_groups(),
            most_ranks / own.group_size,
            placed.device,
            placed.rank.cpus,
            placed.rank.gpus,
            _hub_environment(),
            deployment,
            check_text,
            role,
            part,
        )
        groups.append(replicas.bind(spec))
    return groups


def _common(config: ServeConfig) -> dict[str, Any]:
    return {
        "graceful_shutdown_wait_loop_s": 0.1,
        "graceful_shutdown_timeout_s": config.drain_timeout + RETIRE_SLACK_SECONDS,
        "health_check_timeout_s": config.health_timeout,
        "logging_config": LoggingConfig(log_level="WARNING", enable_access_log=False),
    }


def _as_json(config: ServeConfig) -> str:
    """For Ray's store, and so without the keys."""
    whole = _with_template_text(config)
    return whole.model_dump_json(exclude_unset=True, exclude=ENDPOINT_SETTINGS)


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
