"""Real rank processes give transformers' logprobs in float32, however a sequence is served."""

import pytest
from tokenizers import Tokenizer

from kvmesh.cluster.config.model import DEFAULT_MODEL
from tests.support.checkpoints import reference_logprobs
from tests.support.engine import B, assert_like_transformers, tiny_config, tokens
from tests.support.groups import request, running_group

pytestmark = pytest.mark.slow

QUESTIONS = [
    "The lighthouse keeper climbed the stairs every evening, and every evening he counted",
    "def fibonacci(n):\n    '''Return the nth Fibonacci number, without any recursion.'''\n",
    "Paris is the capital of France. Rome is the capital of Italy. The capital of Spain",
]


def check_every_way(group, folder, prompts, output):
    """The pool holds any one of the sequences, and not all at once."""

    def run(*batch, salt):
        made = [request(prompt, output, logprobs=3, cache_salt=salt) for prompt in batch]
        results = [choices[0] for choices in group.generate(made)]
        for prompt, result in zip(batch, results, strict=True):
            assert_like_transformers(folder, prompt, result)
        return results

    first = prompts[0]
    (cold,), (warm,) = run(first, salt="alone"), run(first, salt="alone")
    (branch,) = run([*first[:-3], *prompts[1][:4]], salt="alone")
    assert [r.cached_tokens for r in (cold, warm, branch)] == [0, len(first), len(first) - 3]
    assert group.load().counters.preemptions == 0
    batch = run(*prompts, salt="batch")
    assert batch[0].tokens == cold.tokens == warm.tokens
    assert group.load().counters.preemptions > 0


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_the_real_model(ranks, default_model):
    folder = default_model
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    prompts = [tokenizer.encode(question).ids[:14] for question in QUESTIONS]
    config = tiny_config(
        model=DEFAULT_MODEL,
        tensor_parallel_size=ranks,
        kv_cache_tokens=4 * B,
        max_num_batched_tokens=24,
    )
    with running_group(config, processes=True) as group:
        assert len({*group.pids}) == ranks
        heads = [rank.kv_heads for rank in group.info.ranks]
        assert heads == [[(0, 1, 2)], [(0, 1), (2,)], [(0,), (1,), (2,)]][ranks - 1]
        check_every_way(group, folder, prompts, 8)


@pytest.mark.parametrize(
    ("ranks", "kernels"),
    [(1, "auto"), (2, "auto"), (3, "auto"), (4, "auto"), (1, "torch"), (2, "torch")],
)
@pytest.mark.halved
def test_a_tiny_model_in_chunks(ranks, kernels):
    config = tiny_config(
        tensor_parallel_size=ranks,
        kernels=kernels,
        kv_cache_tokens=7 * B,
        max_num_batched_tokens=20,
    )
    with running_group(config, processes=True) as group:
        check_every_way(group, config.model, [tokens(n, 30 + 7 * n) for n in range(4)], 24)


@pytest.mark.parametrize("ranks", [1, 2])
def test_prompt_scores_survive_chunks_preemption_and_the_cache(ranks):
    config = tiny_config(
        tensor_parallel_size=ranks, kv_cache_tokens=8 * B, max_num_batched_tokens=9
    )
    prompt = tokens(0, 6 * B - 2)
    expected = reference_logprobs(config.model, prompt)[range(len(prompt) - 1), prompt[1:]].tolist()
    with running_group(config) as group:
        for salt in "ab":
            rival = request(tokens(1, 2 * B - 4), 3 * B, cache_salt=salt)
            _, (scored,) = group.generate([rival, request(prompt, 0, prompt_logprobs=1)])
            assert [s.logprob for s in scored.prompt_scores] == pytest.approx(expected, abs=1e-3)
        assert group.load().counters.preemptions > 0
