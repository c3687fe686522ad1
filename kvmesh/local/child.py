"""Runs `kvmesh serve` as a child process for the length of a `with` block, for tests and scripts.

A child keeps Ray, its environment variables and its signal handlers out of the caller's process.
"""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import SecretStr

from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.config.sources import KEY_VARIABLES, load_config
from kvmesh.cluster.errors import StartupError
from kvmesh.local.admin_key import find_key
from kvmesh.local.ports import free_port

# Holds the pid of a server's parent. The server stops when that is no longer its parent.
PARENT_VARIABLE = "KVMESH_PARENT_PID"
_STOP_SECONDS = 120


@dataclass(frozen=True)
class LocalCluster:
    """A running server."""

    url: str  # such as http://127.0.0.1:41873; OpenAI clients add /v1
    process: subprocess.Popen[bytes]
    log: Path
    api_key: str | None = field(default=None, repr=False)
    admin_key: str | None = field(default=None, repr=False)  # given, or made by the server

    def output(self) -> str:
        """All that the server has printed so far."""
        return self.log.read_text(errors="replace")


@contextlib.contextmanager
def local_cluster(
    model: str | os.PathLike[str] | ServeConfig | None = None,
    /,
    *,
    start_timeout: float = 600,
    **settings: Any,
) -> Iterator[LocalCluster]:
    """Serve a model on a private local Ray, and on a free port unless `port` is given.

    `settings` are those of `ServeConfig`. Raises StartupError, with the cause, if it cannot start.

        with kvmesh.local_cluster("HuggingFaceTB/SmolLM2-135M-Instruct", replicas=2) as cluster:
            client = openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="unused")
    """
    given = (
        model.model_dump(exclude_unset=True) if isinstance(model, ServeConfig) else {"model": model}
    )
    given = {"port": free_port(), **given, **settings}
    given = {name: os.fspath(v) if isinstance(v, os.PathLike) else v for name, v in given.items()}
    config = load_config(given, environment={})
    # An exported key is meant for some other server, unless strangers could reach this one.
    if not config.on_loopback or config.address is not None:
        config = load_config(config.model_dump(exclude_unset=True))
    with tempfile.TemporaryDirectory(prefix="kvmesh-") as folder:
        # In a file, since any user of the machine can read a command line, and with it the keys.
        file = Path(folder, "config.json")
        file.write_text(
            json.dumps(config.model_dump(exclude_unset=True), default=SecretStr.get_secret_value)
        )
        # The keys are settled above; the environment must not override them in the child.
        environment = {k: v for k, v in os.environ.items() if k not in KEY_VARIABLES}
        with child_server(["--config", str(file)], environment, start_timeout) as cluster:
            api_key, admin_key = (
                key.get_secret_value() if key else None
                for key in (next(iter(config.api_keys), None), config.admin_key)
            )
            made = find_key(cluster.url)
            yield replace(cluster, api_key=api_key, admin_key=made.key if made else admin_key)


@contextlib.contextmanager
def child_server(
    flags: Sequence[str],
    environment: Mapping[str, str],
    start_timeout: float,
    cwd: Path | None = None,
) -> Iterator[LocalCluster]:
    with tempfile.NamedTemporaryFile("ab", prefix="kvmesh-", suffix=".log") as log:
        process = subprocess.Popen(
            # -P keeps the caller's own modules from hiding any of the server's libraries.
            [sys.executable, "-P", "-m", "kvmesh", "serve", *flags],
            env={**environment, PARENT_VARIABLE: str(os.getpid()), "PYTHONUNBUFFERED": "1"},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,  # Ctrl-C goes to the caller, who then stops it once
        )
        try:
            yield _wait_until_serving(process, Path(log.name), start_timeout)
        finally:
            process.terminate()
            try:
                process.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def _wait_until_serving(
    process: subprocess.Popen[bytes], log: Path, timeout: float
) -> LocalCluster:
    deadline = time.monotonic() + timeout
    while True:
        ended = process.poll() is not None
        output = re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", log.read_text(errors="replace"))
        if ended:
            reason = re.search(r"^error: (.*)", output, re.MULTILINE)
            raise StartupError(reason[1] if reason else f"the server ended early:\n{output}")
        if serving := re.search(r"^Serving at (\S+)\n", output, re.MULTILINE):
            return LocalCluster(serving[1], process, log)
        if time.monotonic() > deadline:
            raise StartupError(f"the server did not start in {timeout:g} s:\n{output}")
        time.sleep(0.1)
