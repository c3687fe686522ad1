"""An existing Ray cluster, as `kvmesh serve --address` uses it.

Ray reads its settings on import, so it is imported late.
"""

import contextlib
import logging
import socket
from collections.abc import Iterator
from typing import Any

from kvmesh.cluster.config.addresses import ip_address, is_loopback
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.errors import StartupError
from kvmesh.cluster.ray_internals import HEAD_RESOURCE, WaitingKeyValues
from kvmesh.serve.shared_port import SharedPort

_NAMESPACE = "kvmesh-serve"


@contextlib.contextmanager
def joined_ray(address: str) -> Iterator[None]:
    if address == "local" or "://" in address:
        raise StartupError(
            f"--address takes HOST:PORT of Ray's head, or auto, not {address}; "
            "from outside the cluster, use `serve deploy`"
        )
    try:
        if address != "auto":
            # Ray itself would retry a wrong address for many minutes.
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        import ray

        ray.init(address=address, logging_level=logging.CRITICAL)
    except (OSError, OverflowError, ValueError, RuntimeError) as error:
        raise StartupError(f"cannot join a Ray cluster at {address}: {error}") from None
    try:
        _claim = _claim_cluster(address)
        yield
    finally:
        ray.shutdown()


def _claim_cluster(address: str) -> object:
    """A second command would replace the first one's application, and delete it on leaving.

    The claim is an actor's name. Ray frees it with the result, or when this process dies.
    """
    import ray

    @ray.remote
    class Claim:
        pass

    options: dict[str, Any] = {
        "num_cpus": 0,
        "resources": {HEAD_RESOURCE: 0.001},
        "max_restarts": -1,
    }
    try:
        return Claim.options(name="claim", namespace=_NAMESPACE, **options).remote()  # type: ignore[attr-defined]
    except ValueError:
        raise StartupError(
            f"another `kvmesh serve` is running on the Ray cluster at {address}; stop it first"
        ) from None


def mark_as_ours(app: str) -> None:
    """So that the next command may take the application over, should this one be killed."""
    WaitingKeyValues(_NAMESPACE).put(app, _deployed_at(app) or b"")


def refuse_to_replace(app: str) -> None:
    """The command would replace a lasting service, and delete it on leaving."""
    if _deployed_at(app) not in (None, WaitingKeyValues(_NAMESPACE).get(app)):
        raise StartupError(
            f"this Ray cluster already runs an application named {app}, which `kvmesh serve` "
            f"would replace and then delete; update it as it was deployed, or remove it first "
            f"with ray.serve.delete({app!r})"
        )


def _deployed_at(app: str) -> bytes | None:
    from ray import serve
    from ray.serve.schema import ApplicationStatus

    status = serve.status().applications.get(app)
    if status is None or status.status is ApplicationStatus.DELETING:
        return None
    return repr(status.last_deployed_time_s).encode()


def check_exposure(asked: ServeConfig, found: ServeConfig) -> None:
    """Where Serve was running already it keeps its address, which may be open to the network."""
    if asked.on_loopback and not found.on_loopback and not found.needs_key:
        raise StartupError(
            f"Ray Serve already listens on {found.host}, not {asked.host}, so other machines could "
            f"use this server; set KVMESH_API_KEY, or pass --host {found.host} to allow that"
        )


def check_port(config: ServeConfig) -> None:
    """Serve's proxy would share a port with another cluster's, and each would get some requests."""
    from ray import serve

    if _on_head() and not serve.status().proxies:
        SharedPort(config.host, config.port).close()


def head_host(host: str) -> str | None:
    """Where this machine finds the head's proxy, which listens on `host`. None if it cannot.

    Other nodes' proxies come and go, so a port on one of those may be anybody's.
    """
    if _on_head():
        return host
    if is_loopback(host):
        return None
    address = ip_address(host)
    return _head()["NodeManagerAddress"] if address and address.is_unspecified else host


def _head() -> dict[str, Any]:
    import ray

    return next(
        node for node in ray.nodes() if node["Alive"] and HEAD_RESOURCE in node["Resources"]
    )


def _on_head() -> bool:
    import ray

    return _head()["NodeManagerAddress"] == ray.util.get_node_ip_address()
