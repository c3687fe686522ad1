"""A sequence waits for a prefix that is on its way, and computes one that is late."""

import pytest

from kvmesh.cluster.cache.hashing import PrefixHashes, root_hash
from kvmesh.cluster.cache.key import NO_KEY
from tests.support.groups import request
from tests.support.symbolic import MODELS, SymbolicGroup
from tests.support.symbols import BLOCK, expected_output, text

PROMPT = text(0, 4 * BLOCK)


def waits_then_computes(group):
    (seq,) = group.submit(request([*PROMPT, 7], 3))
    patience = group.scheduler.meter.patience(seq.known)
    for pause in (0, 0.9 * patience):
        group.clock.now += pause
        group.step()
        assert seq in group.scheduler.waiting
    group.clock.now += 0.2 * patience
    for _ in range(20):
        group.step()
    assert group.results[seq].tokens == expected_output(seq.request, 0)
    return group.results[seq]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("tier", [{"host": 100}, {"disk": True}])
def test_a_lower_tier_that_never_answers(model, tier):
    group = SymbolicGroup(model, blocks=12, **tier)
    for prompt in (PROMPT, *(text(seed, 4 * BLOCK) for seed in range(1, 14))):
        group.run(request(prompt))
    group.stalled = True
    assert waits_then_computes(group).cached_tokens == 0
    group.stalled = False  # what comes late is a duplicate, and is given back
    group.settle()
    group.audit_at_rest()


def test_a_pull_that_never_ends():
    group = SymbolicGroup()
    group.scheduler.admission.pulls.append(
        PrefixHashes(root_hash("weights", NO_KEY), PROMPT, BLOCK)
    )
    assert waits_then_computes(group).cached_tokens == 0


def test_another_sequence_that_gets_no_further(monkeypatch):
    group = SymbolicGroup(step=BLOCK)
    (stuck,) = group.submit(request(PROMPT))
    group.step()
    filling = group.scheduler._filling
    reserve = filling._reserve
    monkeypatch.setattr(filling, "_reserve", lambda seq, step: seq is stuck or reserve(seq, step))
    assert waits_then_computes(group).cached_tokens == BLOCK


def test_a_slow_sequence_that_gets_on_is_waited_for():
    group, shared = SymbolicGroup("recurrent", blocks=200, step=500), text(0, 40 * BLOCK)
    first, second = (group.submit(request(shared + text(n, 5)))[0] for n in (1, 2))
    while not second.finish:
        group.step()
        first.checkpoints |= {first.pos + BLOCK} if first.pos < len(shared) else set()
        group.clock.now += 3600
    assert group.results[second].cached_tokens == len(shared)
