"""Every layout of real ranks gives one rank's logprobs: cold, warm, and with drafts."""

from functools import cache

import pytest

from tests.support.checkpoints import tiny_checkpoint
from tests.support.drafts import draft_for, with_draft_head
from tests.support.engine import VOCABULARY, B, tiny_config, tokens
from tests.support.groups import request, running_group
from tests.support.traffic import check, with_prediction

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("free_rows")]

SMALL = {"vocab_size": VOCABULARY}
FAMILIES = {  # with at least three layers each
    "dense": ("llama", {"num_hidden_layers": 3}),
    "windowed": ("gemma3_text", {}),
    "latent": ("deepseek_v3", {"num_hidden_layers": 3}),
    "recurrent": ("qwen3_next", {}),
    "windowed experts": ("gpt_oss", {}),
    "full experts": ("qwen3_moe", {}),
    "learned positions": ("gpt2", {}),
}
PIPELINES = [(1, 2, False), (1, 3, False), (2, 2, False)]
CASES = [(kind, *layout) for kind in [*FAMILIES][:4] for layout in PIPELINES]
CASES += [(kind, ranks, 1, True) for kind in [*FAMILIES][2:6] for ranks in (2, 3)]
CASES += [("latent", 2, 2, True), ("learned positions", 1, 2, False)]
PROMPT = tokens(0, 3 * B + 5)
REQUESTS = [
    request(PROMPT, 20, logprobs=3),
    request(PROMPT, 20, logprobs=3, n=2, temperature=1.0),  # from pending logits
    request([*PROMPT, *tokens(1, B)], 20, logprobs=3),
    request(tokens(2, 50), 4, logprobs=3, prompt_logprobs=0),
]


def answers(folder, requests, **options):
    config = tiny_config(model=str(folder), max_num_batched_tokens=24, **options)
    with running_group(config) as group:
        results = group.generate(requests[:1]) + group.generate(requests[1:])
        return results, group.load().counters, group.info


@cache
def of_one_rank(folder):
    return answers(folder, REQUESTS, speculative_config={"num_speculative_tokens": 0})[0]


def assert_same(found, expected):
    def numbers(result):
        scores = [*result.scores, *(result.prompt_scores or ())]
        return [n for score in scores for n in (score.logprob, *dict(score.top).values())]

    for ours, theirs in zip(sum(found, []), sum(expected, []), strict=True):  # noqa: RUF017
        assert (ours.tokens, ours.cached_tokens) == (theirs.tokens, theirs.cached_tokens)
        assert numbers(ours) == pytest.approx(numbers(theirs), abs=1e-3)


@pytest.mark.parametrize(("kind", "width", "stages", "experts"), CASES)
def test_the_logprobs_of_one_rank(kind, width, stages, experts):
    family, fields = FAMILIES[kind]
    folder = tiny_checkpoint(family, **SMALL, **fields)
    expected = of_one_rank(folder)
    predicted = [with_prediction(r, e[0].tokens) for r, e in zip(REQUESTS, expected, strict=True)]
    layout = {"tensor_parallel_size": width, "pipeline_parallel_size": stages}
    found, counters, info = answers(folder, predicted, **layout, enable_expert_parallel=experts)
    assert_same(found, expected)
    assert counters.draft_tokens > counters.accepted_draft_tokens > 0 < counters.pending_logit_hits
    runs = [rank.layers for rank in reversed(info.ranks[::width])]
    assert len(runs) == stages and all(runs)
    assert [layer for run in runs for layer in run] == [*range(runs[-1][-1] + 1)]


@pytest.mark.parametrize(
    ("method", "family", "width"),
    [("draft_model", "gemma3_text", 1), ("mtp", "deepseek_v3", 2), ("mtp", "qwen3_5_text", 1)],
)
def test_a_drafter_in_the_last_stage(method, family, width):
    speculation = {"method": method}
    if method == "mtp":
        folder = with_draft_head(family, **SMALL)
    else:
        folder, speculation["model"] = tiny_checkpoint(family, **SMALL), str(draft_for(**SMALL))
    layout = {"tensor_parallel_size": width, "pipeline_parallel_size": 2}
    found, counters, _ = answers(folder, REQUESTS, **layout, speculative_config=speculation)
    assert_same(found, of_one_rank(folder))
    assert counters.draft_tokens > 10
    assert counters.accepted_draft_tokens or method == "draft_model"  # which is another model


@pytest.mark.parametrize(
    ("family", "seed", "width", "stages"), [("llama", 1, 2, 2), ("qwen3_5_text", 3, 1, 3)]
)
def test_the_same_tokens_under_stops_aborts_preemption_and_grammars(family, seed, width, stages):
    layout = {"pipeline_parallel_size": stages}
    counters = check(family, seed, width, None, None, {"method": "ngram"}, True, layout)
    assert counters.accepted_draft_tokens > 20
