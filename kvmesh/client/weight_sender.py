"""A trainer's end of weight updates: it broadcasts its parameters to a running server."""

import secrets
import socket
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, Self

import torch.distributed as dist
from torch import Tensor

from kvmesh.client.connection import ServerClient
from kvmesh.worker.distributed.trainer_link import WAIT_SECONDS, join_link, link_device


class WeightSender:
    """Joins the server in a process group of two, apart from any that the trainer has.

    `host` is this process's address, which the server's nodes must reach. With NCCL, the current
    device must not be one that the server uses. A refusal raises `ServerError`.
    """

    def __init__(
        self,
        url: str,
        admin_key: str | None = None,
        *,
        host: str = "127.0.0.1",
        backend: str = "gloo",
        model: str | None = None,
    ) -> None:
        self._server = ServerClient(url, admin_key)
        self._device, name = link_device(backend), secrets.token_hex(16)
        self._named = {"model": model, "group_name": name}
        listener = socket.create_server((host, 0))  # left to itself, a store takes every interface
        port, patience = listener.getsockname()[1], timedelta(seconds=WAIT_SECONDS)
        store = dist.TCPStore(
            host,
            port,
            2,
            True,
            patience,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        where = {"master_address": host, "master_port": port, "backend": backend}
        asked = self._ask("/init_weights_update_group", **where, rank_offset=1, world_size=2)
        joined = _in_background(lambda: join_link(store, name, self._device, 0, 2, host))
        asked.result()
        self._group = joined.result()

    def send(self, parameters: Iterable[tuple[str, Tensor]]) -> str | None:
        """Returns when new requests get them, with their `system_fingerprint`.

        Those that are left out stay as they are. It is None while the server sleeps.
        """
        named = {name: tensor.detach() for name, tensor in parameters}
        asked = self._ask(
            "/update_weights_from_distributed",
            names=[*named],
            dtypes=[str(tensor.dtype) for tensor in named.values()],
            shapes=[[*tensor.shape] for tensor in named.values()],
        )

        def broadcast() -> None:
            for tensor in named.values():
                self._group.broadcast(tensor.to(self._device).contiguous())

        sent = _in_background(broadcast)
        version: str | None = asked.result()["system_fingerprint"]
        sent.result()
        return version

    def close(self) -> None:
        self._ask("/destroy_weights_update_group").result()
        self._group.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _ask(self, path: str, **fields: object) -> Future[Any]:
        return _in_background(lambda: self._server.post(path, self._named | fields))


def _in_background(work: Callable[[], Any]) -> Future[Any]:
    """A collective waits long for a server that has refused, and must not hold up that news."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
