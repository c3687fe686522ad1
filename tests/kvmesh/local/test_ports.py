import errno
import socket
from unittest import mock

import pytest

from kvmesh.local.ports import free_port


def test_a_port_in_use_is_passed_over():
    with socket.create_server(("127.0.0.1", busy := free_port())):
        other = free_port()
        with mock.patch("secrets.choice", side_effect=[busy, other]):
            assert free_port() == other


def test_any_other_failure_is_raised():
    failures = [OSError(errno.EADDRNOTAVAIL, "loopback is down")] * 2
    with (
        mock.patch("socket.create_server", side_effect=failures),
        pytest.raises(OSError, match="loopback is down"),
    ):
        free_port()
