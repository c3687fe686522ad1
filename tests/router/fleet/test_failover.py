"""Requests outlive their groups. Scripted groups here; real ones in tests/router/test_faults.py."""

import asyncio
import random

import pytest
from msgspec.structs import replace

from kvmesh.cluster.protocol.messages import Cancel, Submit
from kvmesh.cluster.protocol.request import Delta, Finish
from tests.support.stage import Stage, expected, read_all, request, tokens_of, until


async def test_only_unfinished_choices_resume_and_first_facts_come_once():
    async with Stage() as stage:
        first = await stage.add("a")
        (generation,) = await stage.start(first, request("r", n=3, prompt_logprobs=0))
        first.step(4)
        await until(lambda: len(generation.unfinished[1]) == 4)
        deltas = await generation.next()
        generation.cancel(1)
        second = await stage.add("b")
        first.die()
        second.keep_stepping()
        deltas += await read_all(generation)

        (submit,) = second.received(Submit)
        assert submit.resume == {c: expected(generation.request, c)[:4] for c in (0, 2)}
        assert submit.request.sampling.prompt_logprobs is None
        assert submit.request.priority < generation.request.priority
        for choice in (0, 2):
            assert tokens_of(deltas, choice) == expected(generation.request, choice)
        assert [d.cached_tokens for d in deltas if d.cached_tokens is not None] == [0, 0, 0]
        assert sum(delta.prompt_scores is not None for delta in deltas) == 1
        assert {delta.request_id for delta in deltas} == {"r"}
        assert stage.count("failovers_total", cause="lost") == 1


async def test_a_request_stays_on_the_version_that_it_began_on():
    async with Stage() as stage:
        old = await stage.add("old", fingerprint="one")
        (begun,) = await stage.start(old, request("begun"))
        old.step(2)
        (queued,) = await stage.start(old, request("queued"))
        twin, new = await stage.add("twin", fingerprint="one"), await stage.add("new", "two", 9.0)
        assert stage.registry.serving() == new.info.model.version
        old.die()
        stage.directory.remove("old")
        await until(lambda: len(twin.sequences) == 2)
        twin.step(1)
        twin.die()
        stage.directory.remove("twin")
        for generation, made in ((begun, 3), (queued, 1)):
            deltas = await read_all(generation)
            assert tokens_of(deltas) == expected(generation.request)[:made]
            assert (deltas[-1].finish, "version" in deltas[-1].error) == (Finish.ERROR, True)
            assert generation.system_fingerprint == old.info.model.version
        assert not new.received(Submit)


async def test_a_reply_outlives_an_update_of_the_template_and_not_of_the_tokenizer():
    def text(tokenizer, template):
        parts = ("chat_template.jinja", "generation_config.json", "the settings")
        return (("tokenizer.json", tokenizer), *((name, template) for name in parts))

    async with Stage() as stage:
        old = await stage.add("old", text=text("1", "1"))
        (generation,) = await stage.start(old, request("begun"))
        old.step(2)
        other = await stage.add("other tokenizer", text=text("2", "1"))
        new = await stage.add("other template", text=text("1", "2"))
        new.keep_stepping()
        old.die()
        assert tokens_of(await read_all(generation)) == expected(generation.request)
        assert generation.system_fingerprint == old.info.model.version != new.info.model.version
        assert not other.received(Submit)


async def test_being_moved_is_no_failure_however_often():
    async with Stage() as stage:
        group = await stage.add("g0")
        (generation,) = await stage.start(group, request("r", n=2))
        for number in range(1, 9):
            group.step()
            group.give_back(choice=0)
            previous, group = group, await stage.add(f"g{number}")
            await until(lambda now=group, then=previous: now.sequences and then.received(Cancel))
        group.keep_stepping()
        deltas = await read_all(generation)
        for choice in (0, 1):
            assert tokens_of(deltas, choice) == expected(generation.request, choice)
        assert [delta.finish for delta in deltas if delta.finish] == [Finish.LENGTH] * 2
        assert stage.count("failovers_total", cause="retired") == 8


