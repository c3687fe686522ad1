"""Whole quantised checkpoints: their logprobs on any ranks, their fingerprints, and refusals."""

import json

import pytest
import torch
from safetensors.torch import load_file

from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.errors import StartupError
from kvmesh.worker.kernels.quantized import Quantized
from kvmesh.worker.kernels.reference import TorchKernels
from kvmesh.worker.models import inspect_model
from kvmesh.worker.models.kv_scales import calibrated_for
from tests.support.checkpoints import reference_logprobs, tiny_checkpoint
from tests.support.models import VOCAB, edited_copy, load, model_logprobs, random_tokens
from tests.support.quantized import WRITERS, compressed, copies, gptq, quantized_copy

TOKENS = random_tokens(20)


def tiny(family="llama"):
    return tiny_checkpoint(family, vocab_size=VOCAB)


def assert_matches(quantized, plain):
    """The tiny models' widths are such that ranks cut groups, some at no multiple of 16."""
    expected = reference_logprobs(plain, TOKENS)
    for ranks, kernels in [(1, "auto"), (2, "auto"), (3, "torch")]:
        (actual,) = model_logprobs(quantized, [TOKENS], ranks, (17, 1), kernels=kernels)
        assert (actual - expected).abs().max() < 1e-3
    if "experts" in (quantized / "config.json").read_text():
        (actual,) = model_logprobs(
            quantized, [TOKENS], 3, (17, 1), kernels="auto", enable_expert_parallel=True
        )
        assert (actual - expected).abs().max() < 1e-3


@pytest.mark.parametrize(
    ("family", "writer"),
    [
        ("llama", "ct-w8a8"),
        ("qwen2", "awq"),
        ("mixtral", "ct-mxfp4"),
        ("qwen3_moe", "gptq-act-order"),
        ("deepseek_v3", "fp8-block"),
        ("deepseek_v2", "ct-w4a16-asym"),
        ("qwen3_next", "ct-nvfp4"),
    ],
)
def test_logprobs_are_those_of_the_same_numbers_in_transformers(tmp_path, family, writer, caplog):
    assert_matches(*quantized_copy(tiny(family), tmp_path, writer))
    assert "widened" not in caplog.text


def test_gpt_oss_as_it_is_published(tmp_path):
    folder = tiny_checkpoint("gpt_oss", vocab_size=VOCAB, intermediate_size=160)
    plain, tensors = load_file(folder / "model.safetensors"), {}
    for name, weight in plain.items():
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            tensors[name] = weight
            continue
        rows = weight.mT.shape[:2]
        written, numbers = WRITERS["ct-mxfp4"].write(weight.mT.flatten(0, 1))
        plain[name] = numbers.unflatten(0, rows).mT.contiguous()
        tensors[f"{name}_blocks"] = written["weight_packed"].view(*rows, -1, 16)
        tensors[f"{name}_scales"] = written["weight_scale"].view(*rows, -1)
    assert len(tensors) > len(plain)
    assert_matches(*copies(folder, tmp_path, {"quant_method": "mxfp4"}, tensors, plain))


def test_fused_layers_may_differ_and_embeddings_may_be_quantised(tmp_path):
    others = {"k_proj|0.mlp.up": None, "v_proj|1.mlp.gate": "ct-fp8-block", "embed": "ct-w8a16"}
    targets = {
        "ct-w4a16": "Linear",
        "ct-fp8-block": "re:.*(v_|1.mlp.gate)",
        "ct-w8a16": "Embedding",
    }
    groups = {
        writer: WRITERS[writer].config["config_groups"]["group_0"] | {"targets": [target]}
        for writer, target in targets.items()
    }
    config = compressed() | {"config_groups": groups, "ignore": ["re:.*(k_proj|0.mlp.up)"]}
    assert_matches(*quantized_copy(tiny(), tmp_path, "ct-w4a16", others, config))


