"""The timed loads. Each takes a way to generate, so that every server is measured alike."""

import time
from collections.abc import Callable

import numpy as np

from benchmarks.gpu.plan import Plan, require

Prompts = list[list[int]]
# Runs the prompts at once, for that many tokens each. Returns how many each one got.
Generate = Callable[[Prompts, int], list[int]]


def random_prompts(plan: Plan, count: int, length: int, seed: int) -> Prompts:
    """First tokens differ, also from those of other seeds under 16, so no prefix is shared."""
    prompts = np.random.default_rng(seed).integers(plan.shape.vocab_size, size=(count, length))
    prompts[:, 0] = 16 * np.arange(count) + seed
    return prompts.tolist()


def seconds(generate: Generate, prompts: Prompts, tokens: int) -> float:
    started = time.perf_counter()
    counts = generate(prompts, tokens)
    elapsed = time.perf_counter() - started
    require(counts == [tokens] * len(prompts), f"asked for {tokens} tokens, got {set(counts)}")
    return elapsed


def decode_rates(
    plan: Plan, generate: Generate, users: int, repeats: int, shared: int = 0
) -> list[float]:
    """Tokens a second over all users, without what a request costs up to its first token.

    The first `shared` tokens of all prompts are the same.
    """
    prompts = random_prompts(plan, users, plan.context - plan.output // 2, seed=0)
    prompts = [prompts[0][:shared] + prompt[shared:] for prompt in prompts]
    seconds(generate, prompts, 8)  # fills the prefix cache, and warms the decode path
    rates = []
    for _ in range(repeats):
        first = seconds(generate, prompts, 1)
        whole = seconds(generate, prompts, 1 + plan.output)
        rates.append(users * plan.output / (whole - first))
    return rates


def prefill_rates(plan: Plan, generate: Generate, repeats: int) -> list[float]:
    """Tokens a second, up to the first token of a cold prompt."""
    prompts = random_prompts(plan, 1 + repeats, plan.prefill, seed=3)
    return [plan.prefill / seconds(generate, [prompt], 1) for prompt in prompts][1:]
