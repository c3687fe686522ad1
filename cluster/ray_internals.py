"""Every use of an API that Ray keeps private. None of these has a public equal.

`tests/cluster/test_ray_internals.py` fails when one changes, and ruff bans them elsewhere. Ray
reads its settings on import, so this module imports it only when a function is called.
"""

import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

HEAD_RESOURCE = "node:__internal_head__"  # only the head node has it
_CALL_SECONDS = 10.0


def start_private_ray(folder: Path, **options: Any) -> None:
    """`ray.init` for a new cluster that has its files in `folder` and stays on loopback."""
    import ray
    from ray._private import services

    hook = f"{__name__}.{keep_grpc_on_loopback.__name__}"
    # A signal to the command's process group asks for a drain, which needs Ray alive.
    apart = mock.patch.object(services, "ConsolePopen", partial(subprocess.Popen, process_group=0))
    with without_head_services(), apart:
        ray.init(
            address="local",
            runtime_env={"worker_process_setup_hook": hook},
            _temp_dir=str(folder),
            **options,
        )


@contextmanager
def without_head_services() -> Iterator[None]:
    """Start Ray's head with no dashboard process and no cluster autoscaler.

    Even when it is turned off, and usage statistics too, the dashboard process asks the cloud
    metadata addresses who the provider is. Ray has no setting for that. Should a release rename
    these methods, the patch raises, and nothing starts.
    """
    from ray._private.node import Node

    with mock.patch.object(Node, "start_api_server"), mock.patch.object(Node, "start_monitor"):
        yield


def keep_grpc_on_loopback() -> None:
    """Serve binds a gRPC port in each replica to every interface, and has no setting for that.

    Ray runs this first in each worker process, before Serve takes the function that it replaces.
    """
    from ray._common import tls_utils

    add_port = tls_utils.add_port_to_grpc_server

    def on_loopback(server: Any, address: str) -> int:
        return add_port(server, f"127.0.0.1:{address.rpartition(':')[2]}")

    tls_utils.add_port_to_grpc_server = on_loopback


def local_gpus() -> int:
    """The GPUs that Ray would find on this machine. It needs no running cluster."""
    from ray._private.accelerators import NvidiaGPUAcceleratorManager

    return NvidiaGPUAcceleratorManager.get_current_node_num_accelerators()


def output_files() -> tuple[Path, ...]:
    """Where Ray files this worker's standard output and error, if anywhere."""
    from ray._private.worker import global_worker

    paths = global_worker.get_out_file_path(), global_worker.get_err_file_path()
    return tuple(Path(path) for path in paths if path)


def serve_http_address() -> tuple[str | None, int]:
    """The host and port of the running Serve's proxies."""
    from ray.serve.context import _get_global_client

    client = _get_global_client()
    assert client is not None
    return client.http_config.host, client.http_config.port


def begin_deleting(app: str) -> None:
    """`serve.delete` would wait for the drain, and give up on a long one."""
    from ray import serve

    serve.delete(app, _blocking=False)


class WaitingKeyValues:
    """A namespace of Ray's key-value store, whose calls wait while the head is away."""

    def __init__(self, namespace: str) -> None:
        self._namespace = namespace

    def get(self, key: str) -> bytes | None:
        from ray.experimental.internal_kv import _internal_kv_get

        return _internal_kv_get(key, namespace=self._namespace)

    def put(self, key: str, value: bytes, overwrite: bool = True) -> None:
        from ray.experimental.internal_kv import _internal_kv_put

        _internal_kv_put(key, value, overwrite, namespace=self._namespace)

    def delete(self, key: str) -> None:
        from ray.experimental.internal_kv import _internal_kv_del

        _internal_kv_del(key, namespace=self._namespace)

    def names(self, prefix: str) -> list[str]:
        from ray.experimental.internal_kv import _internal_kv_list

        keys = _internal_kv_list(prefix, namespace=self._namespace)
        return [key.decode().removeprefix(prefix) for key in keys]


class RayKeyValues:
    """Implements `kvmesh.cluster.state.response_store.KeyValues`. Its calls time out."""

    def __init__(self, namespace: str) -> None:
        self._options = {"namespace": namespace.encode(), "timeout": _CALL_SECONDS}

    def get(self, keys: Sequence[str]) -> dict[str, bytes]:
        with _head() as head:
            found = head.internal_kv_multi_get([key.encode() for key in keys], **self._options)
        return {key.decode(): value for key, value in found.items()}

    def put(self, key: str, value: bytes, overwrite: bool = True) -> bool:
        with _head() as head:
            return bool(head.internal_kv_put(key.encode(), value, overwrite, **self._options))

    def delete(self, key: str) -> None:
        with _head() as head:
            head.internal_kv_del(key.encode(), False, **self._options)

    def names(self, prefix: str) -> list[str]:
        with _head() as head:
            keys = head.internal_kv_keys(prefix.encode(), **self._options)
        return [key.decode().removeprefix(prefix) for key in keys]

    def delete_under(self, prefix: str) -> int:
        with _head() as head:
            return head.internal_kv_del(prefix.encode(), True, **self._options)

    def delete_all(self) -> None:
        self.delete_under("")


@contextmanager
def _head() -> Iterator[Any]:
    from ray.exceptions import RayError
    from ray.experimental import internal_kv

    try:
        yield internal_kv.internal_kv_get_gcs_client()
    except RayError as error:
        raise ConnectionError(f"Ray's head did not answer: {error}") from error
