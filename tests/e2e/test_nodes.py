"""Groups that come, go and fail on one cluster of several nodes, joined with --address.

The tests share the cluster and run in order. Each begins by holding the groups that it needs.
"""

import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvmesh.cluster.config.model import DEFAULT_MODEL
from kvmesh.cluster.errors import StartupError
from tests.support.checkpoints import tiny_checkpoint
from tests.support.nodes import running_nodes
from tests.support.server import alive, pids_of, running_server, wait_until

pytestmark = pytest.mark.slow

HEALTH_TIMEOUT = 10
LENGTH = 600
STREAMS = {
    "greedy": {"prompt": "One"},
    "seeded": {"prompt": "Two", "temperature": 1.0, "top_p": 0.9, "seed": 7},
    "grammar": {
        "prompt": "Three",
        "temperature": 1.0,
        "seed": 8,
        "structured_outputs": {"regex": "([a-z]{3,9} [0-9]{2};){400}"},
    },
}


def settings():
    return {
        "model": str(tiny_checkpoint()),
        "dtype": "float32",
        "block_size": 16,
        "kv_cache_tokens": 16384,
        "health_timeout": HEALTH_TIMEOUT,
        "cpus_per_rank": 1,
        "replicas": 1,
    }


@pytest.fixture(scope="module")
def nodes():
    with running_nodes() as nodes:
        for _ in range(2):
            nodes.add_node(cpus=1)
        yield nodes


@pytest.fixture(scope="module")
def server(nodes):
    flags = [f"--{k.replace('_', '-')}={v}" for k, v in settings().items() if k != "model"]
    with running_server(
        settings()["model"], "--address", nodes.address, *flags, env=nodes.environment
    ) as server:
        yield server


@pytest.fixture(scope="module")
def undisturbed(server):
    with ThreadPoolExecutor() as pool:
        replies = pool.map(lambda s: server.complete(**s, max_tokens=LENGTH), STREAMS.values())
        return [reply.text for reply in replies]


def test_a_second_command_on_the_cluster_is_refused_and_harms_nothing(nodes, server):
    (group,) = server.hold(1)
    flags = "--address", nodes.address, "--port", port_of(server)
    with pytest.raises(StartupError, match="another `kvmesh serve` is running"):
        running_server(tiny_checkpoint(), *flags, env=nodes.environment).__enter__()
    assert server.complete("Hello").group == group["id"]


def stream_through(server, fault):
    """Run all three streams, and once all have begun, call `fault` on the busiest group."""
    homes = {}

    def run(name):
        def note(chunks, group):
            homes[name] = group

        return server.complete(**STREAMS[name], max_tokens=LENGTH, on_chunk=note)

    groups = {group["id"]: group for group in server.groups()}
    with ThreadPoolExecutor() as pool:
        streams = [pool.submit(run, name) for name in STREAMS]
        wait_until(lambda: len(homes) == len(STREAMS), interval=0.005)
        victim = groups[max(homes.values(), key=list(homes.values()).count)]
        assert not any(stream.done() for stream in streams), "too short to be disturbed"
        fault(victim)
        return victim, [stream.result() for stream in streams]


def assert_gone(nodes, group, groups_left):
    wait_until(lambda: not any(map(alive, pids_of(group))))
    wait_until(lambda: nodes.placement_groups() == groups_left)


def port_of(server):
    return int(server.url.rpartition(":")[2])


def prompts(seed, count):
    chance = random.Random(seed)
    return [chance.choices(range(100, 40_000), k=320) for _ in range(count)]


def held_tokens(server, group, some_prompts):
    return sum(server.matches(prompt).get(group["id"], 0) for prompt in some_prompts)


def test_requests_with_one_id_are_independent_behind_the_proxy(server):
    def ask(prompt):
        body = {"prompt": prompt[:9], "max_tokens": 30, "temperature": 0}
        reply = server.http.post("/v1/completions", json=body, headers={"X-Request-Id": "same"})
        return reply.json()["choices"][0]["text"]

    some = prompts("one id", 4)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, some)) == [ask(prompt) for prompt in some]


