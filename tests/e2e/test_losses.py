"""Gateways, Serve's controller and Ray's head are killed in turn, on one cluster."""

import os
import signal

import pytest

from tests.support.adapters import peft_adapter
from tests.support.checkpoints import tiny_checkpoint
from tests.support.nodes import running_nodes
from tests.support.sdks import assert_breaks_and_is_cached
from tests.support.server import alive, pids_of, running_server, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def nodes():
    with running_nodes(durable=True) as nodes:
        nodes.add_node(cpus=2)
        yield nodes


@pytest.fixture(scope="module")
def server(nodes):
    flags = "--served-model-name tiny --enable-lora --cpus-per-rank 1 --max-replicas 2 --gateways 2"
    flags += " --kv-cache-tokens 8192 --block-size 16"
    with running_server(
        tiny_checkpoint(), "--address", nodes.address, *flags.split(), env=nodes.environment
    ) as server:
        yield server


def kill(pids):
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    assert pids and wait_until(lambda: not any(map(alive, pids)), interval=0.01)


def test_behind_the_proxy_a_stream_breaks_with_its_gateway(nodes, server):
    def kill_gateways():
        kill(nodes.pids_named(":Gateway"))

    assert_breaks_and_is_cached(server.url, "chat", kill_gateways)


def test_the_shared_state_outlives_every_process_that_has_held_it(nodes, server):
    def state():
        served = {
            name: server.post("/v1/completions", model=name, prompt="Hi", temperature=0)
            for name in ("tiny", "tuned")
        }
        return (
            {name: (r["system_fingerprint"], r["choices"]) for name, r in served.items()},
            server.get(f"/v1/responses/{response['id']}"),
            server.get("/admin/cluster")["scaling"]["held"],
        )

    first = server.post("/v1/completions", prompt="Hi")["system_fingerprint"]
    server.post("/update_weights_from_disk", model_path=str(tiny_checkpoint(seed=1)))
    adapter = str(peft_adapter(tiny_checkpoint()))
    loading = {"lora_name": "tuned", "lora_path": adapter}
    server.http.post("/v1/load_lora_adapter", json=loading).raise_for_status()
    response = server.post("/v1/responses", input="Hi", max_output_tokens=16)
    groups, before = server.hold(2), state()
    assert before[0]["tiny"][0] != first and before[0]["tiny"] != before[0]["tuned"]

    nodes.kill_head()
    assert server.complete("Hi").completion_tokens == 8
    nodes.restart_head()
    others = nodes.pids_named(":Gateway") | nodes.pids_named("ServeController")
    kill([*others, *(pids_of(group)[0] for group in groups)])
    wait_until(lambda: server.http.get("/health").status_code == 200)
    server.wait_for_groups(2, without=[group["id"] for group in groups])
    assert state() == before
