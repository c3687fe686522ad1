"""Which adapters a group keeps in its slots, and that none waits for ever."""

import math
import random

import pytest

from kvmesh.cluster.model_files.adapter import Adapter
from kvmesh.cluster.protocol.request import Deadline
from tests.support.adapters import under
from tests.support.groups import request
from tests.support.symbolic import SymbolicGroup
from tests.support.symbols import expected_output, text


def ask(name, seed=0, count=4, **options):
    return under(name and Adapter(name, 1, name), request(text(seed, 20), count, **options))


def loads(group):
    return "".join(load.adapter.digest for plan in group.plans for load in plan.loads)


def test_the_most_used_adapter_outlasts_one_offs_that_are_more_recent():
    group = SymbolicGroup(adapter_slots=2)
    for name in "aaaabcda":
        group.run(ask(name))
    assert loads(group) == "abcd"


@pytest.mark.parametrize("deadline", [None, Deadline(0.5, 0.2, math.inf)])
def test_a_popular_adapter_cannot_keep_a_rare_one_out(deadline):
    group = SymbolicGroup(adapter_slots=1, blocks=400, seqs=32)
    rare = None
    for turn in range(400):
        if turn % 5 == 0:  # so the popular one always has running sequences
            group.submit(ask("a", turn, 20), deadline)
        if turn == 50:
            (rare,) = group.submit(ask("b"), deadline)
        group.step()
        if rare and rare.finish:
            break
    assert turn < 130
    group.settle()
    assert loads(group) == "aba"


def test_the_base_passes_a_request_that_waits_for_a_slot_and_is_not_refused_for_it():
    group, due = SymbolicGroup(adapter_slots=1, blocks=100), Deadline(0.1, 0.2, 3.0)
    (long,) = group.submit(ask("a", count=1000), due)
    for _ in range(20):
        group.step()
    (stuck,), (plain,) = group.submit(ask("b"), due), group.submit(ask(None), due)
    for _ in range(200):
        group.step()
    assert plain.finish and not stuck.out
    assert group.load().backlog.overdue == 0 and not group.load().backlog.queue
    while not stuck.finish:  # at the bound on its wait, the stream gives way
        group.step()
    assert group.clock.now < 4 and not long.finish
    group.settle()
    assert long.out == expected_output(long.request, 0)


@pytest.mark.parametrize("seed", range(30))
def test_each_row_runs_with_its_own_adapter_and_every_request_ends(seed):
    """The group checks each step's slots, and that no slot is filled while it is in use."""
    rng = random.Random(seed)
    shape = {"depth": rng.choice([1, 2, 3]), "blocks": rng.choice([8, 64]), "host": 16}
    group, seqs = SymbolicGroup(adapter_slots=rng.randint(1, 3), seed=seed, seqs=4, **shape), []
    for _ in range(60):
        name = rng.choice([None, "a", "a", "b", "c", "d", "broken"])
        deadline = rng.choice([None, Deadline(rng.random(), 0.2, 2 * rng.random())])
        asked = ask(name, rng.randrange(4), rng.randint(1, 30), n=rng.choice([1, 1, 3]))
        seqs += group.submit(asked, deadline)
        if rng.random() < 0.2:
            group.cancel(rng.choice(seqs))
        for _ in range(rng.randrange(8)):
            group.step()
    group.settle()
    group.audit_at_rest()
    assert group.load().adapters.idle_slots == group.scheduler.limits.adapter_slots
    for seq in (seq for seq in seqs if seq.finish != "cancelled"):
        if seq.request.cache_key.adapter == "broken":
            assert group.results[seq].finish == "error"
        else:
            assert group.results[seq].tokens == expected_output(seq.request, seq.choice)
