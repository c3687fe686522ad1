"""One name means one model, on real Ray with two gateways: files change, and updates roll.

The tests share the cluster and run in order.
"""

import os
import signal
from itertools import groupby

import pytest

from kvmesh.local.ports import free_port
from tests.support.nodes import running_nodes
from tests.support.server import Client, wait_until
from tests.support.versions import ask, model, overwrite_weights

pytestmark = pytest.mark.slow

TEMPLATE = "{% for m in messages %}a1 {{ m.content }} a2 {% endfor %}a1"


@pytest.fixture(scope="module")
def nodes():
    with running_nodes() as nodes:
        nodes.add_node(cpus=2)
        yield nodes


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    parent = tmp_path_factory.mktemp("models")
    return {letter: model(parent, letter) for letter in "ab"} | {"cache": parent / "cache"}


@pytest.fixture(scope="module")
def settings(folders):
    return {
        "model": str(folders["a"]),
        "served_model_name": "tiny",
        "chat_template": TEMPLATE,
        "dtype": "float32",
        "block_size": 16,
        "kv_cache_tokens": 1024,
        "disk_cache": str(folders["cache"]),
        "routing_policy": "round-robin",
        "replicas": 1,
        "gateways": 2,
        "port": free_port(),
    }


@pytest.fixture(scope="module")
def server(nodes, settings):
    nodes.deploy(**settings)
    wait_until(lambda: nodes.status() == "RUNNING")
    server = Client(f"http://127.0.0.1:{settings['port']}")
    with server.http:
        wait_until(lambda: server.http.get("/health").is_success)
        yield server


def answers(server):
    return {ask(server.url) for _ in range(8)}


def refused_group(server):
    server.scale(2)
    return wait_until(lambda: next((g for g in server.groups() if g["refusal"]), None))


def test_a_group_that_finds_other_weights_stays_out_until_they_are_put_back(server, folders):
    (before,) = answers(server)
    overwrite_weights(folders["a"])
    refused = refused_group(server)
    assert f"differs in the weights from {before[1]}" in refused["refusal"]
    assert answers(server) == {before}
    overwrite_weights(folders["a"])
    assert {g["system_fingerprint"] for g in server.wait_for_groups(2)} == {before[1]}
    assert answers(server) == {before}


def test_an_update_switches_weights_and_tokenizer_once_and_fails_no_request(
    nodes, server, settings, folders
):
    old, replies = {g["id"] for g in server.hold(2)}, [ask(server.url)]
    nodes.deploy(**settings | {"model": str(folders["b"])})

    def updated():
        replies.append(ask(server.url))
        return not old & {g["id"] for g in server.groups()} and nodes.status() == "RUNNING"

    wait_until(updated, interval=0.05)
    before, after = (reply for reply, _ in groupby(replies))
    assert before[1] != after[1]
    assert [{word[0] for word in text.split()} for *_, text in (before, after)] == [{"a"}, {"b"}]


def test_other_weights_are_served_once_no_group_has_the_old(server, folders):
    (old,), (before,) = server.hold(1), answers(server)
    overwrite_weights(folders["b"])
    refused = refused_group(server)
    os.kill(old["pid"], signal.SIGKILL)
    wait_until(lambda: refused["id"] in {g["id"] for g in server.groups("ready")})
    server.hold(1)
    (after,) = answers(server)
    assert after[1] == refused["system_fingerprint"] and after[2] != before[2]


def test_a_clear_reaches_the_disk_of_a_node_with_no_group(server, folders):
    def files():
        return set(folders["cache"].rglob("*.blocks"))

    server.post("/admin/cache/clear")
    ask(server.url, cache_salt="kept")
    server.hold(0)
    kept = files()
    assert kept
    server.post("/admin/cache/clear", cache_salt=None)
    assert files() == kept
    server.post("/admin/cache/clear", cache_salt="kept")
    assert not files()


def respond(server, **fields):
    return server.post("/v1/responses", max_output_tokens=16, temperature=0, **fields)


def test_a_stored_response_outlives_its_gateway_and_goes_with_a_clear(nodes, server):
    def status(response):
        return server.http.get(f"/v1/responses/{response['id']}").status_code

    server.hold(1)
    words = " ".join(f"b{number}" for number in range(100))
    first, other = (respond(server, input=words, cache_salt=salt) for salt in ("mine", "other"))
    assert {status(first) for _ in range(10)} == {200}
    gateways = nodes.pids_named("kvmesh:Gateway")
    assert len(gateways) == 2
    for pid in gateways:
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: len(nodes.pids_named("kvmesh:Gateway") - gateways) == 2)
    wait_until(lambda: nodes.status() == "RUNNING" and status(first) == 200)

    second = respond(server, input="b7", previous_response_id=first["id"], cache_salt="mine")
    cached = second["usage"]["input_tokens_details"]["cached_tokens"]
    assert cached >= first["usage"]["input_tokens"] > 100

    server.post("/admin/cache/clear", cache_salt="mine")
    assert [status(each) for each in (first, second, other)] == [404, 404, 200]
    server.post("/admin/cache/clear")
    assert status(other) == 404


def test_an_update_with_a_broken_template_leaves_the_old_version_serving(
    nodes, server, settings, folders
):
    (old,), before = server.hold(1), answers(server)
    nodes.deploy(**settings | {"model": str(folders["b"]), "chat_template": "{% if %}"})
    seen = set()

    def a_new_group_has_come_and_gone():
        listed = {g["id"] for g in server.groups()}
        assert old["id"] in listed
        seen.update(listed)
        return seen - listed

    wait_until(a_new_group_has_come_and_gone)
    assert answers(server) == before


def test_a_deleted_application_leaves_no_response_and_no_hold(nodes, server):
    server.hold(1)
    respond(server, input="b1")
    assert len(nodes.left_in_store()) == 3  # the response, its history and the hold
    nodes.shut_down_serve()
    wait_until(lambda: not nodes.left_in_store(), 60)
