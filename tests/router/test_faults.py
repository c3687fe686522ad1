"""Real groups die, freeze and retire under real HTTP streams, and the text does not change."""

import contextlib
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from kvmesh.cluster.config.serve import ServeConfig
from tests.support.checkpoints import tiny_checkpoint
from tests.support.gateway import (
    StaticDirectory,
    cluster_groups,
    eventually,
    running_gateway,
    scrape,
)
from tests.support.groups import running_group

pytestmark = pytest.mark.slow

DEADLINE = 6
TOKENS = 120
BODIES = [
    {"temperature": 0},
    {"temperature": 1, "seed": 7, "n": 2, "top_p": 0.9, "frequency_penalty": 0.5},
    {"temperature": 1, "seed": 8, "structured_outputs": {"regex": "([a-z]{1,5} [0-9], ){200}"}},
]


def configure(**settings):
    model = str(tiny_checkpoint(num_hidden_layers=3))
    return ServeConfig(
        model=model, served_model_name="tiny", dtype="float32", kv_cache_tokens=4096, **settings
    )


class Stream:
    def __init__(self, url, body):
        self.url = url
        self.body = {"model": "tiny", "prompt": "Once upon a time", "max_tokens": TOKENS, **body}
        self.body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        self.texts = [""] * body.get("n", 1)

    def read(self):
        with httpx.stream(
            "POST", f"{self.url}/v1/completions", json=self.body, timeout=120
        ) as reply:
            assert reply.status_code == 200
            lines = b""
            for data in reply.iter_bytes():
                *whole, lines = (lines + data).split(b"\n\n")
                for event in (json.loads(line[6:]) for line in whole if b"{" in line):
                    for choice in event["choices"]:
                        self.texts[choice["index"]] += choice["text"]
                    usage = event.get("usage")
        assert usage["completion_tokens"] == TOKENS * len(self.texts)
        return self.texts


@pytest.fixture(scope="module")
def spare():
    with running_group(configure(), "spare", processes=True) as group:
        yield group


@pytest.fixture(scope="module")
def directory():
    return StaticDirectory()


@pytest.fixture(scope="module")
def url(directory):
    with running_gateway(configure(health_timeout=DEADLINE), directory) as url:
        yield url


def list_only(url, directory, group):
    directory.listings = StaticDirectory([group]).listings
    wanted = {group.info.id: "ready"}
    eventually(lambda: {name: g["state"] for name, g in cluster_groups(url).items()} == wanted)


@pytest.fixture(scope="module")
def undisturbed(url, directory, spare):
    list_only(url, directory, spare)
    return [Stream(url, body).read() for body in BODIES]


@contextlib.contextmanager
def streams_on(url, group):
    """Yields streams that have all begun, with the group's first rank stopped in mid-reply.

    The rank runs only in short bursts until then, so no stream can finish first.
    """
    streams, leader = [Stream(url, body) for body in BODIES], group.pids[0]

    # A rank's first grammar takes it seconds, which is too long to spend in bursts.
    warm_up = streams[-1].body | {"max_tokens": 1}
    httpx.post(f"{url}/v1/completions", json=warm_up, timeout=120).raise_for_status()

    def begun():
        os.kill(leader, signal.SIGCONT)
        time.sleep(0.01)
        os.kill(leader, signal.SIGSTOP)
        return all(text for stream in streams for text in stream.texts)

    with ThreadPoolExecutor() as pool:
        os.kill(leader, signal.SIGSTOP)
        readers = [pool.submit(stream.read) for stream in streams]
        eventually(lambda: scrape(url).total("kvmesh_requests_in_flight") == len(streams))
        eventually(begun, timeout=120)
        yield streams
        for reader in readers:
            reader.result()


@pytest.mark.parametrize(
    ("ranks", "stages", "victim", "blow"),
    [
        (2, 1, 1, signal.SIGKILL),
        (2, 1, 1, signal.SIGSTOP),
        (1, 1, 0, signal.SIGSTOP),
        (1, 3, 1, signal.SIGKILL),  # the middle stage
    ],
)
@pytest.mark.halved
def test_a_killed_or_frozen_rank_changes_no_text(
    url, directory, spare, undisturbed, ranks, stages, victim, blow
):
    config = configure(
        tensor_parallel_size=ranks, pipeline_parallel_size=stages, health_timeout=DEADLINE
    )
    before = scrape(url).total("kvmesh_failovers_total", cause="lost")
    with running_group(config, f"doomed-{ranks}-{blow.name}", processes=True) as doomed:
        list_only(url, directory, doomed)
        with streams_on(url, doomed) as streams:
            directory.add(spare)
            eventually(lambda: cluster_groups(url).get("spare", {}).get("state") == "ready")
            os.kill(doomed.pids[victim], blow)
            if victim:
                os.kill(doomed.pids[0], signal.SIGCONT)
    assert [stream.texts for stream in streams] == undisturbed
    assert scrape(url).total("kvmesh_failovers_total", cause="lost") == before + len(streams)
    eventually(lambda: not spare.load().blocks.leased)


def test_when_the_only_group_is_killed_streams_wait_for_the_replacement(
    url, directory, spare, undisturbed
):
    with running_group(configure(), "alone", processes=True) as alone:
        list_only(url, directory, alone)
        with streams_on(url, alone) as streams:
            os.kill(alone.pids[0], signal.SIGKILL)
            eventually(lambda: scrape(url).total("kvmesh_requests_awaiting_group") == len(streams))
            assert httpx.get(f"{url}/health").status_code == 503
            list_only(url, directory, spare)
    assert [stream.texts for stream in streams] == undisturbed


def test_a_retiring_group_hands_its_streams_over(url, directory, spare, undisturbed):
    with (
        running_group(configure(), "retiring", processes=True) as group,
        ThreadPoolExecutor() as pool,
    ):
        list_only(url, directory, group)
        with streams_on(url, group) as streams:
            directory.add(spare)
            drained = pool.submit(group.drain, ["spare"])
            time.sleep(0.05)  # so that the call is in the rank's pipe when it wakes
            os.kill(group.pids[0], signal.SIGCONT)
        drained.result()
    assert [stream.texts for stream in streams] == undisturbed
    assert scrape(url).total("kvmesh_failovers_total", cause="retired") == len(streams)


def test_overload_gets_429_and_hang_ups_leave_no_load():
    with (
        running_group(configure(max_num_seqs=2), "small", processes=True) as small,
        running_gateway(configure(max_waiting=2), [small]) as url,
    ):
        body = Stream(url, {"max_tokens": 2000}).body
        with httpx.Client(base_url=url, timeout=60) as client, contextlib.ExitStack() as streams:
            os.kill(small.pids[0], signal.SIGSTOP)  # so the answers cannot have waited for it
            replies = [
                streams.enter_context(client.stream("POST", "/v1/completions", json=body))
                for _ in range(10)
            ]
            assert [reply.status_code for reply in replies] == [200] * 4 + [429] * 6
            assert int(replies[-1].headers["retry-after"]) >= 1
            os.kill(small.pids[0], signal.SIGCONT)
            eventually(lambda: cluster_groups(url)["small"]["waiting"] == 2)

        def at_rest():
            group = cluster_groups(url)["small"]
            return group["running"] == group["waiting"] == group["blocks"]["leased"] == 0

        eventually(at_rest)
        assert scrape(url).total("kvmesh_generations_total", outcome="cancelled") == 4