@pytest.mark.parametrize("deadly_at", [0, 12])
@pytest.mark.parametrize("at_once", [1, 5])
async def test_a_poisonous_request_costs_three_groups_and_no_other_request(deadly_at, at_once):
    async with Stage() as stage:

        async def replace_groups():
            while True:
                while sum(not group.dead for group in stage.groups) < at_once:
                    group = await stage.add(f"g{len(stage.groups)}")
                    group.poison = (666, deadly_at)
                    group.keep_stepping()
                await asyncio.sleep(0.005)

        replacer = asyncio.create_task(replace_groups())
        await until(lambda: len(stage.registry.ready()) == at_once)
        requests = [request(f"r{n}", 60, prompt=[n]) for n in range(12)]
        requests.insert(6, request("poison", 60, prompt=[666]))
        generations = [await stage.dispatcher.generate(one) for one in requests]
        replies = await asyncio.gather(*map(read_all, generations))
        replacer.cancel()

        for one, deltas in zip(requests, replies, strict=True):
            if one.request_id == "poison":
                assert deltas[-1].finish is Finish.ERROR
                assert tokens_of(deltas) == expected(one)[:deadly_at]
            else:
                assert tokens_of(deltas) == expected(one)
        assert sum(group.dead for group in stage.groups) == 3


@pytest.mark.parametrize(("losses", "finish"), [(5, Finish.LENGTH), (6, Finish.ERROR)])
async def test_progress_forgives_losses_but_not_without_end(losses, finish):
    async with Stage() as stage:
        group = await stage.add("a")
        (generation,) = await stage.start(group, request("r", 100))
        for _ in range(losses):
            await until(lambda: group.sequences)
            group.step(10)
            group.hang_up()
        group.keep_stepping()
        assert (await read_all(generation))[-1].finish is finish


@pytest.mark.parametrize("seed", range(3))
async def test_no_token_is_lost_or_repeated_whatever_happens(seed):
    chance = random.Random(seed)
    async with Stage() as stage:
        readers = {}
        for turn in range(120):
            live = [g for g in stage.groups if not g.dead and not stage.member(g).retiring]
            if len(live) < 2:
                await stage.add(f"g{turn}")
                continue
            group, draw = chance.choice(live), chance.random()
            if draw < 0.35:
                one = request(f"r{turn}", chance.randint(1, 40), chance.randint(1, 3), [turn])
                generation = await stage.dispatcher.generate(one)
                readers[generation] = asyncio.create_task(read_all(generation))
            elif draw < 0.4 and readers:
                leaver = chance.choice(list(readers))
                leaver.close()
                await readers.pop(leaver)
            elif draw < 0.45 and sum(g.dead for g in stage.groups) < 2:
                group.die()
            elif draw < 0.5 and group.sequences:
                group.give_back()
            else:
                group.step(chance.randint(1, 8))
            await asyncio.sleep(0.001)
        await stage.add("last")
        for group in stage.groups:
            group.keep_stepping()
        for generation, reader in readers.items():
            for choice in range(generation.request.n):
                assert tokens_of(await reader, choice) == expected(generation.request, choice)
        assert stage.dispatcher.in_flight == stage.dispatcher.waiting == 0
        await until(
            lambda: not any(stage.registry.router.requests(m.id) for m in stage.registry.ready())
        )


async def test_a_prediction_moves_with_its_request_and_drafts_add_up_over_groups():
    async with Stage() as stage:
        first = await stage.add("a")
        (generation,) = await stage.start(first, replace(request("r"), prediction=[1, 2, 9]))
        first.write_deltas([Delta("r", 0, [1, 2, 3], accepted_drafts=2, rejected_drafts=1)])
        await until(lambda: generation.unfinished[0])
        second = await stage.add("b")
        first.die()
        await until(lambda: second.received(Submit))
        (submit,) = second.received(Submit)
        assert submit.request.prediction == [1, 2, 9]
        last = Delta(submit.request.request_id, 0, [4, 5], Finish.STOP)
        second.write_deltas([replace(last, accepted_drafts=1, rejected_drafts=4)])
        await until(lambda: not generation.unfinished)
        (delta,) = await read_all(generation)
        assert (len(delta.tokens), delta.accepted_drafts, delta.rejected_drafts) == (5, 3, 5)
