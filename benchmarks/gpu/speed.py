"""What is timed: the card, the bare engine, its host tier, the whole server, and transformers."""

import asyncio
import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from typing import Any

import aiohttp
import torch

from benchmarks.gpu.loads import (
    Generate,
    Prompts,
    decode_rates,
    prefill_rates,
    random_prompts,
    seconds,
)
from benchmarks.gpu.plan import Findings, Plan, require
from tests.support.adapters import under
from tests.support.groups import request, running_group
from tests.support.server import running_server


def card(plan: Plan) -> Findings:
    on_gpu = plan.device == "cuda"

    def rates(work: Callable[[], object], amount: int) -> list[float]:
        samples = []
        for _ in range(6):
            started = time.perf_counter()
            for _ in range(10):
                work()
            getattr(torch, plan.device).synchronize()
            samples.append(10 * amount / (time.perf_counter() - started))
        return samples[1:]

    name = torch.cuda.get_device_name() if on_gpu else "the CPU, as a rehearsal"
    yield "device", f"{name}; torch {torch.__version__}"
    side, dtype = 8192 if on_gpu else 128, getattr(torch, plan.dtype)
    # Random, since zeros draw less power and so run faster.
    source = torch.randn(16, side, side, dtype=dtype, device=plan.device)
    target = torch.empty_like(source)
    yield "bandwidth", rates(lambda: target.copy_(source), 2 * source.nbytes)
    yield "matrix rate", rates(lambda: torch.mm(source[0], source[1].T, out=target[0]), 2 * side**3)


def on_group(
    group: Any, prompts: Prompts, tokens: int, adapters: Sequence[Any] = (None,), **sampling: Any
) -> list[int]:
    """Greedy unless told otherwise. The prompts take the adapters in turn."""
    requests = [
        under(adapter, request(prompt, tokens, seed=n, **sampling))
        for n, (prompt, adapter) in enumerate(zip(prompts, cycle(adapters)))
    ]
    return [len(choices[0].tokens) for choices in group.generate(requests)]


def _three_loads(plan: Plan, who: str, generate: Generate, repeats: int) -> Findings:
    yield f"{who} single", decode_rates(plan, generate, 1, repeats)
    yield f"{who} prefill", prefill_rates(plan, generate, repeats)
    yield f"{who} batch", decode_rates(plan, generate, plan.users, repeats)


def _pool(plan: Plan) -> dict[str, int]:
    """Room for all users at once. It is given, so that the engine and the server have the same."""
    tokens = plan.users * (plan.context + plan.output + 128) + plan.prefill
    return {"kv_cache_tokens": tokens, "max_model_len": plan.prefill + 1}


@contextmanager
def engine_with(plan: Plan, depth: int = 2, **settings: object) -> Iterator[Any]:
    """If a kernel failed its self-check, the stage is measured all the same, and then fails."""
    config = plan.config(
        **_pool(plan), speculative_config={"num_speculative_tokens": 0}, **settings
    )
    with running_group(config, processes=True, depth=depth) as group:
        yield group
    kernels, faults = group.info.kernels, group.info.kernel_faults
    tuned = kernels.startswith("Triton") and not faults
    require(plan.device == "cpu" or tuned, f"it ran on {kernels}: {faults}")


def engine(plan: Plan) -> Findings:
    began = time.perf_counter()
    with engine_with(plan) as group:
        yield "first start", f"{time.perf_counter() - began:.0f} s, on {group.info.kernels}"
        generate = partial(on_group, group)
        yield from _three_loads(plan, "engine", generate, plan.repeats)
        sample = partial(generate, temperature=0.7, top_p=0.9)
        for name, users in (("single", 1), ("batch", plan.users)):
            yield f"engine sampled {name}", decode_rates(plan, sample, users, plan.repeats)
        rates = decode_rates(plan, generate, plan.users, plan.repeats, plan.shared_context)
        yield "engine shared batch", rates


def host_tier(plan: Plan) -> Findings:
    """The pool holds one long prompt, so each one pushes the last out to the host."""
    pool = plan.restored + 128
    config = plan.config(kv_cache_tokens=pool, host_cache=4 * pool * plan.shape.kv_bytes)
    prompts = random_prompts(plan, 3, plan.restored, seed=4)
    with running_group(config, processes=True) as group:
        generate = partial(on_group, group)
        # Later prompts also pay for moving their predecessor out, as restored ones do.
        yield "recompute", [seconds(generate, [prompt], 1) for prompt in prompts][1:]
        samples = [seconds(generate, [[*prompt, 1]], 1) for prompt in prompts[:2]]
        restored = group.load().counters.host_hit_tokens
        require(restored >= 2 * (plan.restored - 256), f"{restored} tokens came from the host")
        yield "restore", samples


async def _over_http(url: str, prompts: Prompts, tokens: int) -> list[int]:
    body = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream": True}

    async def complete(session: aiohttp.ClientSession, prompt: list[int]) -> int:
        asked = body | {"prompt": prompt, "stream_options": {"include_usage": True}}
        async with session.post(f"{url}/v1/completions", json=asked) as response:
            text = await response.text()
        require(response.ok and '"completion_tokens"' in text, text[-500:])
        last = text[text.rindex("data: {") :].partition("\n")[0].removeprefix("data: ")
        return json.loads(last)["usage"]["completion_tokens"]

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        return await asyncio.gather(*(complete(session, prompt) for prompt in prompts))


def gateway(plan: Plan) -> Findings:
    with running_server(*plan.flags(**_pool(plan))) as server:

        def generate(prompts: Prompts, tokens: int) -> list[int]:
            return asyncio.run(_over_http(server.url, prompts, tokens))

        yield "gateway batch", decode_rates(plan, generate, plan.users, plan.repeats)


def peer(plan: Plan) -> Findings:
    """transformers' continuous batching, with its defaults. It takes flash attention if it can."""
    import transformers  # takes seconds, which the other stages need not pay

    with torch.device(plan.device):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(plan.model), dtype=getattr(torch, plan.dtype)
        ).eval()
    # On a CPU its default is to fill the host's memory.
    small = {"num_blocks": 16, "max_batch_tokens": 256} if plan.device == "cpu" else {}
    with model.continuous_batching_context_manager(
        generation_config=transformers.GenerationConfig(do_sample=False, eos_token_id=-1),
        continuous_batching_config=transformers.ContinuousBatchingConfig(**small),
    ) as manager:

        def generate(prompts: Prompts, tokens: int) -> list[int]:
            manager.add_requests(prompts, max_new_tokens=tokens)
            counts: list[int] = []
            while len(counts) < len(prompts):
                result = manager.get_result(timeout=1)
                require(manager.is_running(), "transformers' loop has ended")
                if result is not None and result.is_finished():
                    counts.append(len(result.generated_tokens))
            return counts

        yield (
            "peer",
            f"transformers {transformers.__version__}, {model.config._attn_implementation}",
        )
        yield from _three_loads(plan, "peer", generate, repeats=1)
