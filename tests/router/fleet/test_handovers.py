"""Hand-overs between scripted groups, on a virtual clock, with a fault at each point of one."""

import asyncio
import functools

import pytest

from kvmesh.cluster.config.roles import Role
from kvmesh.cluster.errors import RequestError
from kvmesh.cluster.protocol.messages import Cancel, Expect, Sealed, Submit
from tests.support.spans import chain
from tests.support.stage import HttpStage, Stage, expected, read_all, request, tokens_of, until
from tests.support.virtual import run_virtually

LONG = list(range(1, 1001))


def staged(test):
    """Gives it a stage, a prefill group and a decode group. Afterwards nothing may be left."""

    async def scenario(env, listen):
        async with Stage(env, listen, prefill_replicas=1) as stage:
            groups = await stage.add("p", role=Role.PREFILL), await stage.add("d")
            await test(stage, *groups)
            await asyncio.sleep(1)
            assert stage.dispatcher.in_flight == stage.dispatcher.waiting == 0
            for group in stage.groups:
                assert group.dead or not (group.sequences or group.kept)
                assert group.dead or not stage.registry.router.requests(group.info.id)

    run = functools.wraps(test)(lambda: run_virtually(scenario))
    del run.__wrapped__  # or pytest would look for fixtures
    return run


async def assert_whole(generation):
    deltas = await read_all(generation)
    for choice in range(generation.request.n):
        assert tokens_of(deltas, choice) == expected(generation.request, choice)


@staged
async def test_the_decoder_hears_of_each_sealed_chunk_and_then_gets_every_choice(stage, p, d):
    (generation,) = await stage.start(p, request("r", prompt=LONG, n=2))
    assert (generation.prefill_group, generation.group) == ("p", "d")
    spans = chain(p.info.layout, LONG)
    p.announce(spans[:10])
    p.announce(chain(p.info.layout, [7] * 64))
    p.announce(spans[10:30])
    await until(lambda: len(d.received(Sealed)) == 2)
    assert [message.tokens for message in d.received(Sealed)] == [160, 480]
    assert d.received(Expect)[0].source == "p" and not d.received(Submit)

    p.step()
    await until(lambda: d.sequences)
    assert d.received(Submit)[0].resume == {0: [1], 1: [1001]}
    assert p.kept  # until the decoder has begun
    d.keep_stepping()
    await assert_whole(generation)
    assert stage.count("handovers_total") == 1


@staged
async def test_a_lost_prefill_group_gives_way_to_another_and_then_to_the_decoder(stage, p, d):
    (generation,) = await stage.start(p, request("r", prompt=LONG))
    other = await stage.add("q", role=Role.PREFILL)
    p.die()
    await until(lambda: other.sequences)
    assert generation.prefill_group == "q"
    other.die()
    d.keep_stepping()
    await assert_whole(generation)
    assert (generation.prefill_group, generation.group) == (None, "d")
    assert d.received(Submit)[0].request.cached_at_most == 0
    assert stage.count("prefill_fallbacks_total", cause="lost") == 2


@staged
async def test_a_retiring_prefill_group_gives_its_prompts_back(stage, p, d):
    (generation,) = await stage.start(p, request("r", prompt=LONG, n=2))
    p.give_back()
    d.keep_stepping()
    await assert_whole(generation)
    assert stage.count("prefill_fallbacks_total", cause="retired") == 1


@staged
async def test_a_decoder_that_is_lost_meanwhile_is_replaced_and_never_by_the_prefiller(stage, p, d):
    (generation,) = await stage.start(p, request("r", prompt=LONG))
    p.announce(chain(p.info.layout, LONG))
    d.die()
    p.keep_stepping()
    await asyncio.sleep(5)
    assert len(p.received(Submit)) == 1 and stage.directory.wakes
    heir = await stage.add("e")
    heir.keep_stepping()
    await assert_whole(generation)
    assert heir.received(Submit)[0].pull_from == "p"


@staged
async def test_a_cancelled_choice_does_not_hold_up_the_others(stage, p, d):
    (generation,) = await stage.start(p, request("r", prompt=LONG, n=2))
    del p.sequences[1]  # which thus never gets its first token
    p.step()
    await generation.next()
    generation.cancel(1)
    d.keep_stepping()
    assert tokens_of(await read_all(generation)) == expected(generation.request)[1:]


@staged
async def test_a_client_that_leaves_frees_both_groups(stage, p, d):
    (generation,) = await stage.start(p, request("r", prompt=LONG))
    generation.close()
    await until(lambda: p.received(Cancel) and d.received(Cancel))


@staged
async def test_a_prefill_group_of_another_version_gets_nothing(stage, p, d):
    p.die()
    other = await stage.add("q", fingerprint="new weights", serves_from=1.0, role=Role.PREFILL)
    d.keep_stepping()
    await assert_whole(await stage.dispatcher.generate(request("r", prompt=LONG)))
    assert not other.received(Submit)


@staged
async def test_prefill_groups_alone_serve_nothing(stage, p, d):
    await stage.fleet.discovery.hold(0)
    d.die()
    await until(lambda: not stage.registry.ready())
    with pytest.raises(RequestError, match="held at 0"):
        await stage.dispatcher.generate(request("r", prompt=LONG))


def test_each_role_is_held_by_itself():
    async def scenario():
        async with HttpStage(max_prefill_replicas=3, replicas=2) as stage:
            scale = functools.partial(stage.client.post, "/admin/scale")
            await scale(json={"replicas": 2})
            assert (await scale(json={"prefill_replicas": 3})).json() == {"prefill_replicas": 3}
            refused = await scale(json={"replicas": 1, "prefill_replicas": 4})
            assert "above max_prefill_replicas 3" in refused.json()["error"]["message"]
            cluster = (await stage.client.get("/admin/cluster")).json()
            assert cluster["prefill_scaling"] == {"held": 3, "min_replicas": 1, "max_replicas": 3}
            assert cluster["scaling"]["held"] == stage.directory.holding == 2
        async with HttpStage() as stage:
            refused = await stage.client.post("/admin/scale", json={"prefill_replicas": 1})
            assert refused.status_code == 400 and "--prefill-replicas" in refused.text

    asyncio.run(scenario())
