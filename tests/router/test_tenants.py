"""Tenants at the gateway: their keys, their file, their limits and their usage."""

import asyncio
import json
import logging

import httpx
import pytest

from kvmesh.cluster.cache.key import CacheKey, WholeTenant
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.config.tenants import Tenant
from kvmesh.cluster.errors import RequestError, StartupError
from kvmesh.cluster.logs import JsonFormatter, TextFormatter
from kvmesh.cluster.protocol.messages import Clear, Submit
from kvmesh.router.http.accounts import Account
from kvmesh.router.http.tenants import Tenants
from tests.support.stage import HttpStage, until
from tests.support.tenants import key_of, write_tenants

BODY = {"prompt": [3, 1, 4, 1, 5], "max_tokens": 7}


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr("kvmesh.router.http.tenants._POLL_SECONDS", 0.02)
    return tmp_path / "tenants.yaml"


def stage_for(file, settings=(), **tenants):
    keys = {"api_key": ["own-key", "spare-key"], "admin_key": "admin-key"}
    return HttpStage(tenants=write_tenants(file, **tenants), **keys | dict(settings))


def complete(stage, name, **fields):
    return stage.client.post("/v1/completions", json=BODY | fields, headers=key_of(name))


async def admin(stage, path):
    return (await stage.client.get(path, headers=key_of("admin"))).json()


async def comes_to(status, stage, name):
    async with asyncio.timeout(30):
        while (await stage.client.get("/v1/models", headers=key_of(name))).status_code != status:
            await asyncio.sleep(0.01)


async def test_the_key_alone_decides_whose_cache_a_request_uses(file):
    async with stage_for(file, a={"weight": 3}) as stage:
        (group := await stage.add("g")).keep_stepping()
        for name in ("a", "own", "spare", "admin"):
            assert (await complete(stage, name, cache_salt="s", tenant="b")).status_code == 200
        assert (await complete(stage, "b")).status_code == 401
    sent = [(each.request.cache_key, each.request.weight) for each in group.received(Submit)]
    assert sent == [(CacheKey(tenant="a", salt="s"), 3), *[(CacheKey(salt="s"), 1)] * 3]


@pytest.mark.parametrize(("admin_key", "status"), [("admin-key", 401), (None, 403)])
async def test_a_tenants_key_opens_neither_admin_nor_metrics(file, admin_key, status):
    async with stage_for(file, {"admin_key": admin_key}, a={}) as stage:
        for path in ("/metrics", "/metrics/", "/admin/usage", "/admin/overview", "/admin/index"):
            for name in ("a", "own"):
                assert (await stage.client.get(path, headers=key_of(name))).status_code == status
        assert (await stage.client.get("/version", headers=key_of("a"))).json()["version"]
        assert (await stage.client.get("/v1/models")).status_code == 401


async def test_a_changed_file_is_taken_and_a_broken_one_is_not(file, caplog):
    async with stage_for(file, a={}, b={}) as stage:
        write_tenants(file, a={"api_keys": ["new-key"]}, b={})
        await comes_to(200, stage, "new")
        await comes_to(401, stage, "a")
        for damage, words in (
            (lambda: file.write_text("- name: ["), "line"),
            (file.unlink, "read"),
        ):
            damage()
            await until(lambda words=words: words in caplog.text)
            assert words in (await admin(stage, "/admin/usage"))["problem"]
            assert "last good" in (await admin(stage, "/admin/overview"))["hints"][0]
            assert stage.count("tenants_broken") == 1
            await comes_to(200, stage, "b")

        config = ServeConfig(tenants=str(file))
        assert Tenants(config, stage.directory.tenants).accounts.keys() == {"default", "a", "b"}
        with pytest.raises(StartupError, match="cannot read"):
            Tenants(config)

        file.write_text("[]")
        await comes_to(401, stage, "b")
        assert stage.count("tenants_broken") == 0


async def test_a_burst_cannot_pass_a_limit_together_and_others_are_not_limited(file):
    async with stage_for(file, a={"requests_per_minute": 3}, b={}) as stage:
        (await stage.add("g")).keep_stepping()
        assert (await complete(stage, "a", max_tokens=-5)).status_code == 400  # which is free
        replies = await asyncio.gather(*(complete(stage, name) for name in "aaaaabbbbb"))
        assert sorted(each.status_code for each in replies[:5]) == [200, 200, 200, 429, 429]
        assert {each.status_code for each in replies[5:]} == {200}
        refused = await complete(stage, "a")
        assert 1 <= int(refused.headers["retry-after"]) <= 20
        assert "limit of 3 requests a minute" in refused.json()["error"]["message"]
        usage = {each["name"]: each for each in (await admin(stage, "/admin/usage"))["tenants"]}
        assert stage.count("tenant_tokens_total", tenant="b", model="tiny", kind="output") == 35
    assert (usage["a"]["requests"]["served"], usage["a"]["requests"]["limited"]) == (3, 3)
    assert usage["b"]["tokens"] == {"prompt": 25, "cached": 0, "output": 35}
    assert usage["b"]["models"]["tiny"]["tokens"] == usage["b"]["tokens"]


