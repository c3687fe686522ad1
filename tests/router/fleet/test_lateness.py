"""A gateway refuses what would be late, but never a request that it has taken."""

import pytest
from msgspec.structs import replace

from kvmesh.cluster.errors import RequestError
from kvmesh.cluster.protocol.messages import Backlog, Load, Queued, Rates, Submit
from kvmesh.router.routing.speeds import Speeds
from kvmesh.router.routing.targets import SteadyTargets, Targets, TargetSettings
from tests.support.stage import Stage, expected, read_all, request, tokens_of, until
from tests.support.virtual import run_virtually

FAST = Rates(step_seconds=0.01, prefill=50_000)
BEHIND = {
    "prefill": Load(rates=FAST, backlog=Backlog(queue=(Queued(0.5, 400_000),))),
    "overdue": Load(rates=FAST, backlog=Backlog(overdue=7.5)),
    "room": Load(rates=FAST, waiting_tokens=5 * 4096),
}


async def fall_behind(stage, group, load):
    group._load = lambda: load
    group.write_deltas([])
    await until(lambda: stage.member(group).load == load)


@pytest.mark.parametrize("how", BEHIND)
def test_a_request_that_would_be_late_everywhere_is_refused_at_once(how):
    async def scenario(env, listen):
        async with Stage(env, listen) as stage:
            late, other = await stage.add("late"), await stage.add("other")
            await fall_behind(stage, late, BEHIND[how])
            await stage.start(other, request("served"))
            await fall_behind(stage, other, BEHIND[how])
            began = env.clock.monotonic()
            with pytest.raises(RequestError, match="or more behind") as refusal:
                await stage.dispatcher.generate(request("refused"))
            assert (refusal.value.status, env.clock.monotonic()) == (429, began)
            assert refusal.value.retry_after >= 7
            assert (stage.dispatcher.in_flight, late.received(Submit)) == (1, [])

    run_virtually(scenario)


def test_a_low_priority_waits_where_another_is_refused_and_a_published_rule_refuses_none():
    async def scenario(env, listen):
        for policy, priority in ("kvmesh", 5), ("lmetric", 0):
            async with Stage(env, listen, routing_policy=policy) as stage:
                group = await stage.add("a")
                queue = (Queued(9.0, 400_000),) if priority else BEHIND["prefill"].backlog.queue
                await fall_behind(stage, group, Load(rates=FAST, backlog=Backlog(queue)))
                await stage.start(group, replace(request("r"), priority=priority))
                assert (group.received(Submit)[0].deadline is None) == (policy == "lmetric")

    run_virtually(scenario)


@pytest.mark.parametrize("steps", [0, 5])
def test_a_request_that_fails_over_is_neither_refused_nor_paused(steps):
    async def scenario(env, listen):
        async with Stage(env, listen) as stage:
            first, late = await stage.add("first"), await stage.add("late")
            await fall_behind(stage, late, BEHIND["overdue"])
            (generation,) = await stage.start(first, request("r"))
            first.step(steps)
            first.die()
            late.keep_stepping()
            assert tokens_of(await read_all(generation)) == expected(generation.request)
            pauses = [group.received(Submit)[0].deadline.pauses for group in (first, late)]
            assert pauses == [True, False]

    run_virtually(scenario)


def test_targets_follow_slow_hardware_unless_they_are_given():
    fast, slow = (Speeds.pooled([rates]) for rates in (FAST, Rates(0.05, 350)))
    assert TargetSettings().at(fast) == Targets(1.0, 1e-4, 0.2)
    assert TargetSettings().at(slow) == Targets(100.0, 0.01, 640 / 350)
    assert TargetSettings().at(Speeds.pooled([Rates(0.05, 50_000)])) == Targets(2.0, 1e-4, 0.4)
    assert TargetSettings(2000, 0, 50).at(slow) == Targets(2.0, 0.0, 0.05)


def test_targets_hold_still_until_the_speeds_have_changed_much():
    targets = SteadyTargets(TargetSettings())
    rates = [350, 400, 250, 100, 140, 700]
    found = [targets.at(Speeds.pooled([Rates(0.05, rate)])).first_token for rate in rates]
    assert found == [100, 100, 100, 350, 350, 50]
