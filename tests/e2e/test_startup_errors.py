"""A start that cannot work ends with one line and a non-zero exit."""

import json
import os
import shutil
import socket
import subprocess
import sys

import pytest

from kvmesh.local.ports import free_port
from tests.support.checkpoints import tiny_checkpoint
from tests.support.server import PATIENCE

pytestmark = pytest.mark.slow


def refusal(*flags):
    command = [sys.executable, "-m", "kvmesh", "serve", "--port", free_port(), *flags]
    environment = {**os.environ, "HF_HUB_OFFLINE": "1"}
    result = subprocess.run(
        list(map(str, command)), env=environment, capture_output=True, text=True, timeout=PATIENCE
    )
    assert result.returncode == 1
    assert "Traceback" not in result.stdout
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: ")
    return line


def test_a_wrong_model_name():
    assert "'nobody/no-such-model'" in refusal("nobody/no-such-model")


def test_a_port_in_use():
    # Serve's own listeners set SO_REUSEPORT, which would let a second one in.
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} is in use" in refusal("--port", port)


def test_no_cluster_at_the_address():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert f"cannot join a Ray cluster at {address}" in refusal("--address", address)


def test_more_gpus_than_the_cluster_has():
    assert "not enough GPUs" in refusal(tiny_checkpoint(), "--device", "cuda", "--replicas", 999)


def test_an_unsupported_architecture(tmp_path):
    folder = shutil.copytree(tiny_checkpoint(), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "bloom", "architectures": ["BloomForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config))
    assert "bloom" in refusal(folder).lower()
