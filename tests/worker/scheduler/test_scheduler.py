"""The scheduler's promises, one by one, on symbolic ranks."""

import pytest
from msgspec.structs import replace

from kvmesh.cluster.cache.hashing import PrefixHashes, root_hash
from kvmesh.cluster.cache.key import NO_KEY, CacheKey
from kvmesh.cluster.protocol.request import Finish
from kvmesh.worker.scheduler.limits import Limits
from tests.support.groups import request
from tests.support.symbolic import MODELS, SymbolicGroup
from tests.support.symbols import BLOCK, expected_output, text

B = BLOCK
ATTENTION_ONLY = ["dense", "windowed", "mixed"]


def match(group, tokens):
    return group.cache.match(PrefixHashes(root_hash("weights", NO_KEY), tokens, B))


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("length", [1, B - 1, B, B + 1, 2 * B])
@pytest.mark.parametrize("at_once", [False, True])
def test_a_repeated_prompt_needs_no_decoder_pass(model, length, at_once):
    group, twins = SymbolicGroup(model), [request(text(0, length), 3) for _ in range(2)]
    cold, warm = group.run(*twins) if at_once else [group.run(twin)[0] for twin in twins]
    assert warm.tokens == cold.tokens == expected_output(twins[0], 0)
    assert (cold.cached_tokens, warm.cached_tokens) == (0, length)
    assert (group.counters.prefill_tokens, group.counters.pending_logit_hits) == (length, 1)


@pytest.mark.parametrize("model", ATTENTION_ONLY)
def test_reuse_is_exact_to_the_token(model):
    group, stem = SymbolicGroup(model, blocks=400), text(0, 3 * B + 5)
    group.run(request(stem))
    for shared in range(len(stem) + 1):
        assert group.run(request([*stem[:shared], 100 + shared, 1]))[0].cached_tokens == shared


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("generated", [2, B - 4, 2 * B])
def test_generated_tokens_are_reused(model, generated):
    group, prompt = SymbolicGroup(model), text(0, B + 5)
    answer = group.run(request(prompt, generated))[0].tokens
    follow_up = group.run(request(prompt + answer + text(1, 9)))[0]
    assert follow_up.cached_tokens == len(prompt) + generated - 1  # the last was never fed back


def test_a_match_covers_its_length_and_has_logits_only_where_a_prompt_ended():
    group, prompt = SymbolicGroup(), text(0, 2 * B + 5)
    group.run(request(prompt, 4))
    assert match(group, text(1, 40)).kv_caches == ()
    whole, shorter = match(group, prompt), match(group, prompt[:-2])
    assert [(part.start, part.end) for part in whole.kv_caches] == [
        (0, B),
        (B, 2 * B),
        (2 * B, 2 * B + 5),
    ]
    assert whole.matched_len == len(prompt) and whole.pending_logits is not None
    assert shorter.matched_len == shorter.kv_caches[-1].end == len(prompt) - 3
    assert shorter.pending_logits is None


def test_reused_blocks_keep_their_session_and_a_copied_one_takes_the_copiers():
    group, first = SymbolicGroup(), text(0, 2 * B)
    second = first[: B + 3] + text(1, B)
    group.run(request(first))
    group.run(request(second))
    old, new = (
        [part.span.session_id for part in match(group, t).kv_caches] for t in (first, second)
    )
    assert old[0] == old[1] == new[0] != new[1] == new[2]


def test_of_two_equal_blocks_the_first_stays():
    group, prompt = SymbolicGroup(), text(0, 2 * B)
    group.run(request(prompt))
    before = group.records()
    assert group.run(request(prompt, prompt_logprobs=0))[0].cached_tokens == 0
    assert group.records() == before


def test_no_hit_across_salts_or_after_another_prefix():
    group, x, y, z = SymbolicGroup(), text(0, B), text(1, B), text(2, 2 * B)
    group.run(request(y + z))
    assert group.run(request(x + z))[0].cached_tokens == 0
    assert group.run(request(y + z, cache_salt="a"))[0].cached_tokens == 0
    assert group.run(request(y + z, cache_salt="b"))[0].cached_tokens == 0
    assert group.run(request(y + z, cache_salt="a"))[0].cached_tokens == 3 * B


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("step", [32, 512])
def test_a_burst_prefills_its_cold_prefix_once(model, step):
    group, shared = SymbolicGroup(model, blocks=200, step=step, seqs=16), text(0, 6 * B + 7)
    results = group.run(*(request(shared + text(1 + user, 10), 4) for user in range(16)))
    assert [result.cached_tokens for result in results] == [0] + [len(shared)] * 15
    assert group.counters.prefill_tokens == len(shared) + 16 * 10


