"""The operator's routes, against scripted groups."""

import asyncio

import jsonschema
import msgspec
import pytest

from kvmesh.cluster.cache.identity import CacheBlockId, Tier
from kvmesh.cluster.cache.key import NO_KEY, CacheKey
from kvmesh.cluster.index import BlockIndex, Prompt
from kvmesh.cluster.protocol.messages import Clear, GroupState
from kvmesh.cluster.state.response_store import SharedResponses
from tests.support.spans import chain
from tests.support.stage import HttpStage, ScriptedGroup, until

TOKENS = list(range(48))


async def test_health_says_whether_a_request_would_be_served():
    async def health(stage):
        polled = stage.registry.polled_at
        stage.registry.poll_soon()
        await until(lambda: stage.registry.polled_at != polled)
        return (await stage.client.get("/health")).status_code

    async with HttpStage() as stage:
        stage.directory.announce("a")
        assert await health(stage) == 503
        group = await stage.add("a")
        assert await health(stage) == 200
        group.die()
        await until(lambda: not stage.registry.ready())
        assert await health(stage) == 503
    async with HttpStage(min_replicas=0) as stage:
        assert await health(stage) == 200
        assert stage.directory.wakes == 0
        stage.directory.holding = 0
        assert await health(stage) == 503


async def test_the_cluster_lists_groups_in_every_state():
    async with HttpStage() as stage:
        stage.directory.announce("new")
        (await stage.add("old")).give_back()
        await stage.add("fit")
        reply = await stage.client.get("/admin/cluster")
    groups = {group["id"]: group for group in reply.json()["groups"]}
    states = {name: group["state"] for name, group in groups.items()}
    assert states == {"new": "starting", "old": "draining", "fit": "ready"}
    for group in groups.values():
        assert {"pid", "running", "waiting", "ranks"} <= group.keys()
        assert group["blocks"].keys() == {"total", "free", "cached", "leased"}
    assert groups["fit"]["ranks"] == [
        {
            "rank": 0,
            "pid": 1,
            "node": "node",
            "kv_heads": [0, 1, 2],
            "layers": [],
            "pipeline_rank": None,
            "tensor_parallel_rank": 0,
            "expert_parallel_rank": None,
        }
    ]
    assert "secret" not in reply.text


async def test_match_and_index_show_what_each_group_holds():
    async with HttpStage() as stage:
        for name, length, salt in (("short", 16, None), ("long", 48, None), ("salted", 32, "s")):
            group = await stage.add(name)
            group.announce(chain(group.info.layout, TOKENS[:length], salt=salt))
        await until(lambda: len(stage.registry.index) == 6)

        async def match(**body):
            return (await stage.client.post("/admin/match", json=body)).json()["matches"]

        long, short = await match(prompt=TOKENS)
        assert [(m["group"], m["matched_len"]) for m in (long, short)] == [
            ("long", 48),
            ("short", 16),
        ]
        ids = [msgspec.convert(block["id"], CacheBlockId) for block in long["blocks"]]
        assert [(i.start, i.global_layer) for i in ids] == [
            (s, n) for s in (0, 16, 32) for n in (0, 1)
        ]
        assert long["blocks"][0]["location"]["tier"] == "device"
        assert [m["group"] for m in await match(prompt=TOKENS, cache_salt="s")] == ["salted"]
        assert (await stage.client.post("/admin/match", json={})).status_code == 400

        for accept, kind in (("*/*", "application/json"), ("application/msgpack",) * 2):
            reply = await stage.client.get("/admin/index", headers={"accept": accept})
            assert reply.headers["content-type"] == kind
            assert BlockIndex.from_snapshot(reply.content).match(Prompt(TOKENS)).keys() == {
                "long",
                "short",
            }


async def test_locate_gives_every_place_of_a_block_that_match_lists():
    async with HttpStage() as stage:
        a, b = await stage.add("a"), await stage.add("b")
        a.announce(chain(a.info.layout, TOKENS, session_id=2**64 - 1))
        b.announce(chain(b.info.layout, TOKENS[:16], Tier.HOST, session_id=2**64 - 1))
        await until(lambda: stage.registry.index.spans("a") and stage.registry.index.spans("b"))
        matches = (await stage.client.post("/admin/match", json={"prompt": TOKENS})).json()
        on_a, on_b = (match["blocks"] for match in matches["matches"])

        async def locate(block):
            reply = await stage.client.post("/admin/locate", json=block)
            return reply.json()["locations"] if reply.is_success else reply.status_code

        first = on_a[0]["id"]
        assert await locate(first) == [on_a[0]["location"], on_b[0]["location"]]
        assert await locate(on_a[-1]["id"]) == [on_a[-1]["location"]]
        of_two = first["rank"] | {"tensor_parallel_size": 2}
        for other in ({"session_id": 1}, {"global_layer": 2}, {"rank": None}, {"rank": of_two}):
            assert await locate(first | other) == []
        assert await locate(first | {"start": 10**30, "end": 10**31}) in ([], 400)
        bad = [{"session_id": 2**64}, {"session_id": "7"}, {"end": 0}, {"representation": "kv"}]
        for body in ({}, [], on_a[0], *(first | each for each in bad)):
            assert await locate(body) == 400

        a.die()
        await until(lambda: stage.member(a).link is None)
        assert await locate(first) == [on_b[0]["location"]]


