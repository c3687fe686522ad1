"""A clear reaches what every gateway holds of a tenant's text."""

import asyncio
import json

import httpx

from kvmesh.cluster.protocol.messages import Submit
from kvmesh.router.admin import notices
from kvmesh.router.text.encoder import ChatEncoder
from tests.support.checkpoints import tiny_checkpoint
from tests.support.engine import tiny_config
from tests.support.gateway import StaticDirectory, running_gateway
from tests.support.groups import running_group
from tests.support.stage import HttpStage, until


def test_every_gateway_forgets_that_tenants_prompts_and_a_running_response_is_not_stored(
    monkeypatch,
):
    encoders, real = [], ChatEncoder.__init__
    monkeypatch.setattr(
        ChatEncoder, "__init__", lambda self, *args: encoders.append(self) or real(self, *args)
    )

    def salts():
        return [{key.salt for key, _ in list(encoder._cache)} for encoder in encoders]

    config = tiny_config(model=str(tiny_checkpoint()), gateways=2, kv_cache_tokens=4096)
    with running_group(config) as group:
        directory = StaticDirectory([group])
        with running_gateway(config, directory) as one, running_gateway(config, directory) as two:
            body = {"input": "Some words. " * 100, "max_output_tokens": 16}
            for url, salt in [(one, "a"), (one, "b"), (two, "a"), (two, "b")]:
                reply = httpx.post(f"{url}/v1/responses", json=body | {"cache_salt": salt})
                assert reply.json()["store"]
            assert salts() == [{"a", "b"}] * 2

            body |= {
                "cache_salt": "a",
                "stream": True,
                "max_output_tokens": 1000,
                "ignore_eos": True,
            }
            with httpx.stream("POST", f"{two}/v1/responses", json=body, timeout=60) as stream:
                events = (json.loads(x[6:]) for x in stream.iter_lines() if x.startswith("data: {"))
                running = next(events)["response"]["id"]
                httpx.post(f"{one}/admin/cache/clear", json={"cache_salt": "a"}).raise_for_status()
                assert salts() == [{"b"}] * 2
                *_, last = events
            assert last["response"]["usage"]["output_tokens"] == 1000
            assert httpx.get(f"{one}/v1/responses/{running}").status_code == 404


async def test_a_request_that_waited_or_moves_after_its_tenants_clear_is_to_leave_no_blocks():
    async with HttpStage() as stage:

        def ask(token, salt):
            body = {"prompt": [token], "max_tokens": 4, "cache_salt": salt}
            return asyncio.create_task(stage.client.post("/v1/completions", json=body))

        async def clear(**body):
            (await stage.client.post("/admin/cache/clear", json=body)).raise_for_status()

        async def marked(group, count):
            await until(lambda: len(group.sequences) == count)
            return {s.request.prompt[0] for s in group.received(Submit) if s.cleared}

        replies = [ask(10, "a"), ask(20, "b"), ask(30, None)]
        await until(lambda: stage.dispatcher.waiting == 3)
        await clear(cache_salt="a")
        first = await stage.add("first")
        assert await marked(first, 3) == {10}

        await clear(cache_salt=None)
        replies += [ask(40, "a"), ask(50, None)]
        assert await marked(first, 5) == {10}
        second = await stage.add("second")
        first.give_back()
        assert await marked(second, 5) == {10, 30}

        await clear()
        third = await stage.add("third")
        second.die()
        assert await marked(third, 5) == {10, 20, 30, 40, 50}
        third.keep_stepping()
        assert [(await reply).status_code for reply in replies] == [200] * 5


async def test_a_gateway_that_has_died_only_delays_a_clear(monkeypatch, caplog):
    monkeypatch.setattr(notices, "_ANSWER_SECONDS", 0.3)
    async with HttpStage(gateways=2) as stage:
        await until(lambda: stage.directory.reports)
        (stage.directory.reports["dead"],) = stage.directory.reports.values()
        assert (await stage.client.post("/admin/cache/clear")).status_code == 200
        assert "a gateway has not confirmed" in caplog.text
