"""Ports that stay free while a server starts."""

import errno
import secrets
import socket

# Above Ray's workers' ports, and below those that the system gives to any socket that asks.
_PORTS = range(20_000, 32_000)


def free_port() -> int:
    while True:
        port = secrets.choice(_PORTS)
        try:
            with socket.create_server(("127.0.0.1", port)):
                return port
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