def test_a_hang_up_reaches_the_group_through_the_proxy(server):
    body = {"prompt": "Once", "max_tokens": 2000, "ignore_eos": True, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        next(response.iter_lines())
    wait_until(lambda: 'outcome="cancelled"} 1.0' in server.http.get("/metrics").text, 20)
    wait_until(lambda: server.groups()[0]["running"] == 0, 20)


def test_a_new_group_pulls_the_hot_prefixes_before_it_is_ready(server):
    (old,) = server.hold(1)
    hot = prompts("hot", 3)
    for prompt in hot * 3:
        server.complete(prompt)
    (new,) = (group for group in server.hold(2) if group["id"] != old["id"])
    assert new["ranks"][0]["node"] != old["ranks"][0]["node"]
    assert held_tokens(server, new, hot) == 3 * 320


@pytest.mark.parametrize("part", ["rank", "replica", "node"])
def test_a_kill_in_mid_stream_changes_no_text(nodes, server, undisturbed, part):
    def kill(group):
        if part == "node":
            nodes.kill_node(group["ranks"][0]["node"])
        else:
            os.kill(pids_of(group)[part == "rank"], signal.SIGKILL)

    server.hold(2)
    victim, replies = stream_through(server, kill)
    print(f"longest pause after a killed {part}: {max(r.longest_pause for r in replies):.2f} s")
    assert [reply.text for reply in replies] == undisturbed
    if part == "node":
        nodes.add_node(cpus=1)
    server.wait_for_groups(2, without=[victim["id"]])
    assert_gone(nodes, victim, groups_left=2)


def test_a_retiring_group_hands_over_its_streams_and_blocks(nodes, server, undisturbed):
    before, cached = server.hold(2), prompts("cached", 12)
    with ThreadPoolExecutor(12) as pool:
        assert len({reply.group for reply in pool.map(server.complete, cached)}) == 2
    _, replies = stream_through(server, lambda _: server.scale(1))
    assert [reply.text for reply in replies] == undisturbed
    (heir,) = server.wait_for_groups(1)
    kept = sum(server.complete(prompt).cached_tokens for prompt in cached) / (12 * 320)
    print(f"cached tokens kept from 2 groups to 1: {kept:.0%}")
    assert kept >= 0.9
    assert_gone(nodes, next(g for g in before if g["id"] != heir["id"]), groups_left=1)


def test_a_replica_killed_while_loading_leaves_nothing(nodes, server):
    (first,) = server.hold(1)
    server.scale(2)
    (starting,) = wait_until(lambda: server.groups("starting"), interval=0.05)
    (rank,) = wait_until(lambda: nodes.pids_named("RankActor") - set(pids_of(first)), interval=0.05)
    os.kill(starting["pid"], signal.SIGKILL)
    wait_until(lambda: not alive(rank))
    server.hold(1)
    wait_until(lambda: nodes.placement_groups() == 1)


def test_an_update_to_two_ranks_spans_nodes_and_keeps_the_cache(nodes, server, undisturbed):
    (old,), cached = server.hold(1), prompts("update", 4)
    texts = [server.complete(prompt).text for prompt in cached]
    nodes.add_node(cpus=1)
    nodes.deploy(**settings(), tensor_parallel_size=2, port=port_of(server))
    answered = 0
    while [group["id"] == old["id"] for group in server.groups()] != [False]:
        assert server.complete(**STREAMS["greedy"], max_tokens=LENGTH).text == undisturbed[0]
        answered += 1
    assert answered
    (new,) = server.wait_for_groups(1)
    assert len({rank["node"] for rank in new["ranks"]}) == 2
    replies = [server.complete(prompt) for prompt in cached]
    assert [(reply.text, reply.cached_tokens) for reply in replies] == [(t, 320) for t in texts]
    assert_gone(nodes, old, groups_left=1)


def test_a_frozen_rank_is_killed_and_its_replacement_goes_on(nodes, server, undisturbed):
    server.hold(1)
    victim, replies = stream_through(server, lambda g: os.kill(pids_of(g)[-1], signal.SIGSTOP))
    assert [reply.text for reply in replies] == undisturbed
    assert max(reply.longest_pause for reply in replies) >= HEALTH_TIMEOUT
    assert_gone(nodes, victim, groups_left=1)


def test_a_pipeline_spans_nodes_and_keeps_the_cache(nodes, server, undisturbed):
    (old,), (prompt,) = server.hold(1), prompts("stages", 1)
    text = server.complete(prompt).text
    nodes.add_node(cpus=1)
    nodes.deploy(**settings(), pipeline_parallel_size=2, port=port_of(server))
    (new,) = server.wait_for_groups(1, without=[old["id"]])
    assert len({rank["node"] for rank in new["ranks"]}) == 2
    assert [rank["layers"] for rank in new["ranks"]] == [[0], [1]]
    reply = server.complete(prompt)
    assert (reply.text, reply.cached_tokens) == (text, 320)
    assert stream_through(server, lambda group: None)[1][1].text == undisturbed[1]
    assert_gone(nodes, old, groups_left=1)


@pytest.mark.full
def test_a_group_outlives_a_silence_and_a_step_longer_than_the_health_timeout(nodes, server):
    (old,), (prompt,) = server.hold(1), prompts("other weights", 1)
    server.complete(prompt)
    nodes.add_node(cpus=2)
    # A real model's shape, so that one step can take long.
    slow = {"model": DEFAULT_MODEL, "load_format": "dummy", "kernels": "torch"}
    slow |= {"tensor_parallel_size": 2, "max_num_batched_tokens": 8192, "health_timeout": 4}
    nodes.deploy(**settings() | slow, port=port_of(server))
    (group,) = server.wait_for_groups(1, without=[old["id"]])
    wait_until(lambda: nodes.status() == "RUNNING")
    time.sleep(6)
    assert server.complete(prompt, max_tokens=1).cached_tokens == 0
    for length in (1500, 3000, 6000, 8000):
        started = time.monotonic()
        assert server.complete([length] * length, max_tokens=1).group == group["id"]
        if time.monotonic() - started > 6:
            break
    else:
        pytest.skip("no prompt takes this machine long enough")
    assert [same["id"] for same in server.groups()] == [group["id"]]


def test_leaving_takes_the_application_away_and_not_the_cluster(nodes, server):
    (group,) = server.hold(1)
    server.process.terminate()
    assert server.process.wait(120) == 0
    assert nodes.status() is None
    assert_gone(nodes, group, groups_left=0)
    assert not nodes.pids_named("RankActor") | nodes.pids_named("ServeReplica")
