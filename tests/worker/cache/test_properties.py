"""Random traffic through the real scheduler and block cache, with every read and write checked."""

import random

import pytest
from msgspec.structs import replace

from kvmesh.cluster.cache.hashing import PrefixHashes, root_hash
from kvmesh.cluster.cache.key import NO_KEY, CacheKey
from kvmesh.cluster.index import BlockIndex, Prompt
from kvmesh.cluster.protocol.messages import Counters, Snapshot, Update
from kvmesh.cluster.protocol.request import Deadline, Finish
from kvmesh.worker.scheduler.plan import DRAFTED, IN_FLIGHT
from tests.support.groups import request
from tests.support.symbolic import MODELS, Scripted, SymbolicGroup
from tests.support.symbols import BLOCK, expected_output, expected_scores


def random_request(rng, history, longest):
    """Often a branch or a continuation of something earlier, and often cut at a block's edge."""
    stem = rng.choice(history)
    cut = rng.choice([len(stem), rng.randint(0, len(stem)), len(stem) // BLOCK * BLOCK])
    fresh = rng.choice([0, 0, 1, BLOCK - 1, BLOCK, rng.randint(1, 5 * BLOCK)])
    prompt = (stem[:cut] + [rng.randrange(3) for _ in range(fresh)])[: longest - 1] or [1]
    made = request(
        prompt,
        min(rng.choice([0, 1, 2, rng.randint(1, 3 * BLOCK)]), longest - len(prompt)),
        n=rng.choice([1, 1, 1, 3]),
        cache_salt=rng.choice([None, None, None, "tenant"]),
        priority=rng.choice([0, 0, -1, 4]),
        prompt_logprobs=rng.choice([None] * 7 + [0]),
        stop_token_ids=rng.choice([(), (), tuple(range(5))]),
    )
    history += [prompt, prompt + expected_output(made, 0)]
    return replace(made, resume_at=rng.choice([None, rng.randint(0, len(prompt))]))


def guesser(seed, modelled):
    """Drafts that are right for a random number of tokens, or a draft model's, or none."""
    rng = random.Random(seed)

    def guess(seq, most):
        if modelled and rng.random() < 0.8:
            return [DRAFTED] * rng.choice([0, 0, 1, 3, BLOCK])
        drafts = expected_output(seq.request, seq.choice)[seq.n_gen :][: rng.randint(0, 2 * BLOCK)]
        return [token + (rng.random() < 0.2) for token in [*drafts, 0]]

    return Scripted(guess, lambda: rng.random() < 0.5)


def churn(model, seed, between_steps=lambda group: None, deadline=lambda: None, **options):
    rng = random.Random(seed)
    blocks = rng.choice([4, 9, 20, 60])
    group = SymbolicGroup(
        model,
        blocks=blocks,
        host=rng.choice([0, 3, 40]),
        disk=rng.random() < 0.5,
        step=rng.choice([7, 32, 200]),
        seqs=rng.choice([2, 7]),
        seed=seed,
        failures=0.1,
        **options,
    )
    history, seqs = [[]], []
    for _ in range(120):
        for _ in range(rng.choice([0, 0, 0, 0, 0, 1, 3])):
            seqs += group.submit(random_request(rng, history, min(blocks, 12) * BLOCK), deadline())
        if seqs and rng.random() < 0.1:
            group.cancel(rng.choice(seqs[-8:]))
        if rng.random() < 0.01:
            group.clear(rng.choice([None, CacheKey(salt="tenant"), NO_KEY]))
        group.step()
        between_steps(group)
    group.settle()
    return group, seqs, history


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("depth", "drafts"),
    [(1, None), (2, None), (4, None), (1, "text"), (2, "text"), (1, "mixed"), (2, "recurrent")],
)
@pytest.mark.halved
def test_answers_are_right_and_nothing_leaks(model, depth, drafts):
    """`drafts` come from a text, or from a draft model of that kind."""
    seen, deepest, finishes, inputs = Counters(), 0, set(), []
    for seed in range(8):
        drafting = drafts and guesser(seed, drafts != "text")
        group, seqs, _ = churn(model, seed, depth=depth, drafting=drafting, draft_model=drafts)
        group.audit_at_rest()
        deepest = max(deepest, *(plan.number - plan.committed for plan in group.plans))
        finishes |= {seq.finish for seq in seqs}
        inputs += [step for plan in group.plans for step in plan.inputs]
        for seq in seqs:
            result, expected = group.results[seq], expected_output(seq.request, seq.choice)
            if seq.finish is Finish.CANCELLED:
                assert result.tokens == expected[: len(result.tokens)]
                continue
            stopped = expected and expected[-1] in seq.request.sampling.stop_token_ids
            assert result.tokens == expected
            assert result.finish is (Finish.STOP if stopped else Finish.LENGTH)
            if seq.request.sampling.prompt_logprobs is not None and seq.choice == 0:
                assert result.prompt_scores == expected_scores(seq.request)
        for name in Counters.__struct_fields__:
            setattr(seen, name, getattr(seen, name) + getattr(group.counters, name))
    assert (deepest, finishes) == (depth, {Finish.STOP, Finish.LENGTH, Finish.CANCELLED})
    assert any(step.input_ids == [IN_FLIGHT] for step in inputs) == (depth > 1)
    assert (seen.draft_tokens > seen.accepted_draft_tokens > 0) == bool(drafts)
    assert seen.preemptions and seen.pending_logit_hits and seen.evictions
    assert seen.host_hit_tokens and seen.disk_hit_tokens and seen.failed_transfers


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("depth", "drafts"), [(1, None), (3, None), (1, "text"), (2, "mixed")])
@pytest.mark.halved
def test_deadlines_and_pauses_change_no_answer_and_leak_nothing(model, depth, drafts):
    pauses = 0
    for seed in range(12):
        rng = random.Random(seed)

        def deadline(rng=rng):
            first = rng.choice([-1, 0.02, 0.2, 30])
            return Deadline(first, rng.choice([0.001, 2]), first + rng.choice([0.1, 60]))

        options = {"drafting": drafts and guesser(seed, drafts != "text"), "draft_model": drafts}
        group, seqs, _ = churn(model, seed, deadline=deadline, depth=depth, **options)
        group.audit_at_rest()
        assert not any(span.awaited for span in group.spans())
        pauses += group.counters.pauses
        for seq in seqs:
            tokens, expected = group.results[seq].tokens, expected_output(seq.request, seq.choice)
            assert tokens == (
                expected[: len(tokens)] if seq.finish is Finish.CANCELLED else expected
            )
    assert pauses


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("depth", [1, 4])
def test_requests_under_way_at_a_clear_end_rightly_and_leave_nothing(model, depth):
    for seed in range(6):
        rng, history = random.Random(seed), [[]]
        group = SymbolicGroup(model, blocks=14, host=9, step=24, seqs=4, seed=seed, depth=depth)
        seqs = [seq for _ in range(12) for seq in group.submit(random_request(rng, history, 160))]
        for _ in range(rng.randrange(1, 30)):
            group.step()
        group.clear(None)
        while group.step():
            assert not group.records()
        group.settle()
        group.audit_at_rest()
        assert not len(group.cache.spans)
        for seq in seqs:
            assert group.results[seq].tokens == expected_output(seq.request, seq.choice)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("seed", range(2))
