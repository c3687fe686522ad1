"""The bare engine's decode with one thing changed: weights, KV, adapters, or steps in flight."""

import json
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.gpu.loads import decode_rates
from benchmarks.gpu.plan import Findings, Plan
from benchmarks.gpu.speed import engine_with, on_group
from tests.support.adapters import version_of

ADAPTERS, _RANK = 8, 16


def _decodes(plan: Plan, name: str, single: bool = True, **settings: object) -> Findings:
    with engine_with(plan, **settings) as group:
        generate = partial(on_group, group)
        if single:
            yield f"engine {name} single", decode_rates(plan, generate, 1, plan.repeats)
        yield f"engine {name} batch", decode_rates(plan, generate, plan.users, plan.repeats)


fp8_weights = partial(_decodes, name="fp8 weights", quantization="fp8")
int4_weights = partial(_decodes, name="int4 weights", quantization="int4")
int8_kv = partial(_decodes, name="int8 kv", single=False, kv_cache_dtype="int8")
fp8_kv = partial(_decodes, name="fp8 kv", single=False, kv_cache_dtype="fp8")
overlap = partial(_decodes, name="no overlap", depth=1)


def _write_adapter(plan: Plan, seed: int) -> Path:
    """On all seven projections, as PEFT saves one."""
    shape, folder = plan.shape, plan.folder / f"adapter-{seed}"
    hidden, inner = shape.hidden_size, shape.intermediate_size
    queries, keys = (
        n * shape.head_dim for n in (shape.num_attention_heads, shape.num_key_value_heads)
    )
    sizes = {
        "self_attn.q_proj": (hidden, queries),
        "self_attn.k_proj": (hidden, keys),
        "self_attn.v_proj": (hidden, keys),
        "self_attn.o_proj": (queries, hidden),
        "mlp.gate_proj": (hidden, inner),
        "mlp.up_proj": (hidden, inner),
        "mlp.down_proj": (inner, hidden),
    }
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, (inputs, outputs) in sizes.items():
        for factor, size in (("A", (_RANK, inputs)), ("B", (outputs, _RANK))):
            values = (torch.randn(size, generator=generator) / 100).bfloat16()
            for layer in range(shape.num_hidden_layers):
                key = f"base_model.model.model.layers.{layer}.{name}.lora_{factor}.weight"
                tensors[key] = values.clone()
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    targets = [name.partition(".")[2] for name in sizes]
    config = {"peft_type": "LORA", "r": _RANK, "lora_alpha": _RANK, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def adapters(plan: Plan) -> Findings:
    folders = [_write_adapter(plan, seed) for seed in range(ADAPTERS)]
    modules = [f"{folder.name}={folder}" for folder in folders]
    with engine_with(plan, lora_modules=modules, max_loras=ADAPTERS, max_lora_rank=_RANK) as group:
        generate = partial(on_group, group, adapters=[*map(version_of, folders)])
        yield "engine adapters batch", decode_rates(plan, generate, plan.users, plan.repeats)
