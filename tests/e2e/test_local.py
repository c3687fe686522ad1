"""`kvmesh serve` on its private Ray: the default server, and a second copy beside it."""

import contextlib
import os
import random
import re
import shlex
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

import kvmesh
from kvmesh.cluster.config.model import DEFAULT_MODEL
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.config.sizes import parse_size
from kvmesh.cluster.model_files.checkpoint import fetch_metadata, fetch_weights
from tests.support.checkpoints import tiny_checkpoint
from tests.support.sdks import STREAMS, assert_breaks_and_is_cached
from tests.support.server import Client, Server, alive, running_server, wait_until

pytestmark = pytest.mark.slow


def random_prompt(seed, length):
    return random.Random(seed).choices(range(100, 40_000), k=length)


@pytest.fixture(scope="module")
def default():
    fetch_weights(ServeConfig(), fetch_metadata(ServeConfig()), print)
    with running_server() as server:
        yield server


@pytest.fixture(scope="class")
def pair(default, tmp_path_factory):
    """Two gateways, and groups of two ranks, from a folder with modules named as ours."""
    folder = tmp_path_factory.mktemp("project")
    for name in ("worker", "router", "cluster"):
        (folder / f"{name}.py").write_text("raise SystemExit('the wrong module was imported')")
    shutil.copytree(tiny_checkpoint(), folder / "tiny")
    settings = {"replicas": 4, "tensor_parallel_size": 2, "kv_cache_tokens": 8192, "block_size": 16}
    settings |= {"gateways": 2}
    with contextlib.chdir(folder), kvmesh.local_cluster("tiny", **settings) as cluster:
        yield Server(cluster)


def test_the_openai_sdk_streams_a_real_answer(default):
    client = openai.OpenAI(base_url=f"{default.url}/v1", api_key="unused")
    question = [{"role": "user", "content": "What is the capital of France?"}]
    chunks = client.chat.completions.create(
        model=DEFAULT_MODEL, messages=question, temperature=0, max_tokens=24, stream=True
    )
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def test_the_start_is_calm_and_its_curl_line_works(default):
    lines = default.output().split("\n  curl ")[0].splitlines()
    assert len(lines) < 20
    assert any(line.startswith("  Kernels") for line in lines)
    curl = re.search(r"^  (curl .*)", default.output(), re.MULTILINE)[1]
    answer = subprocess.run([*shlex.split(curl), "--noproxy", "*"], capture_output=True, text=True)
    assert '"assistant"' in answer.stdout


def test_memory_beside_the_pool_is_within_budget(default):
    pool = parse_size(re.search(r"tokens a group \((.*?)\)", default.output())[1])
    resident = sum(process.memory_info().rss for process in default.processes())
    assert resident - pool < 2.5e9


def test_only_ranks_load_torch(default):
    with_torch = {
        process.pid
        for process in default.processes()
        if any("libtorch" in mapping.path for mapping in process.memory_maps())
    }
    assert with_torch == {rank["pid"] for rank in default.groups()[0]["ranks"]}


def test_ray_demands_a_token(default):
    gcs = next(process for process in default.processes() if process.name() == "gcs_server")
    assert gcs.environ()["RAY_AUTH_MODE"] == "token"
    assert len(gcs.environ()["RAY_AUTH_TOKEN"]) >= 32


