"""What is done for a request while it waits for its turn, and what is not."""

import pytest

from tests.support.groups import request
from tests.support.symbolic import MODELS, SymbolicGroup
from tests.support.symbols import BLOCK as B
from tests.support.symbols import expected_output, text


def evicted_to_the_host(model, prompt, **options):
    group = SymbolicGroup(model, blocks=24, host=200, **options)
    group.run(request(prompt), *(request(text(50 + n, 4 * B)) for n in range(30)))
    assert not any(span.device[0] for span, _ in blocks_of(group, prompt))
    return group


def blocks_of(group, prompt):
    (seq,) = group.submit(request(prompt))
    group.cancel(seq)
    return list(group.cache.match(seq.hashes).blocks(group.layout))


def count_matches(group):
    lengths, match = [], group.cache.match
    group.cache.match = lambda hashes, *rest: lengths.append(len(hashes)) or match(hashes, *rest)
    return lengths


@pytest.mark.parametrize("model", MODELS)
def test_a_prefix_is_promoted_while_its_request_waits_for_a_row(model):
    prompt = text(0, 6 * B)
    group = evicted_to_the_host(model, prompt, seqs=1)
    (ahead,), (queued,) = group.submit(request(text(1, 5), 40)), group.submit(request([*prompt, 1]))
    while not ahead.finish:
        group.step()
    assert queued.pinned and all(span.device[lane] for span, lane in queued.pinned)
    group.step()
    assert group.results[queued].tokens == expected_output(queued.request, 0)
    assert group.counters.host_hit_tokens > 0
    assert group.results[queued].cached_tokens == len(prompt)
    group.audit_at_rest()


def test_an_early_promotion_gives_way_before_anything_is_preempted():
    prompt = text(0, 12 * B)
    group = evicted_to_the_host("dense", prompt, seqs=1)
    group.submit(request(text(1, 5), 20 * B))
    (queued,) = group.submit(request([*prompt, 1]))
    for _ in range(20):
        group.step()
    assert queued.pinned
    group.settle()
    assert not group.counters.preemptions
    assert group.results[queued].cached_tokens == len(prompt)


def test_an_early_promotion_takes_no_room_that_a_request_ahead_needs():
    prompt = text(0, 12 * B)
    group = evicted_to_the_host("dense", prompt, seqs=1)
    group.submit(request(text(1, 5), 30))
    group.submit(request(text(2, 20 * B)))
    (queued,) = group.submit(request([*prompt, 1]))
    matches = count_matches(group)
    for _ in range(25):
        group.step()
    assert not queued.fetches
    assert matches.count(len(prompt) + 1) == 1


def test_a_request_that_lacks_room_is_not_matched_at_every_step():
    group = SymbolicGroup(blocks=40)
    for n in range(4):  # they end one by one
        group.submit(request(text(10 + n, B), 70 + 10 * n))
    group.step()
    (queued,) = group.submit(request(text(1, 39 * B)))
    matches = count_matches(group)
    group.settle()
    assert group.results[queued].tokens == expected_output(queued.request, 0)
    assert matches.count(39 * B) == 2


def test_a_request_that_waits_for_a_pull_is_not_matched_at_every_step():
    group = SymbolicGroup()
    group.submit(request(text(0, 5), 100))
    (queued,) = group.submit(request(text(1, 30 * B)))
    pulls, matches = group.scheduler.admission.pulls, count_matches(group)
    pulls.append(queued.hashes.copy())
    for _ in range(50):
        group.step()
    assert (queued.table, matches.count(30 * B)) == (None, 1)
    pulls.clear()
    group.step()
    assert queued.active