def test_a_debt_is_paid_off_by_the_time_that_was_given():
    now = [0.0]
    account = Account(Tenant(name="a", api_keys=(), tokens_per_minute=600), lambda: now[0])
    account.check()
    account.charge(1, 899)
    for now[0], wait in ((0, 30), (29, 1)):
        with pytest.raises(RequestError) as refusal:
            account.check()
        assert refusal.value.retry_after == wait
    now[0] = 30
    account.check()


async def test_a_limit_holds_across_gateways(file):
    settings = {"gateways": 2}
    first, second = (stage_for(file, settings, a={"tokens_per_minute": 60}) for _ in range(2))
    second.directory.reports = first.directory.reports
    async with first:
        (await first.add("g")).keep_stepping()
        assert (await complete(first, "a", max_tokens=200)).status_code == 200
        async with second, asyncio.timeout(30):
            while not (await admin(second, "/admin/usage"))["tenants"][1]["tokens"]["output"]:
                await asyncio.sleep(0.05)
            await asyncio.sleep(0.1)
            refused = await complete(second, "a")
            assert refused.status_code == 429 and int(refused.headers["retry-after"]) > 100


async def test_an_overload_refuses_only_the_tenant_that_caused_it(file):
    async with stage_for(file, {"max_waiting": 4}, a={}, b={}) as stage:
        group = await stage.add("g", max_num_seqs=2)
        flood = [asyncio.create_task(complete(stage, "a")) for _ in range(20)]
        await until(lambda: sum(each.done() for each in flood) == 14)
        light = asyncio.create_task(complete(stage, "b"))
        await until(lambda: len(group.sequences) == 7)
        assert (await complete(stage, "a")).status_code == 429
        group.keep_stepping()
        assert (await light).status_code == 200
        assert sorted(r.status_code for r in await asyncio.gather(*flood)) == [200] * 6 + [429] * 14


async def test_a_clear_names_a_tenant(file):
    async with stage_for(file, a={}) as stage:
        group = await stage.add("g")
        statuses = []
        for body in ({"tenant": "a"}, {"tenant": "a", "cache_salt": "s"}, {"cache_salt": "s"}):
            reply = await stage.client.post(
                "/admin/cache/clear", json=body, headers=key_of("admin")
            )
            statuses.append(reply.status_code)
    assert statuses == [200, 200, 400]
    scopes = [each.key for each in group.received(Clear)]
    assert scopes == [WholeTenant("a"), CacheKey(tenant="a", salt="s")]


async def test_each_request_ends_in_one_line_that_tells_its_story(file, caplog):
    caplog.set_level(logging.INFO, "kvmesh.router")
    caplog.handler.setFormatter(JsonFormatter())
    parent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
    async with stage_for(file, a={"requests_per_minute": 1}) as stage:
        (await stage.add("g")).keep_stepping()
        stage.client.headers = httpx.Headers({"x-request-id": "x status=1", "traceparent": parent})
        caplog.clear()
        replies = [await complete(stage, name) for name in ("a", "a", "nobody")]
        served, limited, unknown = map(json.loads, caplog.text.splitlines())
    for line, reply in zip((served, limited, unknown), replies, strict=True):
        assert line["request_id"] == reply.headers["x-kvmesh-request-id"]
        assert (line["route"], line["status"]) == ("/v1/completions", reply.status_code)
        assert (line["x_request_id"], line["traceparent"]) == ("x status=1", parent)
    wanted = {"tenant": "a", "model": "tiny", "group": "g", "finish_reason": "length"}
    wanted |= {"prompt_tokens": 5, "cached_tokens": 0, "output_tokens": 7}
    assert wanted.items() <= served.items()
    assert (
        0 <= served["queue_seconds"] <= served["first_token_seconds"] < served["duration_seconds"]
    )
    assert "limit of 1 requests" in limited["reason"] and limited["tenant"] == "a"
    assert "key is wrong" in unknown["reason"] and "tenant" not in unknown
    assert ' x_request_id="x status=1"' in TextFormatter().format(caplog.records[0])
