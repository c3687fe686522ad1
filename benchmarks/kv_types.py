"""An 8-bit KV cache beside a bfloat16 one: perplexity, tokens in the same memory, and decode speed.

    python -m benchmarks.kv_types [--model NAME] [--only perplexity|decode]

A group of each type runs at once, and they take turns. They are timed at a client of their streams.
The text is the Python reference that comes with the interpreter. It fails if a goal is missed.
"""

import argparse
import math
import random
import time
from contextlib import ExitStack
from pydoc_data.topics import topics
from statistics import fmean, median

from tokenizers import Tokenizer

from benchmarks.cpu import machine
from benchmarks.plain import NO_DRAFTS
from benchmarks.spread import spread
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.model_files.checkpoint import fetch_metadata
from kvmesh.worker.serve.cores import usable_cores
from tests.support.groups import Group, request, running_group

MOST_PERPLEXITY = {"auto": 1.0, "int8": 1.01, "fp8": 1.02}
LEAST_TOKENS, LEAST_SPEED = 1.85, 1.3
TEXTS, TEXT_TOKENS = 8, 2048
USERS, CONTEXT, STEPS, ROUNDS = 16, 4000, 32, 7


def texts(config: ServeConfig) -> list[list[int]]:
    tokenizer = Tokenizer.from_file(str(fetch_metadata(config) / "tokenizer.json"))
    encoded = [tokenizer.encode(topics[name]).ids for name in sorted(topics)]
    return [ids[:TEXT_TOKENS] for ids in encoded if len(ids) >= TEXT_TOKENS][:TEXTS]


def perplexity(group: Group, prompts: list[list[int]]) -> float:
    """Every key and value is read from the cache, also those of the chunk being computed."""
    results = [group.run(prompt, 0, prompt_logprobs=0) for prompt in prompts]
    return math.exp(-fmean(score.logprob for each in results for score in each.prompt_scores))


def decode_rate(group: Group, prompts: list[list[int]]) -> float:
    """The first token comes from the prompt's cached state, so it is not counted."""
    started = time.perf_counter()
    results = group.generate([request(prompt, STEPS + 1) for prompt in prompts])
    seconds = time.perf_counter() - started
    if any(result.cached_tokens != CONTEXT for (result,) in results):
        raise RuntimeError("a prompt was not cached")
    return USERS * STEPS / seconds


def decode_rates(groups: dict[str, Group]) -> dict[str, list[float]]:
    rng = random.Random(0)
    prompts = [rng.choices(range(groups["auto"].info.vocab_size), k=CONTEXT) for _ in range(USERS)]
    for group in groups.values():
        for prompt in prompts:
            group.run(prompt)
        decode_rate(group, prompts)
    rounds = [[decode_rate(group, prompts) for group in groups.values()] for _ in range(ROUNDS)]
    return {
        name: list(rates) for name, rates in zip(groups, zip(*rounds, strict=True), strict=True)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--only", choices=["perplexity", "decode"])
    options = parser.parse_args()
    print(f"{options.model} in bfloat16 on {machine.describe()}", flush=True)
    usual = {"model": options.model, "dtype": "bfloat16", "kv_cache_tokens": 2 * USERS * CONTEXT}
    usual["speculative_config"] = NO_DRAFTS
    missed = []
    with ExitStack() as stack:
        groups = {
            name: stack.enter_context(
                running_group(ServeConfig(kv_cache_dtype=name, **usual), name, True, usable_cores())
            )
            for name in MOST_PERPLEXITY
        }
        for name, group in groups.items():
            times = groups["auto"].info.pool_bytes / group.info.pool_bytes
            size = group.info.pool_bytes / group.info.pool_tokens
            print(f"{name}: {size:,.0f} bytes a token, so {times:.2f}× the tokens", flush=True)
            missed += [f"{name}'s tokens"] * (name != "auto" and times < LEAST_TOKENS)
        if options.only != "decode":
            prompts, found = texts(ServeConfig(**usual)), {}
            for name, group in groups.items():
                found[name] = perplexity(group, prompts)
                times = found[name] / found["auto"]
                print(f"{name}: perplexity {found[name]:.4f}, {times:.4f}×", flush=True)
                missed += [f"{name}'s perplexity"] * (times > MOST_PERPLEXITY[name])
        if options.only != "perplexity":
            rates = decode_rates(groups)
            for name, own in rates.items():
                times = [ours / base for ours, base in zip(own, rates["auto"], strict=True)]
                print(f"{name}: {spread(own, 0)} tokens a second, {spread(times, 2)}×")
                missed += [f"{name}'s speed"] * (name != "auto" and median(times) < LEAST_SPEED)
    if missed:
        raise SystemExit(f"Short of the goal: {', '.join(missed)}")


if __name__ == "__main__":
    main()
