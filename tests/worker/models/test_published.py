"""Each family loads as it is published, and the tuned kernels match transformers on it."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import WRAPPED, checkpoint_of, reference_logprobs
from tests.support.models import edited_copy, model_logprobs, random_tokens
from tests.support.published import PUBLISHED
from tests.support.quantized import WRITERS

TOKENS = random_tokens(140)  # more than gpt-oss's window


def written(model, name, weight):
    """(its tensors as published, the 16-bit tensor that they stand for)"""
    writer = WRITERS[model.writer]
    if model.writer == "ct-w4a16":
        writer = writer._replace(block=(1, 32), scale=torch.bfloat16)
    turned = model.model_type in ("gpt_oss", "llama4") and weight.ndim == 3

    def write(matrix):
        tensors, numbers = writer.write(matrix)
        if model.quantization.get("activation_scheme") == "static":
            tensors["weight_scale_inv"] = tensors.pop("weight_scale")
            tensors["activation_scale"] = torch.ones((), dtype=torch.bfloat16)
        return tensors, numbers

    if weight.ndim == 2:
        tensors, numbers = write(weight)
        return {name.removesuffix("weight") + key: each for key, each in tensors.items()}, numbers

    experts, numbers = zip(*map(write, weight.mT if turned else weight), strict=True)
    stacks = {key: torch.stack([each[key] for each in experts]) for key in experts[0]}
    if model.model_type == "gpt_oss":
        blocks = stacks["weight_packed"].unflatten(-1, (-1, 16))
        tensors = {f"{name}_blocks": blocks, f"{name}_scales": stacks["weight_scale"]}
    elif model.model_type == "llama4":  # a module for each projection of each expert
        scope, _, fused = name.rpartition(".")
        modules = ["gate_proj", "up_proj"] if fused == "gate_up_proj" else [fused]
        tensors = {
            f"{scope}.{n}.{module}.{key}": part.clone()
            for n, expert in enumerate(experts)
            for key, each in expert.items()
            for module, part in zip(modules, each.chunk(len(modules)), strict=True)
        }
    else:
        tensors = {
            name: stacks["weight"],
            f"{name}_scale_inv": stacks["weight_scale_inv"].view(-1, 1, 1),
            f"{name}_activation_scale": stacks["activation_scale"],
        }
    return tensors, (torch.stack(numbers).mT if turned else torch.stack(numbers)).contiguous()


def publish(model, parent):
    """(the published checkpoint, one with the same numbers that transformers saved)"""
    kind, fields = model.model_type, model.fields
    if kind == "kimi_k2":  # the code that it comes with is DeepSeek V3's
        source = checkpoint_of(
            "deepseek_v3", {k: v for k, v in fields.items() if k != "model_type"}
        )
    else:
        source = checkpoint_of(kind, fields)
    plain, tensors = {}, dict.fromkeys(model.surplus)
    for name, weight in load_file(source / "model.safetensors").items():
        plain[name] = tensors[name] = weight.bfloat16()
        if model.writer and re.search(model.quantized, name) and "vision" not in name:
            del tensors[name]
            coded, plain[name] = written(model, name, weight)
            tensors |= coded
    assert not model.writer or tensors.keys() - plain.keys() - set(model.surplus)
    tensors |= {name: torch.ones(8) for name in model.surplus}

    quantization = {"quantization_config": model.quantization} if model.quantization else {}
    if kind == "kimi_k25":
        config = {"text_config": fields | quantization}
    else:
        config = ({"text_config": fields} if kind in WRAPPED else fields) | quantization
    published, reference = (edited_copy(source, parent / each) for each in ("ours", "theirs"))
    (published / "config.json").write_text(json.dumps(config | {"model_type": kind}))
    save_file(tensors, published / "model.safetensors")
    save_file(plain, reference / "model.safetensors")
    return published, reference


def errors(published, reference, kernels="auto", **options):
    (actual,) = model_logprobs(
        published, [TOKENS], 2, (100, 36, 1, 1, 1, 1), kernels=kernels, max_model_len=256, **options
    )
    return (actual - reference_logprobs(reference, TOKENS)).abs()


@pytest.mark.parametrize("model", PUBLISHED)
def test_on_two_ranks(tmp_path, model, caplog, monkeypatch):
    folders = publish(PUBLISHED[model], tmp_path)
    assert errors(*folders, dtype="float32").max() < 1e-3
    error = errors(*folders, dtype="bfloat16").median()  # a few tokens change experts
    if error >= 0.03 and torch.cpu._is_avx512_bf16_supported():
        # There the kernels round activations as torch does, and Gemma 4's scores magnify that.
        assert error < errors(*folders, "torch", dtype="bfloat16").median()
        monkeypatch.setattr("kvmesh.worker.kernels.cpu._native.runnable_isas", lambda: ["avx2"])
        error = errors(*folders, dtype="bfloat16").median()
    assert 1e-4 < error < 0.03
    assert "widened" not in caplog.text