class TestTwoGroups:
    def test_both_copies_serve_their_own_model(self, default, pair):
        assert [model["id"] for model in pair.get("/v1/models")["data"]] == ["tiny"]
        assert [model["id"] for model in default.get("/v1/models")["data"]] == [DEFAULT_MODEL]

    def test_four_groups_start_at_once_on_one_node(self, pair):
        heads = [[rank["kv_heads"] for rank in group["ranks"]] for group in pair.wait_for_groups(4)]
        assert heads == [[[0, 1], [2]]] * 4
        assert "WARNING" not in pair.output()

    def test_cold_requests_spread_and_follow_ups_go_to_the_holder(self, pair):
        pair.hold(2)
        prompts = [random_prompt(seed, 300 + seed) for seed in range(8)]
        with ThreadPoolExecutor(8) as pool:
            cold = list(pool.map(pair.complete, prompts))
        assert {reply.cached_tokens for reply in cold} == {0}
        assert len({reply.group for reply in cold}) == 2
        for prompt, first in zip(prompts, cold, strict=True):
            again = pair.complete([*prompt, 50, 51, 52])
            assert (again.group, again.cached_tokens) == (first.group, len(prompt))

    def test_requests_with_one_id_are_independent(self, pair):
        def ask(seed):
            body = {"prompt": random_prompt(seed, 9), "max_tokens": 30, "temperature": 0}
            reply = pair.http.post("/v1/completions", json=body, headers={"X-Request-Id": "same"})
            assert reply.headers["x-request-id"] == "same"
            return reply.json()["choices"][0]["text"]

        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(ask, range(4))) == [ask(seed) for seed in range(4)]

    @pytest.mark.parametrize("sdk", STREAMS)
    def test_a_stream_breaks_with_its_gateway_and_its_retry_is_a_hit(self, pair, sdk):
        def gateways():
            return {p.pid: p for p in pair.processes() if "".join(p.cmdline()).endswith(":Gateway")}

        def kill_its_gateway():
            ours = {c.laddr for c in psutil.Process().net_connections()}
            for gateway in gateways().values():
                if any(c.raddr in ours for c in gateway.net_connections()):
                    gateway.kill()

        def listening():
            port = int(pair.url.rpartition(":")[2])
            found = (c for each in gateways().values() for c in each.net_connections())
            return sum(c.laddr.port == port and not c.raddr for c in found) == 2

        pair.http.close()
        pair.http = Client(pair.url).http
        assert_breaks_and_is_cached(pair.url, sdk, kill_its_gateway)
        wait_until(listening)

    def test_requests_wait_at_the_port_while_every_gateway_is_replaced(self, pair):
        before = pair.complete(random_prompt("waiting", 40))
        gateways = [p for p in pair.processes() if p.cmdline()[0].endswith(":Gateway")]
        assert len(gateways) == 2
        for gateway in gateways:
            gateway.kill()
        wait_until(lambda: not any(alive(gateway.pid) for gateway in gateways), interval=0.01)
        assert Client(pair.url).complete(random_prompt("waiting", 40)).text == before.text

    def test_no_process_outlives_a_killed_command(self, pair):
        processes = pair.processes()
        folder = processes[0].cwd()
        pair.process.kill()
        wait_until(lambda: not any(alive(process.pid) for process in processes), 60)
        assert not os.path.exists(folder)


def test_a_hang_up_reaches_the_group(default):
    body = {"prompt": "Once", "max_tokens": 8000, "ignore_eos": True, "stream": True}
    with default.http.stream("POST", "/v1/completions", json=body) as response:
        next(response.iter_lines())
    wait_until(lambda: default.groups()[0]["running"] == 0, 20)


def test_sigterm_to_the_whole_process_group_drains_too():
    def terminate(chunks, group):
        if chunks == 1:
            os.killpg(server.process.pid, signal.SIGTERM)  # as `timeout` and supervisors do

    with running_server(tiny_checkpoint(), "--kv-cache-tokens", 4096) as server:
        assert server.complete("Once", terminate, max_tokens=2000).completion_tokens == 2000
        assert server.process.wait(60) == 0


def test_an_interrupt_finishes_the_streams_and_leaves_nothing(default):
    processes, folder = default.processes(), psutil.Process(default.process.pid).cwd()

    def interrupt(chunks, group):
        if chunks == 1:
            os.killpg(default.process.pid, signal.SIGINT)  # as Ctrl-C does

    assert default.complete("Once", interrupt, max_tokens=120).completion_tokens == 120
    assert default.process.wait(60) == 0
    assert [process for process in processes if alive(process.pid)] == []
    assert not os.path.exists(folder)
    assert "Traceback" not in default.output()


def test_the_command_ends_with_its_raylet_and_leaves_nothing():
    soon = {"RAY_health_check_period_ms": "1000"}
    with running_server(tiny_checkpoint(), "--kv-cache-tokens", 1024, env=soon) as server:
        processes = server.processes()
        next(process for process in processes if process.name() == "raylet").kill()
        assert server.process.wait(60) == 1
        assert "error: lost the Ray cluster" in server.output()
        wait_until(lambda: not any(alive(process.pid) for process in processes), 30)
