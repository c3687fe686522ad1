"""Several steps in flight, and steps of several tokens, on symbolic ranks."""

from hashlib import sha256

import pytest
from msgspec import msgpack

from kvmesh.cluster.cache import hashing
from kvmesh.cluster.protocol.request import Finish
from kvmesh.worker.scheduler.plan import IN_FLIGHT
from tests.support.groups import request
from tests.support.symbolic import MODELS, Scripted, SymbolicGroup
from tests.support.symbols import BLOCK, expected_output, text

B = BLOCK


def stopping_after(prompt, count):
    """A request that samples its stop token as its `count`th."""
    tokens = expected_output(request(prompt, count), 0)
    assert tokens[-1] not in tokens[:-1]
    return request(prompt, 10 * count, stop_token_ids=(tokens[-1],))


@pytest.mark.parametrize("depth", [2, 4])
def test_decodes_and_the_chunks_of_a_prompt_follow_each_other_without_a_gap(depth):
    group = SymbolicGroup(step=B, depth=depth)
    group.run(request(text(0, 6 * B), 20))
    steps = [plan for plan in group.plans if plan.inputs]
    ahead = [plan.number - plan.committed for plan in steps]
    # The first decode waits until the prompt's last block has been sealed.
    assert ahead == [min(n, depth) for n in (*range(1, 7), *range(1, 20))]
    assert [plan.inputs[0].input_ids for plan in steps[7:]] == [[IN_FLIGHT]] * 18


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("depth", [1, 2, 4])
def test_a_reply_that_stops_is_cached_to_its_end_and_no_further(model, depth):
    group, prompt = SymbolicGroup(model, depth=depth), text(0, B + 5)
    (reply,) = group.run(made := stopping_after(prompt, 6))
    assert (reply.tokens, reply.finish) == (expected_output(made, 0), Finish.STOP)
    assert group.counters.generated_tokens == 6
    # A step in flight has computed the stop token too.
    cached = len(prompt) + (5 if depth == 1 else 6)
    assert max(record.end for record in group.records()) == cached
    assert group.run(request(prompt + reply.tokens + text(1, 9)))[0].cached_tokens == cached
    group.audit_at_rest()


def test_a_state_that_took_in_a_dropped_token_is_not_kept():
    group, prompt = SymbolicGroup("recurrent", depth=4), text(0, B + 5)
    (seq,) = group.submit(request(prompt, 50))
    while seq.in_flight < 2:
        group.step()
    group.cancel(seq)
    group.settle()
    assert group.run(request(prompt + seq.out + text(1, 9)))[0].cached_tokens == len(prompt)
    group.audit_at_rest()


def test_a_cancelled_sequence_keeps_its_row_until_its_last_step_is_committed():
    group = SymbolicGroup(seqs=1, depth=4)
    (first,), (second,) = (group.submit(request(text(n, 5), 50)) for n in range(2))
    while first.in_flight < 3:
        group.step()
    group.cancel(first)
    while first.in_flight:
        assert not second.active
        group.step()
    group.settle()
    assert group.results[first].tokens == first.out and second.finish is Finish.LENGTH


@pytest.mark.parametrize("right", [0, 3, 2 * B])
def test_a_step_gives_its_accepted_drafts_and_gives_back_the_blocks_of_the_others(right):
    made = request(text(0, B - 2), 4 * B + 3)
    truth = expected_output(made, 0)

    def propose(seq, most):
        return [*truth[seq.n_gen :][:right], *[99] * 2 * B]

    group = SymbolicGroup(drafting=Scripted(propose))
    (seq,) = group.submit(made)
    while group.step() and seq.active:
        assert group.load().blocks.leased == -(-seq.pos // B)
    assert group.results[seq].tokens == truth
    assert group.counters.steps == 1 + -(-(len(truth) - 1) // (right + 1))


def test_the_states_after_drafts_do_not_empty_a_full_cache():
    def kept(drafting):
        group = SymbolicGroup("recurrent", blocks=32, drafting=drafting)
        prompts = [text(n, B) for n in range(40)]
        group.run(*map(request, prompts))
        group.run(request(text(41, 2), 30))
        return sum(all(span.device[:2]) for span in group.spans()), group.counters.draft_tokens

    (plain, _), (beside_drafts, drafts) = kept(None), kept(Scripted(lambda seq, most: [99] * most))
    assert drafts > 25 and beside_drafts >= plain - 3 > 20


def test_many_choices_hash_and_ship_their_prompt_once(monkeypatch):
    hashed = []
    monkeypatch.setattr(hashing, "sha256", lambda data: hashed.append(data) or sha256(data))
    group, prompt = SymbolicGroup(), text(0, 50 * B)
    group.submit(request(prompt, 2, n=128))
    assert len(hashed) < 2 * 50
    group.step()
    assert len(msgpack.encode(group.plans[0].added)) < 3 * len(msgpack.encode(prompt))