async def test_scale_holds_only_what_is_plainly_asked_and_allowed():
    async with HttpStage(min_replicas=1, max_replicas=3) as stage:

        async def scale(body):
            reply = await stage.client.post("/admin/scale", json=body)
            return reply.status_code, stage.directory.holding

        assert await scale({"replicas": 3}) == (200, 3)
        for bad in (0, 4, -1, 1.5, "2", True, 10**30):
            assert await scale({"replicas": bad}) == (400, 3)
        assert await scale({}) == await scale({"replica": 2}) == (400, 3)
        assert await scale({"replicas": None}) == (200, None)
        stage.directory.away = True
        assert await scale({"replicas": 2}) == (503, None)


@pytest.mark.parametrize(
    ("body", "key", "logged", "kept"),
    [
        (None, None, "the whole cache", []),
        ({}, None, "the whole cache", []),
        ({"cache_salt": None}, NO_KEY, "the cache with no salt", ["pepper"]),
        ({"cache_salt": "pepper"}, CacheKey(salt="pepper"), "the cache of one salt", [None]),
    ],
)
async def test_a_clear_takes_what_was_asked_everywhere_and_logs_it(body, key, logged, kept, caplog):
    caplog.set_level("INFO")
    async with HttpStage(disk_cache="unused") as stage:
        responses = SharedResponses(stage.directory.responses, 100, 100)
        for salt in (None, "pepper"):
            await responses.put(f"{salt}", salt, b"x")
        reply = await stage.client.post("/admin/cache/clear", json=body)
        assert reply.json() == {"cleared_spans": {}}
        assert [salt for salt in (None, "pepper") if await responses.get(f"{salt}")] == kept

        groups = await stage.add("a"), await stage.add("b", fingerprint="other")
        reply = await stage.client.post("/admin/cache/clear", json=body)
        assert reply.json() == {"cleared_spans": {"a": 0, "b": 0}}
        assert [call.key for group in groups for call in group.received(Clear)] == [key] * 4
        assert stage.directory.purges == [(key, set()), (key, {"a", "b"})]
    assert f"cleared {logged}" in caplog.text and "pepper" not in caplog.text


async def test_a_clear_reaches_a_group_that_has_only_just_loaded_and_says_which_it_missed():
    async with HttpStage() as stage:

        def clear(**options):
            return stage.client.post("/admin/cache/clear", **options)

        assert (await clear(json={"salt": "misspelt"})).status_code == 400
        first, second = await stage.add("a"), await ScriptedGroup().start("b")
        stage.directory.add(second, GroupState.STARTING)
        assert (await clear()).json() == {"cleared_spans": {"a": 0, "b": 0}}

        first.disk_works, second.frozen = False, True
        pending = asyncio.create_task(clear())
        await until(lambda: len(second.received(Clear)) == 3)
        second.die()
        assert (await pending).json()["error"]["message"].endswith("could not be cleared: a, b.")


@pytest.mark.slow
async def test_the_overview_shows_hot_prefixes_decisions_and_hints():
    async with HttpStage() as stage:
        group = await stage.add("a")
        await stage.add("b")
        group.announce(chain(group.info.layout, TOKENS))
        group.keep_stepping()
        await until(lambda: len(stage.registry.index))
        for tail in (100, 200):
            body = {"model": "tiny", "prompt": [*TOKENS, tail], "max_tokens": 2}
            served = await stage.client.post("/v1/completions", json=body)
        overview = (await stage.client.get("/admin/overview")).json()

        (prefix,) = overview["prefixes"]
        assert (prefix["tokens"], prefix["hits"], prefix["holders"]) == (48, 2, {"a": "device"})
        latest = overview["routings"][0]
        assert (latest["request_id"], latest["outcome"]) == (
            served.headers["x-kvmesh-request-id"],
            "done",
        )
        held = [(c["group"], c["match"]["matched_len"]) for c in latest["candidates"]]
        assert held == [("a", 48), ("b", 0)]
        assert overview["hints"] == []

        async with asyncio.timeout(30):
            while not (hints := (await stage.client.get("/admin/overview")).json()["hints"]):
                group.counters.preemptions += 1
                group.step()
                await asyncio.sleep(0.1)
        assert "preempted" in hints[0]


async def test_replies_fit_the_openapi_document():
    async with HttpStage() as stage:
        group = await stage.add("a")
        group.announce(chain(group.info.layout, TOKENS))
        await until(lambda: len(stage.registry.index))
        block = next(group.info.layout.block_ids(0, 7, 0, 16))
        document = (await stage.client.get("/openapi.json")).json()
        for method, path, body in [
            ("get", "/health", None),
            ("get", "/admin/cluster", None),
            ("get", "/admin/index", None),
            ("post", "/admin/match", {"prompt": TOKENS}),
            ("post", "/admin/locate", msgspec.to_builtins(block)),
            ("post", "/admin/scale", {"replicas": None}),
            ("post", "/admin/cache/clear", {}),
        ]:
            reply = (await stage.client.request(method, path, json=body)).raise_for_status()
            content = document["paths"][path][method]["responses"]["200"]["content"]
            schema = content["application/json"]["schema"] | {"components": document["components"]}
            jsonschema.validate(reply.json(), schema)
