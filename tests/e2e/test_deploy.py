"""The files in deploy/, checked as far as they can be without a cloud."""

import re
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import yaml

from kvmesh.cluster.config.sources import load_config
from tests.support.isolation import isolated
from tests.support.server import PATIENCE

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]

# HAProxy mode opens fixed ports on every interface, so this runs in a namespace of its own.
SESSION = """
import os, re, subprocess, sys, httpx
from pathlib import Path
from tests.support.nodes import running_nodes
from tests.support.server import Client, wait_until

image = dict(re.findall(r"(RAY_SERVE_\\w+)=(\\w+)", Path("deploy/Dockerfile").read_text()))
image |= {"RAY_SERVE_ENABLE_DIRECT_INGRESS": "1", "KVMESH_API_KEY": "key"}
with running_nodes(env=image, head_cpus=2) as nodes:
    serve = [Path(sys.executable).with_name("serve"), "run", "--non-blocking"]
    command = [*serve, "--address", nodes.address, "deploy/serve.yaml"]
    subprocess.run(command, env=os.environ | nodes.environment, check=True)
    wait_until(lambda: nodes.status() in ("RUNNING", "DEPLOY_FAILED"))
    assert nodes.status() == "RUNNING"
    assert any(process.name() == "haproxy" for process in nodes.processes())
    server = Client("http://127.0.0.1:8000")
    wait_until(lambda: server.http.get("/health").status_code == 200)
    assert "success" in server.http.get("/-/healthz").text  # as KubeRay probes a pod
    assert server.http.get("/v1/models").status_code == 401
    server.http.headers["x-api-key"] = "key"
    assert server.http.get("/admin/cluster").status_code == 403
    assert server.http.get("/v1/responses/resp_unguessable").status_code == 404
    prompt = "The capital of France is"
    assert "Paris" in server.complete(prompt, max_tokens=16).text
    assert server.complete(prompt).cached_tokens == 5

    def gateways_in_metrics():
        return set(re.findall(r'gateway="(.*?)"', server.http.get("/metrics").text))

    wait_until(lambda: len(gateways_in_metrics()) == 2)

    logs = Path(nodes.environment["RAY_TMPDIR"]).glob("ray/session_latest/logs/**/*.*")
    logged = b"".join(path.read_bytes() for path in logs if path.is_file())
    assert b"GET /v1/responses/{id} 404" in logged and b"unguessable" not in logged

    def refusal():
        keyless = os.environ | nodes.environment
        del keyless["KVMESH_API_KEY"]
        command = [sys.executable, "-m", "kvmesh", "serve", "--address", nodes.address]
        return subprocess.run(command, env=keyless, capture_output=True, timeout=60).stderr

    assert b"already runs an application named kvmesh" in refusal()
    assert server.complete(prompt).cached_tokens == 5
    nodes.delete()
    assert b"Serve already listens on 0.0.0.0, not 127.0.0.1" in refusal()
"""


def test_the_serve_config_runs_in_the_images_http_mode():
    from kvmesh.cluster.model_files.checkpoint import fetch_metadata, fetch_weights

    (application,) = yaml.safe_load((ROOT / "deploy/serve.yaml").read_text())["applications"]
    config = load_config(application["args"])
    fetch_weights(config, fetch_metadata(config), print)
    command = isolated(sys.executable, "-c", SESSION)
    subprocess.run(command, cwd=ROOT, timeout=2 * PATIENCE, check=True)


def test_the_ray_service_is_consistent():
    from ray.serve.schema import ServeDeploySchema

    from kvmesh.worker.serve.replica import RETIRE_SLACK_SECONDS

    _, service = yaml.safe_load_all((ROOT / "deploy/rayservice.yaml").read_text())
    serve = ServeDeploySchema.model_validate(yaml.safe_load(service["spec"]["serveConfigV2"]))
    config = load_config(serve.applications[0].args)
    assert service["spec"]["rayClusterConfig"]["authOptions"] == {"mode": "token"}
    (workers,) = service["spec"]["rayClusterConfig"]["workerGroupSpecs"]
    pod = workers["template"]["spec"]
    gpus = int(pod["containers"][0]["resources"]["limits"]["nvidia.com/gpu"])
    assert workers["maxReplicas"] * gpus >= config.max_groups * config.tensor_parallel_size
    assert pod["terminationGracePeriodSeconds"] > config.drain_timeout + RETIRE_SLACK_SECONDS


def test_the_two_node_example_asks_for_a_node_for_each_stage():
    from ray.serve.schema import ServeDeploySchema

    from kvmesh.serve.resources import Capacity, Resources, bundles_of, fit

    text = (ROOT / "deploy/two-nodes.yaml").read_text()
    config = load_config(
        ServeDeploySchema.model_validate(yaml.safe_load(text)).applications[0].args
    )
    both = Resources(192, 16)
    placed = fit(config, Capacity(both, both, nodes=(Resources(96, 8),) * 2))
    assert bundles_of(config, placed.rank) == [{"GPU": 8}] * 2


def test_the_launcher_accepts_its_config():
    from ray.autoscaler._private.util import prepare_config, validate_config  # noqa: TID251
    from ray.autoscaler.sdk import get_docker_host_mount_location

    config = prepare_config(yaml.safe_load((ROOT / "deploy/launcher.yaml").read_text()))
    validate_config(config)
    assert config["head_setup_commands"] == config["worker_setup_commands"] == []
    (keys,), on_host = config["file_mounts"], get_docker_host_mount_location(config["cluster_name"])
    assert f"--env-file={on_host}{keys}" in config["docker"]["run_options"]


def test_the_image_has_the_programs_that_the_launchers_head_runs():
    from ray.autoscaler._private.command_runner import SSHCommandRunner  # noqa: TID251

    provider, process = Mock(), Mock()
    provider.internal_ip.return_value = "worker"
    auth = {"ssh_user": "ubuntu", "ssh_private_key": "key"}
    runner = SSHCommandRunner("", "node", provider, auth, "kvmesh", process, True)
    runner.run("uptime")
    runner.run_rsync_up("from", "to")
    programs = {call.args[0][0] for call in process.method_calls}
    installed = re.search("apt-get install .*", (ROOT / "deploy/Dockerfile").read_text())[0].split()
    assert programs == {"ssh", "rsync"} and {"openssh-client", "rsync"} <= set(installed)
