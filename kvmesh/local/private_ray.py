"""A Ray cluster for one machine that talks to nobody else.

Ray reads its settings on import, so nothing here imports it until they are in the environment.
"""

import contextlib
import logging
import os
import secrets
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from kvmesh.cluster.errors import StartupError
from kvmesh.cluster.ray_internals import start_private_ray
from kvmesh.worker.serve.cores import usable_cores

# About Ray's least. Neither tokens nor blocks pass through its object store.
_OBJECT_STORE_BYTES = 80 * 2**20
# Ray puts sockets some 70 characters below its folder, and a socket's path may have about 104.
_LONGEST_TEMP_DIR = 16

LOCAL_TUNING = {
    # Serve's throughput settings, less direct ingress and gRPC, which open further ports.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    # Nothing reads Ray's own metrics and task events here.
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.2",
    # At Ray's default of 15, any other busy program on the machine would starve the ranks.
    "RAY_worker_niceness": "0",
    # Ray would start an idle worker for every core.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # Or the raylet crashes when its object store touches a new page of a full /dev/shm.
    "RAY_preallocate_plasma_memory": "1" if sys.platform == "linux" else "0",
}


def private_environment() -> dict[str, str]:
    """What keeps Ray on loopback and strangers out. It overrides whatever the user has set."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return {
        "RAY_USAGE_STATS_ENABLED": "0",
        # Despite its name, this is what stops Ray advertising the machine's outward address.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # Ray's ports run code for whoever reaches them, and other users of the machine can.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        # These modes open fixed ports on every interface.
        "RAY_SERVE_ENABLE_HA_PROXY": "0",
        "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
        # Under `uv run`, Ray would copy the current folder and build an environment for it.
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    }


def short_temp_folder() -> Path:
    base = tempfile.gettempdir()
    return Path(
        tempfile.mkdtemp(prefix="kvmesh-", dir=base if len(base) <= _LONGEST_TEMP_DIR else "/tmp")
    )


def prepare_environment() -> None:
    assert "ray" not in sys.modules, "Ray has already read its settings"
    os.environ.update(private_environment())
    os.environ.pop("RAY_REDIS_ADDRESS", None)  # another cluster's state
    for name, value in LOCAL_TUNING.items():
        os.environ.setdefault(name, value)


@contextlib.contextmanager
def private_ray(folder: Path, use_gpus: bool) -> Iterator[None]:
    """Runs Ray, with its files in `folder`. Call `prepare_environment` before importing Ray."""
    import ray

    try:
        start_private_ray(
            folder,
            num_cpus=usable_cores(),
            num_gpus=None if use_gpus else 0,
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            logging_level=logging.CRITICAL,
        )
    except Exception as error:  # Ray raises a plain Exception when its processes do not come up
        raise StartupError(f"the private Ray cluster did not start: {error}") from error
    try:
        yield
    finally:
        ray.shutdown()
