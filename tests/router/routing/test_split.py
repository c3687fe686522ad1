"""Which prompts go to a prefill group. Group `d` decodes, and `p` and `q` only prefill."""

import pytest

from kvmesh.cluster.index import Prompt
from kvmesh.cluster.protocol.messages import BlockCounts, Rates
from kvmesh.router.routing import Fallback
from tests.router.routing.test_router import Gateway, either_rates


def split(gateway, tokens, prefillers="p", decoders="d", **options):
    return gateway.router.split(Prompt(tokens), decoders, prefillers, **options)


@either_rates
@pytest.mark.parametrize(
    ("cached", "new", "goes"),
    [
        (0, 100, False),
        (0, 2048, True),
        (4096, 300, False),
        (4096, 4096, True),
        (30_016, 8000, True),
    ],
)
def test_a_short_or_mostly_cached_prompt_stays(rates, cached, new, goes):
    gateway = Gateway("dp", rates=rates)
    gateway.report("d", running=4)
    tokens = gateway.fresh(cached + new)
    gateway.hold("d", tokens[:cached])
    chosen = split(gateway, tokens)
    assert (chosen.prefill is not None, chosen.fallback) == (goes, None)
    if goes:
        assert chosen.prefill.pull_from == ("d" if cached else None)
        assert (chosen.prefill.new_tokens, chosen.decode.new_tokens) == (new, 0)


def test_what_counts_as_short_follows_the_measured_rates():
    for prefill, goes in ((2000, True), (50_000, False)):
        gateway = Gateway("dp", rates=Rates(step_seconds=0.02, prefill=prefill, pull=1e6))
        assert (split(gateway, gateway.fresh(1000)).prefill is not None) == goes


def test_a_prompt_that_a_prefill_group_holds_is_only_pulled():
    gateway = Gateway("dp")
    gateway.hold("p", tokens := gateway.fresh(4096))
    chosen = split(gateway, tokens)
    assert (chosen.prefill, chosen.decode.pull_from) == (None, "p")


def test_the_more_streams_it_would_stall_the_longer_a_prompt_waits_for_a_prefill_group():
    gateway = Gateway("dp")
    gateway.report("p", running=1, waiting=3, queued_tokens=8000)
    tokens = gateway.fresh(2000)
    assert split(gateway, tokens).fallback is Fallback.OVERLOADED
    gateway.report("d", running=8)
    assert split(gateway, tokens).prefill.group == "p"


def test_a_slow_link_keeps_prompts_where_they_decode():
    gateway = Gateway("dp", rates=Rates(step_seconds=0.02, prefill=2000, pull=100))
    assert split(gateway, gateway.fresh(4000)).prefill is None


def test_no_blocks_are_sent_to_a_group_with_no_room_for_them():
    gateway = Gateway("dp")
    gateway.report("d", running=8, blocks=BlockCounts(1562, 0, 12, 1550))
    tokens = gateway.fresh(4000)
    assert split(gateway, tokens).fallback is Fallback.NO_ROOM
    assert split(gateway, tokens, decodes=False).prefill.group == "p"


def test_a_burst_spreads_over_both_roles_and_twins_are_prefilled_together():
    gateway = Gateway("depq")

    def send(tokens):
        chosen = split(gateway, tokens, "pq", "de")
        gateway.router.sent(chosen.decode)
        gateway.router.sent(chosen.prefill)
        return chosen.prefill.group, chosen.decode.group

    prompts = [gateway.fresh(4096), gateway.fresh(4096)]
    first, second = map(send, prompts)
    assert {*first, *second} == set("depq")
    assert send(prompts[1])[0] == second[0]
