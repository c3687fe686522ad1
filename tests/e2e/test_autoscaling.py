"""Load moves the number of groups, and Ray's cluster autoscaler the number of nodes."""

import contextlib
import itertools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from kvmesh.local.ports import free_port
from tests.support.checkpoints import tiny_checkpoint
from tests.support.nodes import running_nodes
from tests.support.server import Client, alive, pids_of, wait_until

pytestmark = pytest.mark.slow

SHARED_PREFIX = list(range(1000, 1200))


@pytest.fixture(scope="module")
def nodes():
    with running_nodes(autoscaled=True) as nodes:
        yield nodes


@pytest.fixture(scope="module")
def server(nodes):
    port = free_port()
    nodes.deploy(
        model=str(tiny_checkpoint()),
        port=port,
        min_replicas=0,
        max_replicas=3,
        upscale_delay=1,
        downscale_delay=6,
        max_num_seqs=2,
        max_waiting=6,
        first_token_ms=60_000,  # so that only a full queue refuses, however slow the machine
        kv_cache_tokens=4096,
        health_timeout=10,
    )
    wait_until(lambda: nodes.status() == "RUNNING")
    server = Client(f"http://127.0.0.1:{port}")
    with server.http:
        yield server


@contextlib.contextmanager
def users(server, count):
    """Users that ask without a pause. Yields the groups that answered; any failure is raised."""
    done, answered, numbers = threading.Event(), set(), itertools.count(2000)

    def user():
        while not done.is_set():
            reply = server.complete([*SHARED_PREFIX, next(numbers)], max_tokens=100)
            assert reply.completion_tokens == 100
            answered.add(reply.group)

    with ThreadPoolExecutor(count) as pool:
        running = [pool.submit(user) for _ in range(count)]
        try:
            yield answered
        finally:
            done.set()
            for one in running:
                one.result()


def test_load_takes_the_groups_from_one_to_three_and_back(nodes, server):
    with users(server, 1):
        server.wait_for_groups(1)
        assert nodes.node_count() == 2
        with users(server, 7) as answered:
            groups = server.wait_for_groups(3)
            assert len({group["ranks"][0]["node"] for group in groups}) == 3
            # Every request has the same prefix, and still every group gets work.
            wait_until(lambda: answered >= {group["id"] for group in groups})
        server.wait_for_groups(1)


def test_overload_and_hang_ups_then_silence_end_at_zero(nodes, server):
    def impatient(number):
        body = {"prompt": [number + 100], "max_tokens": 1500, "ignore_eos": True}
        with contextlib.suppress(httpx.ReadTimeout):
            return server.http.post("/v1/completions", json=body, timeout=2).status_code

    server.hold(1)
    with ThreadPoolExecutor(40) as pool:
        statuses = set(pool.map(impatient, range(40)))
    assert 429 in statuses
    assert statuses <= {200, 429, None}
    wait_until(lambda: [(g["running"], g["waiting"]) for g in server.groups()] == [(0, 0)])
    assert server.groups()[0]["blocks"]["leased"] == 0
    server.scale(None)
    server.wait_for_groups(0)
    wait_until(lambda: nodes.placement_groups() == 0)
    assert server.http.get("/health").status_code == 200


def test_a_request_wakes_it_from_zero(server):
    server.wait_for_groups(0)
    assert server.complete("Hello").completion_tokens == 8


def test_a_rank_frozen_while_idle_is_noticed(server):
    (group,) = server.hold(1)
    os.kill(group["ranks"][0]["pid"], signal.SIGSTOP)
    wait_until(lambda: not any(map(alive, pids_of(group))))
    assert server.complete("Hello").group != group["id"]
