"""Runs a command in a network namespace that has only loopback, so nothing it sends can leave."""

import functools
import shutil
import subprocess

import pytest

_RAISE_LOOPBACK = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@functools.cache
def _prefix():
    if shutil.which("unshare") and shutil.which("ip"):
        for options in ("-n", "-rn"):
            prefix = ["unshare", options, *_RAISE_LOOPBACK]
            if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
                return prefix
    return None


def isolated(*command):
    """The wrapped command line. Skips the test where no such namespace can be made."""
    if _prefix() is None:
        pytest.skip("needs `unshare`, `ip` and leave to make a network namespace")
    return [*_prefix(), *map(str, command)]
