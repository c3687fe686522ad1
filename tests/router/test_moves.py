"""Requests that move between real groups to balance them. The text is always that of staying."""

import contextlib
import threading
import time

import httpx
import pytest

from kvmesh.worker.executor.executor import Executor
from tests.support.engine import B, tiny_config, tokens
from tests.support.gateway import eventually, running_gateway, scrape
from tests.support.groups import in_thread, running_group

pytestmark = pytest.mark.slow


@pytest.fixture
def slow(monkeypatch):
    """While it is set, steps take as long as a large model's."""
    slow, forward = threading.Event(), Executor.forward

    def slowly(self, plan):
        if slow.is_set():
            time.sleep(0.1 + 0.002 * sum(len(step.input_ids) for step in plan.inputs))
        return forward(self, plan)

    monkeypatch.setattr(Executor, "forward", slowly)
    slow.set()
    return slow


@contextlib.contextmanager
def two_groups(family="llama", ranks=1, **settings):
    settings |= {"first_token_ms": 60_000, "speculative_config": {"num_speculative_tokens": 0}}
    config = tiny_config(family, max_model_len=64 * B, **settings)
    with (
        running_group(config, "a") as a,
        running_group(config.model_copy(update={"tensor_parallel_size": ranks}), "b") as b,
        running_gateway(config, [a, b]) as url,
    ):
        yield url, (a, b)
        eventually(lambda: not any(group.load().blocks.leased for group in (a, b)))


def complete(url, prompt, max_tokens, **fields):
    body = {
        "prompt": prompt,
        "max_tokens": max_tokens,
        "ignore_eos": True,
        "seed": 1,
        "logprobs": 0,
    }
    reply = httpx.post(f"{url}/v1/completions", json=body | fields, timeout=120)
    return reply.raise_for_status().json()


def assert_same_as_alone(url, reply, prompt):
    alone = complete(url, prompt, reply["usage"]["completion_tokens"], cache_salt="alone")
    ours, theirs = (each["choices"][0]["logprobs"] for each in (reply, alone))
    assert ours["tokens"] == theirs["tokens"]
    assert ours["token_logprobs"] == pytest.approx(theirs["token_logprobs"], abs=1e-3)


def decoding(groups):
    return sum(bool(group.load().counters.generated_tokens) for group in groups)


def test_a_group_knows_its_speed_before_its_first_request():
    with running_group(tiny_config()) as group:
        load = group.load()
    assert load.rates.step_seconds > 0 and load.rates.prefill > 0
    assert (load.counters.steps, load.blocks.leased, load.blocks.cached) == (0, 0, 0)


def test_a_waiting_request_moves_to_a_group_that_becomes_free_and_pulls_its_prefix(slow):
    prefix = tokens(1, 30 * B)
    with two_groups(max_num_seqs=1) as (url, groups):
        holder = in_thread(complete, url, prefix, 400)
        eventually(lambda: decoding(groups) == 1)
        body = {"prompt": tokens(2, 30 * B), "max_tokens": 400, "ignore_eos": True, "stream": True}
        with httpx.stream("POST", f"{url}/v1/completions", json=body, timeout=60):
            eventually(lambda: decoding(groups) == 2)
            waiter = in_thread(complete, url, [*prefix, 7], 5)
            eventually(lambda: any(group.load().waiting for group in groups))
        reply = waiter.result(60)
        assert not holder.done()
        slow.clear()
        holder.result(60)
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == len(prefix)
        assert sum(group.load().counters.peer_hit_tokens for group in groups) == len(prefix)
        assert scrape(url).total("kvmesh_moves_total", state="waiting") == 1
        assert_same_as_alone(url, reply, [*prefix, 7])


@pytest.mark.parametrize(("family", "ranks"), [("llama", 1), ("llama", 2), ("deepseek_v3", 1)])
def test_a_stream_migrates_with_its_blocks_to_make_room_for_a_long_prompt(slow, family, ranks):
    prompts, long = [tokens(seed, 16 * B) for seed in (1, 2)], tokens(3, 54 * B)
    with two_groups(family, ranks) as (url, groups):
        streams = []
        for count, prompt in enumerate(prompts, start=1):
            streams.append(in_thread(complete, url, prompt, 14 * B))
            eventually(lambda count=count: decoding(groups) == count)
        complete(url, long, 1)
        assert not any(stream.done() for stream in streams)
        slow.clear()
        replies = [stream.result(60) for stream in streams]
        assert scrape(url).total("kvmesh_moves_total", state="decoding") == 1
        computed = sum(group.load().counters.prefill_tokens for group in groups)
        assert computed <= (16 + 16 + 54 + 2) * B
        for reply, prompt in zip(replies, prompts, strict=True):
            assert_same_as_alone(url, reply, prompt)
