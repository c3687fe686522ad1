"""A prompt costs the gateway the same whether it has one choice or 128."""

import asyncio

import pytest
from msgspec import msgpack
from pydantic import TypeAdapter, ValidationError

from kvmesh.cluster.cache import hashing
from kvmesh.cluster.protocol.messages import Submit
from kvmesh.cluster.protocol.wire import frame
from kvmesh.router.api.openai.logprobs import TokenNamer
from kvmesh.router.fleet.dispatcher import Dispatcher
from kvmesh.router.pipeline.fields import TokenIds
from kvmesh.router.text.detokenizer import Detokenizer
from kvmesh.router.text.reply import Reply
from tests.support.stage import HttpStage, until

TEXT = "/v1/completions"
N = 128
PROMPT = [10 + n % 200 for n in range(500)]


def calls(monkeypatch, owner, name):
    """The arguments of each call."""
    made, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: made.append(given) or real(*given))
    return made


async def test_the_prompt_is_hashed_routed_and_sent_once_for_each_group_it_runs_on(monkeypatch):
    packed = calls(monkeypatch, hashing, "pack_tokens")
    async with HttpStage() as stage:
        first = await stage.add("first")
        body = {"prompt": PROMPT, "n": N, "max_tokens": 4}
        reply = asyncio.create_task(stage.client.post(TEXT, json=body))
        await until(lambda: len(first.sequences) == N)
        second = await stage.add("second")
        first.step(2)
        first.die()
        second.keep_stepping()
        choices = (await reply).raise_for_status().json()["choices"]

        assert [c["token_ids"] for c in choices] == [
            [10 + 1000 * choice + at for at in range(4)] for choice in range(N)
        ]
        assert [len(tokens) for (tokens,) in packed] == [len(PROMPT), len(PROMPT) + 2]
        assert len(stage.fleet.journal.routings) == 2
        for group in (first, second):
            (submit,) = group.received(Submit)
            assert frame(submit).count(msgpack.encode(PROMPT)) == 1


@pytest.mark.parametrize("stream", [False, True])
def test_an_echoed_prompt_is_spelt_and_scored_once(toy, monkeypatch, stream):
    def choices(n):
        body = {"prompt": [PROMPT[:50], PROMPT[7:40]], "echo": True, "logprobs": 2, "n": n}
        if not stream:
            return toy.http.post(TEXT, json=body).json()["choices"]
        chunks = [event["choices"][0] for event in toy.events(TEXT, body)[:-1]]
        return sorted(chunks, key=lambda chunk: chunk["index"])

    toy.backend.say(7)
    alone = choices(1)
    fed, named = calls(monkeypatch, Detokenizer, "feed"), calls(monkeypatch, TokenNamer, "by_name")
    assert choices(N) == [alone[index // N] | {"index": index} for index in range(2 * N)]
    assert len(fed) == 50 + 33 + 2 * N
    assert len(named) == 49 + 32 + 2 * N


def test_running_usage_does_not_visit_every_choice_for_every_chunk(toy, monkeypatch):
    reads = []

    class Counted(Reply):
        def __getattribute__(self, name):
            reads.append(name == "reasoning_tokens")
            return super().__getattribute__(name)

    monkeypatch.setattr("kvmesh.router.pipeline.run.Reply", Counted)
    toy.backend.say(7, 8, 9)
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last, _ = toy.events(TEXT, {"prompt": PROMPT, "n": N, "stream_options": options})
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == list(range(1, 3 * N + 1))
    assert (last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]) == (500, 3 * N)
    assert 0 < sum(reads) <= 2 * len(chunks)


async def test_the_loop_turns_between_the_prompts_of_one_request(monkeypatch):
    turn, turns, start = 0, [], Dispatcher.start

    async def count():
        nonlocal turn
        while True:
            turn += 1
            await asyncio.sleep(0)

    monkeypatch.setattr(Dispatcher, "start", lambda *given: turns.append(turn) or start(*given))
    async with HttpStage() as stage:
        (await stage.add("only")).keep_stepping()
        counting = asyncio.create_task(count())
        reply = await stage.client.post(TEXT, json={"prompt": [[10]] * 50, "max_tokens": 1})
        counting.cancel()
    assert len(reply.json()["choices"]) == len(set(turns)) == 50


def test_a_long_list_of_ids_is_checked_in_slices_with_the_same_outcome():
    ids, adapter = [*range(100_000)], TypeAdapter(TokenIds)
    assert adapter.validate_python(ids) == ids
    with pytest.raises(ValidationError) as refusal:
        adapter.validate_python([*ids, -1])
    assert refusal.value.errors()[0]["loc"] == (100_000,)
