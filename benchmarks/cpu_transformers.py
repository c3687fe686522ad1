"""Decode speed over HTTP beside transformers' `generate`, and the default server's memory.

    python -m benchmarks.cpu_transformers [--model NAME] [--repeats N]

Prefill is left out on both sides. kvmesh is timed from sending prompts that it has cached until the
last stream ends. transformers is timed from its first token on, in bfloat16 and in float32.
"""

import argparse
import time
from pathlib import Path
from statistics import median

import torch
from transformers import AutoModelForCausalLM, DynamicCache, PreTrainedModel

from benchmarks.cpu import machine
from benchmarks.cpu.loads import WARM_UP, Load, Prompts, Shape
from benchmarks.cpu.serving import Server, serving
from benchmarks.spread import spread
from kvmesh.cluster.config.model import DEFAULT_MODEL
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.model_files.checkpoint import fetch_metadata
from kvmesh.worker.serve.cores import usable_cores

DTYPES = (torch.bfloat16, torch.float32)


def kvmesh_rate(server: Server, prompts: Prompts, output: int) -> float:
    # The first token comes with the prompt's cached state, so it is not counted.
    seconds, cached = server.generate(prompts, output + 1)
    if cached != sum(map(len, prompts)):
        raise RuntimeError(f"only {cached} prompt tokens were cached")
    return len(prompts) * output / seconds


def transformers_rate(
    model: PreTrainedModel, ids: torch.Tensor, prefilled: DynamicCache, output: int
) -> float:
    stamps = []

    def stamp(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        stamps.append(time.perf_counter())
        return scores

    cache = DynamicCache(config=model.config)
    for number, layer in enumerate(prefilled.layers):
        cache.update(layer.keys.to(model.dtype), layer.values.to(model.dtype), number)
    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        cache=cache,
        do_sample=False,
        max_new_tokens=output + 1,
        min_new_tokens=output + 1,
        logits_processor=[stamp],
    )
    return len(ids) * output / (stamps[-1] - stamps[0])


@torch.inference_mode()
def transformers_rates(
    folder: Path, work: dict[Load, Prompts], repeats: int
) -> dict[tuple[Load, torch.dtype], list[float]]:
    torch.set_num_threads(usable_cores())
    models = {dtype: AutoModelForCausalLM.from_pretrained(folder, dtype=dtype) for dtype in DTYPES}
    rates = {}
    for load, prompts in work.items():
        ids = torch.tensor(prompts)
        # Once, in float32: without bfloat16 instructions that type's prefill takes many minutes.
        prefilled = models[torch.float32].model(ids[:, :-1], use_cache=True).past_key_values
        for dtype, model in models.items():
            rates[load, dtype] = [
                transformers_rate(model, ids, prefilled, load.output) for _ in range(repeats)
            ]
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--repeats", type=int, default=3, choices=range(1, 100), metavar="N")
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--output-tokens", type=int, default=32)
    options = parser.parse_args()
    folder = fetch_metadata(ServeConfig(model=options.model))
    vocab_size, sizes = (
        Shape.read(folder).vocab_size,
        (options.prompt_tokens, options.output_tokens),
    )
    loads = [Load(f"{users} users", users, 0, *sizes) for users in (1, 16)]
    work = {load: load.prompts(vocab_size, 0) for load in loads}
    print(f"{options.model} in bfloat16 on {machine.describe()}", flush=True)

    ours = {}
    with serving(options.model) as server:
        server.generate(WARM_UP.prompts(vocab_size, 0), WARM_UP.output)
        warm = server.resident_bytes()
        for load, prompts in work.items():
            server.generate(prompts, 1)
            ours[load] = [kvmesh_rate(server, prompts, load.output) for _ in range(options.repeats)]
        print(
            f"Resident, with Ray and the used part of the KV pool: {warm / 1e9:.2f} GB after the "
            f"warm-up, {server.resident_bytes() / 1e9:.2f} GB after the loads",
            flush=True,
        )
    theirs = transformers_rates(folder, work, options.repeats)

    print(
        "\n| Users | kvmesh, tokens/s | transformers in bfloat16 | in float32 "
        "| Speed over the better |\n" + "|---" * 5 + "|"
    )
    for load, rates in ours.items():
        peers = [theirs[load, dtype] for dtype in DTYPES]
        ratio = median(rates) / max(map(median, peers))
        print(
            "|",
            " | ".join(
                [str(load.users), *(spread(each, 0) for each in [rates, *peers]), f"{ratio:.1f}× |"]
            ),
        )


if __name__ == "__main__":
    main()