def test_weights_reach_the_kernels_quantised(tmp_path, monkeypatch):
    packed, pack = [], TorchKernels.pack

    def noted(self, weight, *rest):
        packed.append(pack(self, weight, *rest))
        return packed[-1]

    monkeypatch.setattr(TorchKernels, "pack", noted)
    load(quantized_copy(tiny("qwen3_moe"), tmp_path, "awq")[0])
    plain = {each.weight.shape[0] for each in packed if not isinstance(each.weight, Quantized)}
    assert plain == {VOCAB, 8} and len(packed) == 2 + 2 * 5  # the vocabulary, and the routers


def test_the_fingerprint_follows_the_quantisation(tmp_path):
    folder, plain = quantized_copy(tiny(), tmp_path, "gptq-v2")
    other = edited_copy(folder, tmp_path / "other", {"quantization_config": gptq()})
    assert len({load(each)[1] for each in (folder, other, plain)}) == 3


def test_modelopts_own_file_counts_only_for_quantised_weights(tmp_path):
    def beside(folder, algorithm):
        content = {"quantization": {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8"}}
        (folder / "hf_quant_config.json").write_text(json.dumps(content))
        return folder

    folder, plain = quantized_copy(tiny(), tmp_path, "modelopt-nvfp4")
    folder = edited_copy(folder, tmp_path, without=["quantization_config"])
    (actual,) = model_logprobs(beside(folder, "NVFP4"), [TOKENS])
    assert (actual - reference_logprobs(plain, TOKENS)).abs().max() < 1e-3
    assert load(folder)[1] != load(beside(folder, "W4A16_NVFP4"))[1]
    assert load(plain)[1] == load(beside(plain, None))[1] == load(beside(plain, "NVFP4"))[1]


def test_kv_scales_for_another_type_are_not_used():
    assert calibrated_for({"kv_cache_quant_algo": "FP8"}) == "fp8"
    assert calibrated_for({"kv_cache_scheme": "NVFP4"}) is None


ROUNDED = {"quant_method": "auto-round", "bits": 4, "packing_format": "auto_round:auto_gptq"}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method is 'bitsandbytes'; supported: auto-round"),
        ({"group_size": 64, "bits": 4}, "quant_method is missing"),
        ("fp8", "quant_method is missing"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt is 'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [128, 0]}, "weight_block_size.1 is 0"),
        ({"quant_method": "awq", "version": "gemv"}, "version is 'gemv'"),
        (gptq(3), "bits is 3"),
        (gptq(checkpoint_format="marlin"), "checkpoint_format is 'marlin'"),
        (gptq(dynamic={"+:.*": {"bits": 2}}), "bits is 2"),
        (gptq(dynamic={"-:(": {}}), r"'\(' is not a regular expression"),
        (compressed(num_bits=3), "group_0.weights.num_bits is 3"),
        (compressed(strategy="group"), "the strategy group needs a size"),
        (compressed(num_bits=4, type="float", group_size=128), "must be NVFP4 or MXFP4"),
        (compressed() | {"format": "marlin-24"}, "format is 'marlin-24'"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (compressed() | {"ignore": ["re:*"]}, "not a regular expression"),
        ({"quant_algo": "W4A8_AWQ"}, "quant_algo is 'W4A8_AWQ'"),
        (ROUNDED | {"packing_format": "mlx"}, "packing_format 'mlx'"),
        (ROUNDED | {"extra_config": {"lm_head": {"bits": 2}}}, "bits is 2"),
        (ROUNDED | {"rotation_config": {"type": "hadamard"}}, "rotation_config"),
    ],
)
def test_an_unknown_scheme_is_refused_before_the_weights(tmp_path, config, cause):
    fields = json.loads((tiny() / "config.json").read_text()) | {"quantization_config": config}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    with pytest.raises(
        StartupError, match=f"quantisation .* is not supported: .*{cause}"
    ) as caught:
        inspect_model(ServeConfig(model=str(tmp_path)))
    assert "\n" not in str(caught.value)


def test_sixteen_bits_stay_near(tmp_path):
    folder, plain = quantized_copy(tiny(), tmp_path, "gptq")
    expected = reference_logprobs(plain, TOKENS)
    for dtype in (torch.bfloat16, torch.float16):
        (actual,) = model_logprobs(folder, [TOKENS], dtype=str(dtype).removeprefix("torch."))
        assert (actual - expected).abs().mean() < 0.05
