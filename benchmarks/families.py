"""Decode speed of every family for 8 users, beside transformers' `generate`, on the CPU.

    python -m benchmarks.families [FAMILY ...] [--threads N]

Each model has layers of a realistic shape but only a few of them, with a small vocabulary to match,
and random weights. Both sides load the same checkpoint and decode greedily from the same prompts.
kvmesh runs one rank in bfloat16, timed at a client of the group's stream. transformers is timed in
bfloat16 and in float32, since either can be the quicker, and the ratio is against the quicker.
"""

import argparse
import os
import time
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.plain import NO_DRAFTS
from kvmesh.cluster.config.serve import ServeConfig
from tests.support.groups import request, running_group

USERS, PROMPT, STEPS, ROUNDS, VOCAB = 8, 32, 12, 3, 8192


def shape(layers: int, hidden: int, inner: int, heads: int, kv_heads: int, **more: Any) -> Any:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    } | more


def experts(count: int, chosen: int, inner: int) -> dict[str, int]:
    return {"num_experts": count, "num_experts_per_tok": chosen, "moe_intermediate_size": inner}


LATENT = {
    "q_lora_rank": None,
    "first_k_dense_replace": 0,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1408,
}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
# Fields that are not given keep transformers' defaults, which are of a published size too.
SHAPES = {
    "llama": shape(2, 4096, 14336, 32, 8),
    "qwen2": shape(2, 3584, 18944, 28, 4),
    "qwen3": shape(2, 4096, 12288, 32, 8),
    "mistral": shape(2, 4096, 14336, 32, 8),
    "gemma3_text": shape(2, 2560, 10240, 8, 4, sliding_window=1024, sliding_window_pattern=2),
    "mixtral": shape(1, 4096, 14336, 32, 8),
    "qwen3_moe": shape(1, 2048, 6144, 32, 4, head_dim=128, **experts(128, 8, 768)),
    "deepseek_v2": shape(1, 2048, 10944, 16, 16, **LATENT),
    "deepseek_v3": shape(1, 2048, 11264, 16, 16, **LATENT | {"q_lora_rank": 1536}),
    "qwen3_5_text": shape(2, 4096, 12288, 16, 4, **HYBRID),
    "qwen3_5_moe_text": shape(2, 2048, 5632, 16, 2, **HYBRID, **experts(256, 8, 512)),
    "qwen3_next": shape(2, 2048, 5120, 16, 2, **HYBRID, **experts(256, 10, 512)),
}


def save_random_model(family: str, folder: Path) -> None:
    ends = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    config = AutoConfig.for_model(family, vocab_size=VOCAB, **ends, **SHAPES[family])
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    noise = torch.randn(2**22)
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1:
            tensor.fill_(0.5 if name.endswith("weight") else 0.0)
            continue
        # Drawing billions of values takes minutes, so rows are windows on one random series.
        width = tensor.shape[-1]
        windows = (noise * width**-0.5).to(tensor.dtype).unfold(0, width, 1)
        for rows in tensor.view(-1, width).split(1024):
            rows.copy_(windows[torch.randint(len(windows), (len(rows),))])
    model.save_pretrained(folder, save_original_format=False)


def kvmesh_rate(folder: Path, prompts: Tensor, threads: int) -> tuple[float, str]:
    config = ServeConfig(
        model=str(folder),
        device="cpu",
        dtype="bfloat16",
        max_model_len=1024,
        speculative_config=NO_DRAFTS,
    )
    with running_group(config, processes=True, threads=threads) as group, group.client() as client:

        def seconds() -> float:
            started = time.perf_counter()
            results = client.generate([request(prompt, STEPS + 1) for prompt in prompts.tolist()])
            assert all(len(result.tokens) == STEPS + 1 for (result,) in results)
            return time.perf_counter() - started

        seconds()  # caches the prompts, so that the timed rounds only decode
        return USERS * STEPS / median(seconds() for _ in range(ROUNDS)), group.info.kernels


def transformers_rate(model: Any, prompts: Tensor) -> float:
    """From its median step, which leaves out the prefill."""
    times = []

    def clock(input_ids: Tensor, scores: Tensor) -> Tensor:
        times.append(time.perf_counter())
        return scores

    model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        max_new_tokens=STEPS + 1,
        do_sample=False,
        logits_processor=[clock],
    )
    assert len(times) == STEPS + 1
    return USERS / median(later - earlier for earlier, later in pairwise(times))


def compare(family: str, threads: int) -> str:
    torch.manual_seed(0)
    prompts = torch.randint(VOCAB, (USERS, PROMPT))
    with TemporaryDirectory() as folder:
        save_random_model(family, Path(folder))
        ours, kernels = kvmesh_rate(Path(folder), prompts, threads)
        half, full = (
            transformers_rate(AutoModelForCausalLM.from_pretrained(folder, dtype=dtype), prompts)
            for dtype in (torch.bfloat16, torch.float32)
        )
    ratio = ours / max(half, full)
    return f"| `{family}` | {ours:.0f} | {half:.0f} | {full:.0f} | {ratio:.1f}× | {kernels} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("families", nargs="*", metavar="FAMILY", default=list(SHAPES))
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    options = parser.parse_args()
    if unknown := set(options.families) - set(SHAPES):
        parser.error(f"no shape for {', '.join(unknown)}; choose from {', '.join(SHAPES)}")
    torch.set_num_threads(options.threads)
    transformers.logging.disable_progress_bar()
    print(
        "| Tokens a second | kvmesh | transformers, bf16 | transformers, fp32 | Ratio | Kernels |"
    )
    print("|---|---|---|---|---|---|")
    for family in options.families:
        print(compare(family, options.threads), flush=True)


if __name__ == "__main__":
    main()
