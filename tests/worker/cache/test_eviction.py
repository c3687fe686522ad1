"""What outlives what in a pool."""

import random
from dataclasses import dataclass
from itertools import count

import pytest

from kvmesh.worker.cache.eviction import EvictionOrder, worth


@dataclass(eq=False)
class Span:
    hash: bytes
    parent: bytes = b"root"
    start: int = 0
    uses: int = 1
    last_used: float = 0.0
    spare: bool = False
    awaited: int = 0


def filled(*spans):
    order = EvictionOrder()
    for span in spans:
        order.add(span)
    return order


def drain(order):
    return [order.pop() for _ in range(len(order))]


def turnovers_survived(span, size=50, each_step=lambda order: None):
    order = filled(*(Span(b"older %d" % n, last_used=-1) for n in range(size - 1)), span)
    for step in count(1):
        order.add(Span(b"one-off %d" % step, last_used=step))
        each_step(order)
        if order.pop() is span:
            return step / size


def test_equals_go_least_recently_used_first():
    spans = [Span(b"%d" % n, last_used=n) for n in range(9)]
    assert drain(filled(*random.Random(0).sample(spans, 9))) == spans


def test_a_hot_prefix_outlives_one_off_prompts_but_not_for_ever():
    once, warm, hot = (turnovers_survived(Span(b"prefix", uses=n)) for n in (1, 8, 10**9))
    assert once == 1
    assert 3 < warm < hot < 10


def test_a_spare_copy_goes_before_an_older_last_copy():
    last, spare = Span(b"last"), Span(b"spare", last_used=5, spare=True)
    assert drain(filled(last, spare)) == [spare, last]
    order = filled(last, spare)
    spare.spare = False
    order.add(spare)
    assert drain(order) == [last, spare]


def test_repeated_advice_does_not_keep_a_span():
    span = Span(b"advised")
    assert turnovers_survived(span, each_step=lambda order: order.add(span)) == 1


@pytest.mark.parametrize("seed", range(10))
def test_children_go_before_parents_whatever_their_worth(seed):
    rng, order, held = random.Random(seed), EvictionOrder(), set()
    spans = [Span(b"0")]
    for n in range(1, 40):
        parent = rng.choice(spans[-4:])
        spans.append(Span(b"%d" % n, parent.hash, parent.start + 16))
    for step in range(1000):
        span, action = rng.choice(spans), rng.random()
        if action < 0.6:
            span.uses, span.last_used, span.spare = rng.randint(0, 9), step, rng.random() < 0.5
            order.add(span)
            held.add(span)
        elif action < 0.9:
            order.discard(span)
            held.discard(span)
        elif held:
            victim = order.pop()
            held.remove(victim)
            assert all(other.parent != victim.hash for other in held)
        assert len(order) == len(held)
    assert set(drain(order)) == held


def test_worth_prefers_the_frequent_the_recent_and_the_earlier_block():
    one_off, recent = Span(b"one-off", last_used=10), Span(b"recent", last_used=20)
    parent, child = Span(b"parent", uses=4), Span(b"child", b"parent", start=16, uses=4)
    expected = [one_off, recent, child, parent]
    assert sorted([parent, recent, one_off, child], key=worth) == expected
