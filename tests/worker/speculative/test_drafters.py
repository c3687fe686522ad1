"""Draft models and heads see the right tokens, noise and cache. Only acceptance could show it."""

import pytest
import torch

from kvmesh.cluster.cache.hashing import PrefixHashes, root_hash
from kvmesh.cluster.cache.key import NO_KEY
from kvmesh.router.grammar import compiler as g
from kvmesh.worker.executor.drafters.model import ModelDrafter
from kvmesh.worker.sampling.batch import ShardedSampler
from tests.support.checkpoints import tiny_checkpoint
from tests.support.drafts import head_reference, with_draft_head
from tests.support.engine import VOCABULARY, B, tiny_config, tokens
from tests.support.groups import request, running_group
from tests.support.models import VOCAB

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("free_rows")]
SAMPLED = [{}, {"temperature": 1.0}, {"temperature": 0.9, "top_p": 0.8, "top_k": 30}]


def drafting_itself(family, **options):
    folder = str(tiny_checkpoint(family, vocab_size=VOCABULARY))
    speculation = {"method": "draft_model", "model": folder, "num_speculative_tokens": 5}
    return tiny_config(model=folder, speculative_config=speculation, **options)


def assert_all_accepted(group):
    counters = group.load().counters
    assert counters.accepted_draft_tokens == counters.draft_tokens > 0.6 * counters.generated_tokens


@pytest.mark.parametrize(
    ("family", "ranks", "kernels"),
    [("llama", 2, "auto"), ("gemma3_text", 1, "torch"), ("qwen3_5_text", 1, "auto")],
)
def test_a_model_that_drafts_for_itself_is_always_right_also_when_sampling(family, ranks, kernels):
    options = {"tensor_parallel_size": ranks, "kernels": kernels, "max_num_batched_tokens": 40}
    with running_group(drafting_itself(family, **options)) as group:
        made = [request(tokens(n, 9 + 30 * n), 50, n=2, seed=n, **SAMPLED[n]) for n in range(3)]
        replies = group.generate(made)
        turns = [[*m.prompt, *reply[0].tokens, 5] for m, reply in zip(made, replies, strict=True)]
        for (result,), prompt in zip(
            group.generate([request(t, 30) for t in turns]), turns, strict=True
        ):
            assert result.cached_tokens == len(prompt) - 2
        assert_all_accepted(group)


def test_a_draft_models_cache_comes_with_a_hit_from_any_tier_or_a_peer(tmp_path, monkeypatch):
    taken_in, take_in = [], ModelDrafter._take_in

    def noted(drafter, chunks):
        taken_in.extend(len(chunk.input_ids) for chunk in chunks)
        take_in(drafter, chunks)

    def check_hit(group, source, **options):
        taken_in.clear()
        assert group.run([*prompt, len(source)], 20, **options).cached_tokens >= len(prompt)
        assert group.load().counters.hit_tokens[source] >= 4 * B > sum(taken_in)
        assert_all_accepted(group)

    monkeypatch.setattr(ModelDrafter, "_take_in", noted)
    prompt, small = tokens(0, 6 * B), {"kv_cache_tokens": 10 * B, "disk_cache": str(tmp_path)}
    with running_group(drafting_itself("llama", host_cache="20MB", **small), "first") as first:
        first.run(prompt, 20)
        assert sum(taken_in) >= len(prompt)
        for seed in range(1, 5):
            first.run(tokens(seed, 8 * B), 20)
        check_hit(first, "host")
        with running_group(drafting_itself("llama", tensor_parallel_size=2)) as second:
            check_hit(second, "peer", pull_from="first")
        first.drain()
    with running_group(drafting_itself("llama", **small)) as restarted:
        check_hit(restarted, "disk")


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_next"])
def test_a_heads_first_draft_has_the_logits_of_transformers(family, monkeypatch):
    seen, guess = [], ShardedSampler.guess

    def noted(sampler, logits, samplers, ahead):
        if not ahead:
            seen.extend(
                zip([(s.choice, len(s.output)) for s in samplers], logits.clone(), strict=True)
            )
        return guess(sampler, logits, samplers, ahead)

    monkeypatch.setattr(ShardedSampler, "guess", noted)
    folder, prompt = with_draft_head(family, vocab_size=VOCAB), tokens(1, 23)
    options = {"speculative_config": {"method": "mtp"}, "max_num_batched_tokens": 10}
    with running_group(tiny_config(model=str(folder), **options)) as group:
        group.run(tokens(2, 9), 9)  # which leaves its states in a row
        seen.clear()
        # The first choice prefills in chunks, and the second starts from its pending logits.
        (choices,) = group.generate([request(prompt, 30, n=2, temperature=1.0)])
        counters = group.load().counters
    assert counters.draft_tokens > counters.accepted_draft_tokens > 0 < counters.pending_logit_hits
    expected = [head_reference(folder, (*prompt, *each.tokens))[1] for each in choices]
    assert {choice for (choice, _), _ in seen} == {0, 1}
    for (choice, done), logits in seen:
        wanted = expected[choice][len(prompt) + done - 1]
        torch.testing.assert_close(logits, wanted, atol=2e-4, rtol=0)


def test_only_committed_tokens_are_announced():
    prompt = tokens(0, B - 3)
    with running_group(drafting_itself("llama")) as group, group.client() as client:
        reply = group.run(prompt, 4 * B, cache_salt="trial").tokens
        # The drafts go on past the stop token, and are right, but the reply has ended.
        end = next(n for n in range(B + 1, 4 * B) if reply[n] not in reply[:n])
        ((result,),) = client.generate([request(prompt, 4 * B, stop_token_ids=(reply[end],))])
        assert result.tokens == reply[: end + 1]
        root = root_hash(group.info.layout.format.fingerprint, NO_KEY)
        hashes = PrefixHashes(root, [*prompt, *reply[:end]], B)
        ends = {len(prompt), len(hashes), *range(B, len(hashes), B)}
        ours = [r for r in client.records.values() if r.parent in (root, *hashes.blocks)]
        assert {record.hash for record in ours} == set(map(hashes.ending_at, ends))


@pytest.mark.parametrize("depth", [1, 2])
def test_what_a_grammar_forces_is_drafted(depth):
    folder = tiny_checkpoint()
    keys = "QZJXKVWYBGFPMUCDLHRS"  # no token spans these, so they have one spelling
    grammar = g.GrammarCompiler(folder).compile(g.Regex(f"[0-9]{keys}[0-9]{keys[::-1]}"), "f")
    results, counters = [], None
    for most in (0, 15):
        speculation = {"method": "ngram", "num_speculative_tokens": most}
        config = tiny_config(model=str(folder), speculative_config=speculation)
        with running_group(config, depth=depth) as group:
            results.append(group.run([200, 201], 200, grammar=grammar, temperature=1.0).tokens)
            counters = group.load().counters
    assert results[0] == results[1]
    assert counters.steps < len(results[0]) / 3