def test_an_index_fed_by_an_unreliable_stream_ends_equal_to_the_group(model, seed):
    rng, index, held_back, gaps = random.Random(seed), BlockIndex(), [], []

    def snapshot(group):
        spans = group.cache.spans
        return Snapshot(spans.next_event, group.records(), group.load())

    def update(group):
        first = group.cache.spans.next_event
        return Update(first, group.cache.spans.take_events(), [], group.load(), 0)

    def publish(group):
        if not held_back:
            index.add_group("g", group.layout)
            held_back.append(update(group))
            index.load("g", snapshot(group))
        held_back.append(update(group))
        # The newest is lost, delivered, or delivered after an older one, which may be a repeat.
        for sent in rng.choice(
            [[], held_back[-1:], held_back[-1:], rng.choices(held_back[-4:], k=2)]
        ):
            gaps.append(index.apply("g", sent))
        if any(gaps) and rng.random() < 0.3:
            gaps.clear()
            index.load("g", snapshot(group))

    group, _, history = churn(model, seed, publish)
    if index.apply("g", update(group)) or any(gaps):
        index.load("g", snapshot(group))

    truth = BlockIndex()
    truth.add_group("g", group.layout)
    truth.load("g", snapshot(group))
    assert set(index.capture()[0].records()) == set(group.records()) != set()
    for tokens in history[1:]:
        prompt = Prompt([*tokens, 0])
        assert index.match(prompt) == truth.match(prompt)
        # The group can only improve on what the index promises.
        exact = group.cache.match(
            PrefixHashes(root_hash("weights", NO_KEY), [*tokens, 0, 7], BLOCK)
        )
        promised = index.match(prompt).get("g")
        assert exact.matched_len >= (promised.matched_len if promised else 0)
