"""On real ranks no method changes a token or a logprob, whatever else goes on in the group."""

import pytest

from tests.support.drafts import draft_for, with_draft_head
from tests.support.traffic import check

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("free_rows")]


def assert_some_accepted_and_some_not(counters):
    assert counters.draft_tokens - 20 > counters.accepted_draft_tokens > 20


@pytest.mark.parametrize(
    ("method", "family", "seed", "ranks", "depth"),
    [
        ("ngram", "llama", 0, 1, 1),
        ("ngram", "qwen3_5_text", 4, 2, 2),
        ("ngram", "deepseek_v3", 1, 1, 1),
        ("suffix", "llama", 1, 2, 2),
        ("suffix", "gemma3_text", 2, 1, 1),
    ],
)
@pytest.mark.halved
def test_drafts_from_text(method, family, seed, ranks, depth):
    """A random model seldom repeats itself, so ngram gets predictions too."""
    speculation, predicted = {"method": method}, method == "ngram"
    counters = check(family, seed, ranks, depth, None, speculation, predicted)
    assert_some_accepted_and_some_not(counters)


@pytest.mark.parametrize(
    ("family", "seed", "ranks", "depth"),
    [("llama", 0, 2, 1), ("gemma3_text", 2, 1, 2), ("qwen3_5_text", 3, 1, 2)],
)
@pytest.mark.halved
def test_a_draft_model(family, seed, ranks, depth):
    speculation = {"model": str(draft_for(family)), "num_speculative_tokens": 4}
    assert_some_accepted_and_some_not(check(family, seed, ranks, depth, speculation=speculation))


@pytest.mark.parametrize(
    ("family", "seed", "ranks", "depth"), [("deepseek_v3", 1, 2, 1), ("qwen3_5_text", 3, 1, 2)]
)
def test_a_head(family, seed, ranks, depth):
    counters = check(family, seed, ranks, depth, with_draft_head(family), {"method": "mtp"})
    assert_some_accepted_and_some_not(counters)


def test_quantised_weights():
    speculation = {"model": str(draft_for("llama"))}
    counters = check("llama", 0, 1, 1, speculation=speculation, quantization="int4")
    assert_some_accepted_and_some_not(counters)
