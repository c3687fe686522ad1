"""What NCCL, CUDA or a compiler writes in a rank reaches the user when that rank fails."""

import os
import signal
import subprocess
import sys

import pytest
import torch

from kvmesh.local.ports import free_port
from tests.support.checkpoints import tiny_checkpoint
from tests.support.nodes import running_nodes
from tests.support.server import PATIENCE, running_server, wait_until

pytestmark = pytest.mark.slow


def in_each_rank(folder, statement):
    """Variables that make each rank run it as it starts, as a library's own code would."""
    (folder / "sitecustomize.py").write_text(f"""
import os, sys
def hook(event, args):
    if event == "import" and args[0] == "kvmesh.worker.rank.legacy":
        {statement}
sys.addaudithook(hook)
""")
    return {"PYTHONPATH": str(folder)}


def failed_start(environment, *flags):
    command = [sys.executable, "-m", "kvmesh", "serve", tiny_checkpoint(), "--port", free_port()]
    result = subprocess.run(
        [*map(str, command), *flags],
        env=os.environ | {"HF_HUB_OFFLINE": "1"} | environment,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert result.returncode == 1, result.stdout + result.stderr
    return result.stderr.splitlines()


@pytest.mark.skipif(torch.cuda.is_available(), reason="its GPUs must be unusable")
def test_ranks_take_their_own_gpus_and_torch_says_why_it_cannot_use_them(tmp_path):
    says = "os.write(1, os.path.expandvars('$NCCL_DEBUG $CUDA_VISIBLE_DEVICES\\n').encode())"
    environment = in_each_rank(tmp_path, says) | {
        "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"
    }
    with running_nodes(env=environment) as nodes:
        nodes.add_node(1, 2)
        nodes.add_node(1, 1)
        flags = "--address", nodes.address, "--tensor-parallel-size", "3"
        reason, *output = failed_start(nodes.environment, *flags)
    with pytest.raises((AssertionError, RuntimeError)) as own:
        torch.cuda.init()
    assert reason.startswith("error: torch") and reason.endswith(" ".join(str(own.value).split()))
    assert {line.partition(" wrote: ")[2] for line in output} >= {"WARN 0", "WARN 1"}


def test_a_crash_at_the_start_is_shown_with_its_cause(tmp_path):
    crash = "os.write(2, b'LLVM ERROR: \\x1b[2J\\n' + b'%1 = code\\n' * 500); os.abort()"
    reason, cause, *rest = failed_start(in_each_rank(tmp_path, crash))
    assert reason.startswith("error: a rank crashed while ")
    assert cause == r"rank 0 wrote: LLVM ERROR: \x1b[2J"
    assert "rank 0 wrote: Fatal Python error: Aborted" in rest and len(rest) < 50


def test_a_crash_in_service_is_shown_in_the_log(tmp_path):
    with running_server(
        tiny_checkpoint(), env=in_each_rank(tmp_path, "os.write(2, b'CUDA error\\n')")
    ) as server:
        (group,) = server.wait_for_groups(1)
        assert "CUDA error" not in server.output()
        os.kill(group["ranks"][0]["pid"], signal.SIGSEGV)
        wait_until(
            lambda: "rank 0 wrote: Fatal Python error: Segmentation fault" in server.output()
        )
        assert f"group {group['id']}: rank 0 wrote: CUDA error" in server.output()
