"""Real servers and their keys: one from a vLLM command line, and the manual's Python."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

import kvmesh
from kvmesh.cluster.errors import StartupError
from kvmesh.local.admin_key import find_key
from kvmesh.local.ports import free_port
from tests.support.checkpoints import tiny_checkpoint
from tests.support.nodes import running_nodes
from tests.support.server import PATIENCE, running_server

pytestmark = pytest.mark.slow

VLLM_FLAGS = """
    --served-model-name first second --trust-remote-code --enable-prefix-caching -tp 1 -pp 1
    --max_model_len=1K --enable-auto-tool-choice --enforce-eager --swap-space 4 --seed 0
    --disable-log-requests --load-format safetensors --kv-cache-tokens 2K --log-level debug
    --api-key client-key-7 --tool-call-parser hermes --reasoning-parser qwen3
    --generation-config vllm
    --override-generation-config '{"max_new_tokens": 3}' --hf-overrides.rope_theta 5e5
    --default-chat-template-kwargs '{"word": "Zebra"}' --chat-template '{{ word }}!'
"""


@pytest.fixture(autouse=True)
def state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "state" / "kvmesh"


def status(url):
    command = [sys.executable, "-m", "kvmesh", "status", "--json", "--url", url]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def with_remote_code(folder, mark):
    shutil.copytree(tiny_checkpoint(), folder)
    (folder / "custom.py").write_text(f"open({str(mark)!r}, 'w')")
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    for name, auto_map in (
        ("config.json", classes),
        ("tokenizer_config.json", {"AutoTokenizer": ["custom.Tokenizer", None]}),
    ):
        file = folder / name
        file.write_text(json.dumps(json.loads(file.read_text()) | {"auto_map": auto_map}))
    return folder


def test_a_vllm_command_line_serves_clients_and_makes_none_of_them_an_admin(tmp_path, state):
    model = with_remote_code(tmp_path / "model", mark := tmp_path / "the code ran")
    flags = [*shlex.split(VLLM_FLAGS), "--tokenizer", tiny_checkpoint()]
    with running_server(model, *flags) as server:
        assert server.http.get("/v1/models").status_code == 401
        server.http.headers["authorization"] = "Bearer client-key-7"
        chat = {"model": "second", "messages": [{"role": "user", "content": "Hello"}]}
        reply = server.post("/v1/chat/completions", **chat, ignore_eos=True, service_tier="flex")
        assert (reply["model"], reply["usage"]["completion_tokens"]) == ("first", 3)
        tokens = server.post("/tokenize", **chat)["tokens"]
        assert server.post("/detokenize", tokens=tokens)["prompt"] == "Zebra!"
        metrics = server.http.get("/metrics").text
        assert re.search(r'kvmesh_left_out_total\{gateway="[^"]+",kind="hint"\} 1', metrics)
        assert "note: --trust-remote-code changes nothing" in server.output()
        assert not mark.exists()

        assert server.http.post("/admin/scale", json={"replicas": 0}).status_code == 401
        (group,) = status(server.url)["groups"]
        assert (group["state"], group["engine"]["max_model_len"]) == ("ready", 1024)

        page = re.search(r"Live page +file://(\S+)", server.output())[1]
        key = re.search(rf'url={server.url}/#key=(\w+)"', Path(page).read_text())[1]
        assert server.http.get("/admin/overview", headers={"x-api-key": key}).status_code == 200
        processes = server.processes()
        seen = [server.output(), *(f"{each.cmdline()} {each.environ()}" for each in processes)]
        files = [path for path in Path(processes[0].cwd()).rglob("*") if path.is_file()]
        seen += [path.read_text(errors="replace") for path in files]
        assert files and re.findall(f".{{0,80}}(?:{key}|client-key-7)", "\n".join(seen)) == []
    assert list(state.iterdir()) == []


def test_the_manuals_local_cluster_works_beside_an_exported_key():
    manual = (Path(__file__).parents[2] / "docs/python.md").read_text()
    snippet = re.search(r"(?s)```python\n(.*?)```", manual)[1]
    environment = os.environ | {"KVMESH_API_KEY": "of another server", "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-c", snippet]
    output = subprocess.check_output(command, env=environment, text=True, timeout=PATIENCE)
    assert output == "HuggingFaceTB/SmolLM2-135M-Instruct\n"


def test_on_a_joined_cluster_the_port_is_checked_keys_hold_and_a_killed_run_is_taken_over(
    monkeypatch,
):
    with running_nodes(head_cpus=1) as nodes:
        for name, value in (nodes.environment | {"KVMESH_API_KEY": "user"}).items():
            monkeypatch.setenv(name, value)
        settings = {"address": nodes.address, "kv_cache_tokens": 1024, "port": free_port()}
        # As another cluster's proxy listens, which Serve's own would join.
        taken = socket.create_server(("127.0.0.1", settings["port"]), reuse_port=True)
        with taken, pytest.raises(StartupError, match="is in use"):
            kvmesh.local_cluster(tiny_checkpoint(), **settings).__enter__()

        with kvmesh.local_cluster(tiny_checkpoint(), **settings) as cluster:

            def answer(path, key):
                headers = {"x-api-key": key}
                return httpx.get(cluster.url + path, headers=headers, trust_env=False).status_code

            assert [answer("/v1/models", key) for key in ("", cluster.api_key)] == [401, 200]
            keys = cluster.api_key, cluster.admin_key
            assert [answer("/admin/cluster", key) for key in keys] == [401, 200]
            assert len(status(cluster.url)["groups"]) == 1
            cluster.process.kill()
        assert find_key(cluster.url) is None

        assert nodes.status() == "RUNNING"
        with kvmesh.local_cluster(tiny_checkpoint(), **settings) as cluster:
            assert answer("/admin/cluster", cluster.admin_key) == 200
        assert nodes.status() is None
