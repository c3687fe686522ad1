"""Ranks that hold whole experts give one rank's answers, and each expert's tokens are counted."""

from itertools import islice

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvmesh.cluster.errors import StartupError
from kvmesh.cluster.protocol.messages import Heartbeat
from kvmesh.worker.kernels.reference import TorchKernels
from tests.support.checkpoints import auto_class, reference_logprobs, tiny_checkpoint
from tests.support.engine import assert_like_transformers, tiny_config
from tests.support.groups import running_group
from tests.support.models import VOCAB, edited_copy, load, model_logprobs, on_ranks, random_tokens

FAMILIES = """qwen3_moe mixtral deepseek_v2 deepseek_v3 qwen3_5_moe_text qwen3_next gemma4_text
glm4_moe glm4_moe_lite gpt_oss llama4_text minimax_m2 mistral4"""
TOKENS = random_tokens(20)
WHOLE = {"enable_expert_parallel": True}


def tiny(family="qwen3_moe", **fields):
    return tiny_checkpoint(family, vocab_size=VOCAB, **fields)


@pytest.mark.parametrize("family", [*FAMILIES.split(), "fused"])
def test_like_transformers(family):
    folder = tiny(fused_experts=True) if family == "fused" else tiny(family)
    expected = reference_logprobs(folder, TOKENS)
    for ranks, kernels in [(2, "torch"), (3, "auto")]:
        (actual,) = model_logprobs(folder, [TOKENS], ranks, (17, 1), kernels=kernels, **WHOLE)
        assert (actual - expected).abs().max() < 1e-3


@pytest.mark.parametrize(("family", "scheme"), [("qwen3_moe", "int4"), ("gpt_oss", "int8")])
def test_rounded_on_load_like_one_rank(family, scheme):
    options = {"kernels": "torch", "quantization": scheme}
    (expected,) = model_logprobs(tiny(family), [TOKENS], **options)
    (actual,) = model_logprobs(tiny(family), [TOKENS], 3, **options, **WHOLE)
    assert (actual - expected).abs().max() < 1e-3


def test_each_rank_holds_only_its_own_experts(monkeypatch):
    shapes, real = [], TorchKernels.pack_experts

    def noted(self, gate, *rest):
        shapes.append(tuple(gate.shape))
        return real(self, gate, *rest)

    monkeypatch.setattr(TorchKernels, "pack_experts", noted)
    on_ranks(3, lambda ranks: load(tiny(), ranks, **WHOLE))
    assert sorted(shapes) == [(2, 48, 96)] * 2 + [(3, 48, 96)] * 4


@pytest.mark.parametrize("stray", ["8.up_proj.weight", "7.up_proj.bias"])
def test_a_tensor_that_no_rank_reads_is_still_refused(stray, tmp_path):
    file = (folder := edited_copy(tiny(), tmp_path)) / "model.safetensors"
    save_file(load_file(file) | {f"model.layers.0.mlp.experts.{stray}": torch.ones(48)}, file)
    with pytest.raises(StartupError, match=f"no place for.*experts.{stray}"):
        on_ranks(2, lambda ranks: load(folder, ranks, **WHOLE))


@pytest.mark.parametrize(
    "layout",
    [{"kernels": "torch"}, {"tensor_parallel_size": 2, "pipeline_parallel_size": 2} | WHOLE],
)
def test_a_gateway_hears_of_the_tokens_that_transformers_routes(layout):
    config = tiny_config(
        model=str(tiny()), speculative_config={"num_speculative_tokens": 0}, **layout
    )
    with running_group(config) as group, group.client() as client:
        reply = group.run(TOKENS, 6).tokens
        model = auto_class("qwen3_moe").from_pretrained(tiny(), dtype=torch.float32)
        seen = torch.tensor([TOKENS + reply[:-1]])
        first, last = model(seen, output_router_logits=True).router_logits
        # The last layer's experts get only the tokens to sample from, and the prompt's last again
        # for its pending logits.
        end = len(TOKENS) - 1
        expected = {
            layer: logits.topk(3).indices.flatten().bincount(minlength=8).tolist()
            for layer, logits in enumerate([first, last[[end, *range(end, len(last))]]])
        }
        beats = (each for each in iter(client.receive, None) if isinstance(each, Heartbeat))
        assert expected in (beat.experts for beat in islice(beats, 60))
        assert next(beats).experts is None


def test_decode_steps_are_still_replayed(caplog):
    config = tiny_config(model=str(tiny()), tensor_parallel_size=2, **WHOLE)
    with caplog.at_level("INFO"), running_group(config) as group:
        assert_like_transformers(config.model, TOKENS, group.run(TOKENS, 6, logprobs=2))
    assert "not replayed" not in caplog.text