def test_a_burst_goes_on_when_the_sequence_it_waits_for_is_cancelled():
    group, shared = SymbolicGroup(step=32), text(0, 6 * B)
    (first,), (second,) = (group.submit(request(shared + text(n, 5), 2)) for n in (1, 2))
    group.step()
    group.cancel(first)
    group.settle()
    assert group.results[second].cached_tokens == 32
    assert (first.finish, second.finish) == (Finish.CANCELLED, Finish.LENGTH)
    group.audit_at_rest()


def test_choices_share_their_prompt():
    group = SymbolicGroup()
    seqs = group.submit(request(text(0, 4 * B + 3), 5, n=4))
    while not all(seq.n_gen >= 2 for seq in seqs):
        group.step()
    assert group.load().blocks.leased == 4 + 4
    assert group.counters.prefill_tokens == 4 * B + 3


def test_decodes_go_on_beside_a_long_prefill():
    group = SymbolicGroup(step=32)
    (short,) = group.submit(request(text(0, 4), 30))
    group.step()
    (long,) = group.submit(request(text(1, 200), 1))
    while not long.finish:
        group.step()
    assert [len(step.input_ids) for step in group.plans[1].inputs] == [1, 31]
    assert short.n_gen == len(group.plans) == 8


def test_a_sequence_may_fill_the_whole_pool_twice():
    group, prompt = SymbolicGroup(blocks=4), text(0, 4 * B - 3)
    cold, warm, branch = (group.run(request(p, 3))[0] for p in (prompt, prompt, [*prompt[:-1], 99]))
    assert cold.tokens == warm.tokens and branch.finish is Finish.LENGTH
    assert branch.cached_tokens == len(prompt) - 1


def test_the_latest_sequence_is_preempted_and_resumes():
    group, requests = SymbolicGroup(blocks=6), [request(text(n, B), 4 * B) for n in range(2)]
    first, second = (group.submit(made)[0] for made in requests)
    while not group.counters.preemptions:
        group.step()
    assert first.active and not second.active
    group.settle()
    assert group.results[second].tokens == expected_output(requests[1], 0)


def test_priority_orders_the_queue_but_starves_nobody():
    group = SymbolicGroup(seqs=1)
    (patient,) = group.submit(request(text(0, 4), priority=10**9))
    served_first = 0
    while not patient.finish:
        group.clock.now += 1
        (urgent,) = group.submit(request(text(1, 4), priority=-(10**9)))
        group.step()
        served_first += urgent.finish is not None
    assert 100 <= served_first <= 120


def test_a_hot_prompt_outlives_many_one_offs():
    group, system = SymbolicGroup(blocks=32), text(0, 4 * B)
    for user in range(1, 9):
        group.run(request(system + text(user, 5)))
    for stranger in range(9, 25):  # twice what the pool holds
        group.run(request(text(stranger, 4 * B)))
    assert match(group, text(9, 4 * B)).matched_len == 0
    assert group.run(request(system + text(99, 5)))[0].cached_tokens == len(system)


def test_a_spare_copy_is_evicted_before_an_older_last_copy():
    group, sole, spare = SymbolicGroup(blocks=4), text(0, 2 * B), text(1, 2 * B)
    group.run(request(sole))
    group.run(request(spare))
    group.cache.mark_spare([part.span.hash for part in match(group, spare).kv_caches], True)
    group.run(request(text(2, 2 * B)))
    assert (match(group, sole).matched_len, match(group, spare).matched_len) == (2 * B, 0)


@pytest.mark.parametrize(("tail", "goes"), [(B, True), (4 * B, False)])
def test_a_conversation_that_has_moved_away_goes_with_its_short_tail(tail, goes):
    group, older, moved = SymbolicGroup(blocks=24 + tail // B), text(0, 8 * B), text(1, 16 * B)
    group.run(request(older))
    group.run(request(moved + text(2, tail)))
    group.cache.mark_spare([part.span.hash for part in match(group, moved).kv_caches], True)
    group.run(request(text(3, 8 * B)))
    assert match(group, older).matched_len == (8 * B if goes else 0)


def test_the_device_and_host_tiers_add_up():
    group, prompts = SymbolicGroup(blocks=4, host=8), [text(n, 2 * B) for n in range(6)]
    for prompt in prompts:
        group.run(request(prompt))
    assert [match(group, prompt).matched_len for prompt in prompts] == [2 * B] * 6
    assert (
        group.run(request(prompts[2]))[0].cached_tokens == group.counters.host_hit_tokens == 2 * B
    )


def test_a_window_bounds_the_blocks_that_a_sequence_holds():
    group = SymbolicGroup("windowed", step=B)
    (seq,) = group.submit(request(text(0, 10 * B), 10 * B))
    leased = []
    while not seq.finish:
        group.step()
        leased.append(group.load().blocks.leased)
    assert max(leased) == 3
    assert group.load().blocks.cached == 20


def test_a_hit_needs_the_whole_window_behind_it():
    group, prompt = SymbolicGroup("windowed"), text(0, 6 * B)
    group.run(request(prompt))
    pool, lost = group.cache.device[0], match(group, prompt).kv_caches[2].span
    pool.cached.discard(lost, 0)
    pool.give_back(0, lost.device[0])
    lost.device[0] = 0
    group.cache.spans.changed(lost)
    assert match(group, prompt).matched_len == 6 * B
    assert match(group, [*prompt[: 4 * B], 99]).matched_len == 2 * B
    # The window of 24 clears the lost block at position 71, in the middle of a block.
    assert match(group, [*prompt[:70], 99]).matched_len == 2 * B
    assert match(group, [*prompt[:71], 99]).matched_len == 71


def test_recurrent_state_is_kept_where_prompts_branch():
    group, shared = SymbolicGroup("recurrent"), text(0, 3 * B + 5)
    cached = [group.run(request(shared + text(1 + n, 9), 2))[0].cached_tokens for n in range(10)]
    assert cached == [0, 0] + [len(shared)] * 8


def test_clearing_spares_other_tenants_and_lets_running_sequences_end():
    group, prompt = SymbolicGroup(), text(0, 2 * B)
    group.run(request(prompt, cache_salt="a"), request(prompt, cache_salt="b"))
    (running,) = group.submit(request(text(1, 2 * B), 20, cache_salt="a"))
    group.step()
    assert group.clear(CacheKey(salt="a")) == 4
    group.settle()
    assert group.results[running].tokens == expected_output(running.request, 0)
    again = group.run(request(prompt, cache_salt="a"), request(prompt, cache_salt="b"))
    assert [result.cached_tokens for result in again] == [0, 2 * B]


def turns(group, count, n=1, reply=5, dropped=4, beside=()):
    """What each later turn computes, in a chat whose template drops a prompt's last tokens."""
    prompt, missed = text(0, 5 * B + 7), []
    for turn in range(count):
        asked = replace(request(prompt, reply, n=n), resume_at=len(prompt) - dropped)
        result = group.run(*beside, asked)[-1]
        assert result.tokens == expected_output(asked, 0)
        missed.append(len(prompt) - result.cached_tokens)
        prompt = prompt[:-dropped] + text(10 + turn, 21)
    group.audit_at_rest()
    return missed[1:]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("n", "step"), [(1, 64), (3, 64), (1, 7)])
def test_a_next_turn_resumes_exactly_where_it_was_expected_to(model, n, step):
    assert turns(SymbolicGroup(model, step=step), 5, n) == [21] * 4


def test_the_state_for_a_next_turn_outlasts_preemption():
    group = SymbolicGroup("recurrent", blocks=6, host=40, step=16)
    group.scheduler.limits = Limits(12 * B, 8, 16)
    assert turns(group, 3, reply=3 * B, beside=[request(text(5, B), 9 * B)]) == [21] * 2
    assert group.counters.preemptions


def test_a_reply_longer_than_the_pool_does_not_push_out_the_next_turns_window():
    group = SymbolicGroup("windowed", blocks=12, step=16)
    group.scheduler.limits = Limits(100 * B, 8, 16)
    assert turns(group, 3, reply=20 * B) == [21] * 2


def test_a_window_held_for_the_next_turn_gives_way_before_anything_is_preempted():
    group = SymbolicGroup("windowed", blocks=4, step=8)
    group.scheduler.limits = Limits(100 * B, 8, 8)
    turns(group, 1, reply=6 * B)
    assert not group.counters.preemptions


def test_the_state_for_a_next_turn_outlasts_those_that_are_made_during_its_reply():
    group = SymbolicGroup("recurrent", blocks=24, seqs=2)
    others = [request(text(20 + n, 5), 2) for n in range(20)]
    prompt = text(0, 2 * B + 7)
    group.run(replace(request(prompt, 3 * B), resume_at=len(prompt) - 4), *others)
    assert group.counters.evictions
    (result,) = group.run(request(prompt[:-4] + text(1, 9)))
    assert result.cached_tokens == len(prompt) - 4
    group.audit_at_rest()
