"""`kvmesh check` says what a start would find, without the weights."""

import json
import shutil
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from kvmesh.check.footprint import Outline, _held_bytes
from kvmesh.cli.commands import build_cli
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.errors import StartupError
from kvmesh.cluster.model_files.headers import read_headers
from kvmesh.cluster.model_files.watched import ModelFiles
from kvmesh.worker.distributed.axes import Axes
from kvmesh.worker.distributed.collectives import SingleRank
from kvmesh.worker.distributed.placement import RankPlacement
from kvmesh.worker.distributed.topology import Topology
from kvmesh.worker.kernels.reference import TorchKernels
from kvmesh.worker.models import inspect_model, load_model
from kvmesh.worker.models.stages import cuts_of
from kvmesh.worker.rank.assembly import assemble
from kvmesh.worker.rank.trial_steps import TrialSteps
from tests.support.checkpoints import tiny_checkpoint
from tests.support.drafts import with_draft_head
from tests.support.hub import mock_hub
from tests.support.toy_text import TOOL_TEMPLATES, write_text_files

CLI, CPU, FREE = build_cli(), torch.device("cpu"), 2**26
PAIRS = ["sliding_attention", "full_attention"] * 3


def run(*words):
    return CliRunner().invoke(CLI, ["check", *map(str, words)], catch_exceptions=False)


def check(*words):
    result = run(*words, "--json")
    verdict = json.loads(result.stdout)
    assert result.exit_code == (0 if verdict["fits"] else 1)
    assert (verdict["reason"] is None) == verdict["fits"]
    return verdict


def small(family="llama", **fields):
    return tiny_checkpoint(family, vocab_size=320, **fields)


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(small(num_hidden_layers=5), tmp_path / "model")


def rewrite(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "fields", "settings"),
    [
        ("llama", {"num_hidden_layers": 5}, {"quantization": "int4", "kv_cache_dtype": "fp8"}),
        ("deepseek_v3", {"num_hidden_layers": 4}, {"dtype": "bfloat16", "max_model_len": 500}),
        ("gpt_oss", {}, {"kv_cache_dtype": "int8", "kv_cache_tokens": 1000}),
        ("qwen3_next", {}, {"load_format": "dummy"}),
        (
            "gemma4_text",
            {"num_hidden_layers": 6, "layer_types": PAIRS, "num_kv_shared_layers": 4},
            {},
        ),
    ],
)
def test_it_foretells_the_weights_and_the_pool_of_a_real_rank(family, fields, settings):
    assert_foretold(small(family, **fields), settings)


def test_it_counts_the_weights_and_the_cache_of_a_drafter():
    head = {"speculative_config": '{"method": "mtp"}', "quantization": "int8"}
    assert_foretold(with_draft_head("deepseek_v3", vocab_size=320), head)
    draft = small("qwen3_next", max_position_embeddings=100)
    assert_foretold(small(), {"speculative_config": json.dumps({"model": str(draft)})})
    draft = small(num_hidden_layers=5)
    assert_foretold(small(), {"speculative_config": json.dumps({"model": str(draft)})})


def test_it_refuses_a_drafter_as_a_start_would(copy):
    assert "no MTP head" in check(copy, "--speculative-config", '{"method": "mtp"}')["reason"]
    flags = small(), "--speculative-config", json.dumps({"model": str(small("qwen3_next"))})
    verdict = check(*flags, "--gpu-size=1GB")
    assert verdict["speculation"] == "draft_model"
    assert [each["tensor_parallel_size"] for each in verdict["layouts"]] == [1, 2]  # not 4
    rewrite(copy, lambda tensors: tensors.pop(LAST))
    reason = check(*flags[:2], json.dumps({"model": str(copy)}))["reason"]
    assert "the draft model" in reason and "lacks the tensor" in reason


def assert_foretold(folder, settings):
    config = ServeConfig(model=str(folder), device="cpu", kernels="torch", **settings)
    placement = RankPlacement("g", 0, 1, "node", "127.0.0.1", "cpu", 1)
    with mock.patch("kvmesh.worker.rank.memory.free_host_bytes") as free:
        free.return_value = FREE
        flags = [f"--{name}={value}" for name, value in settings.items()]
        told = check(folder, "--device=cpu", *flags)["layouts"][0]
        free.return_value = FREE - told["weight_bytes"]
        with mock.patch.object(TrialSteps, "warm_up"):  # a model may keep a step's activations
            real = assemble(config, ModelFiles(config), placement, CPU, 1, Axes(), lambda *_: None)
    assert told["weight_bytes"] == _held_bytes(real.model)
    assert told["cache_bytes"] == real.pool_bytes
    assert told["cache_tokens"] == real.device_pool.blocks * config.block_size
    assert told["max_model_len"] == real.limits.max_model_len


def test_it_foretells_the_heaviest_stage():
    config = ServeConfig(model=str(small()), pipeline_parallel_size=2)
    spec = inspect_model(config)
    cuts, kernels, held = cuts_of(spec.family, 2), TorchKernels(CPU, spec.dtype), []
    for stage in range(2):
        topology = Topology(
            spec.family.num_hidden_layers, pipeline=SimpleNamespace(rank=stage, size=2), cuts=cuts
        )
        held.append(_held_bytes(load_model(config, spec, kernels, topology, lambda *_: None)[0]))
    whole, staged = (
        check(small(), "--gpu-size=1GB", f"--pipeline-parallel-size={n}")["layouts"][0]
        for n in (1, 2)
    )
    assert staged["weight_bytes"] == max(held) < 0.7 * whole["weight_bytes"]
    assert staged["cache_tokens"] > 1.5 * whole["cache_tokens"]


def test_it_foretells_a_shard_of_a_checkpoint_that_is_quantised_in_some_layers(copy):
    def quantise(tensors):
        for name in [name for name in tensors if "mlp" in name and ".1." not in name]:
            tensors[name] = tensors[name].to(torch.float8_e4m3fn)
            tensors[f"{name}_scale"] = torch.ones(())

    rewrite(copy, quantise)
    overrides = {"quantization_config": {"quant_method": "fp8"}}
    config = ServeConfig(model=str(copy), tensor_parallel_size=2, hf_overrides=overrides)
    spec, ranks = inspect_model(config), SingleRank()
    ranks.size = 2
    kernels = TorchKernels(CPU, spec.dtype)
    model, _ = load_model(config, spec, kernels, Topology(5, ranks), lambda *_: None)
    told = Outline(spec, read_headers(config, copy)).footprint(config)
    assert (told.weights, told.lanes) == (_held_bytes(model), model.lanes)


@pytest.mark.parametrize(
    ("family", "key", "fields"),
    [
        ("qwen3_moe", "num_experts_per_tok", {}),
        ("gemma4_text", "top_k_experts", {"vocab_size_per_layer_input": 1000}),
    ],
)
def test_a_step_needs_more_memory_where_a_token_has_more_experts(family, key, fields):
    folder = tiny_checkpoint(family, vocab_size=1000, intermediate_size=32, **fields)

    def token_bytes(chosen):
        config = ServeConfig(model=str(folder), hf_overrides={key: chosen})
        return Outline(inspect_model(config), None).footprint(config).token_bytes

    assert token_bytes(4) > token_bytes(3)


def test_the_bytes_of_a_model_are_those_of_its_tensors(copy):
    stored = sum(each.nbytes for each in load_file(copy / "model.safetensors").values())
    rope = 2048 * 16 * 4
    assert check(copy)["layouts"][0]["weight_bytes"] == stored + rope


def test_it_finds_the_gpus_that_a_model_fits(copy):
    flags = copy, "--max-num-seqs=1", "--max-num-batched-tokens=16", "--gpu-size"
    verdict = check(*flags, "1850KiB")
    assert verdict["supported"] and "a rank's weights take" in verdict["reason"]
    fitting = {each["tensor_parallel_size"]: each["fits"] for each in verdict["layouts"]}
    assert fitting == {1: False, 2: True, 4: True}  # it has six heads
    wide, narrow = (
        check(*flags, "64MiB", "--kv-cache-dtype", kind)["layouts"][0] for kind in ("auto", "fp8")
    )
    assert narrow["cache_tokens"] > 2.5 * wide["cache_tokens"]
    assert 0.7 < (wide["weight_bytes"] + wide["cache_bytes"]) / 2**26 <= 0.9 - 0.15
    assert "--kv-cache-tokens" in check(*flags, "64MiB", "--kv-cache-tokens=1M")["reason"]
    assert "from 1 to 6" in check(*flags, "64MiB", "-tp", 7)["reason"]
    text = run(*flags, "1850KiB", "-tp", 3).output
    assert "does not fit" in text and text.endswith("It fits with --tensor-parallel-size 3.\n")


LAST = "model.layers.4.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda tensors: tensors.pop(LAST), "lacks the tensor layers.4.mlp.up_proj.weight"),
        (lambda tensors: tensors.update({LAST: torch.zeros(3, 3)}), LAST),
        (lambda tensors: tensors.update({LAST + "s": torch.zeros(3)}), LAST + "s"),
        (lambda tensors: tensors.update({LAST: tensors[LAST].char()}), "quantization_config"),
    ],
)
def test_a_fault_in_any_layer_is_the_reason(copy, change, named):
    rewrite(copy, change)
    verdict = check(copy)
    assert not verdict["supported"] and named in verdict["reason"]


def test_so_is_a_fault_in_the_other_files_or_the_flags(copy):
    write_text_files(copy, template=TOOL_TEMPLATES["Glm45"] + "{# <think> #}")
    assert check(copy)["chat"] == {"tool_call_parser": "glm45", "reasoning": True}
    assert "--tool-call-parser" in check(copy, "--tool-call-parser=odd")["reason"]
    result = run(copy, "--hf-overrides.model_type", "bert")
    assert result.exit_code == 1 and "unsupported architecture 'bert'" in result.output
    for flags in (["--gpu-size=80"], ["--gpu-size=big"], ["--gpu-size=8GB", "--device=cpu"]):
        with pytest.raises(StartupError, match="--gpu-size"):
            run(copy, *flags)
    weights = copy / "model.safetensors"
    for content, fault in (
        (weights.read_bytes()[:-1], "header says"),
        (b"version 1\n", "no header"),
    ):
        weights.write_bytes(content)
        assert fault in check(copy)["reason"]


@pytest.mark.parametrize("mirror", [None, 404])
def test_a_hub_models_weights_are_not_downloaded(monkeypatch, tmp_path, copy, mirror):
    tensors = load_file(copy / "model.safetensors")
    places = {name: f"{int('mlp' in name)}.safetensors" for name in tensors}
    (copy / "model.safetensors").unlink()
    for file, note in (("0.safetensors", ""), ("1.safetensors", "a long header " * 6000)):
        own = {name: tensors[name] for name in tensors if places[name] == file}
        save_file(own, copy / file, {"note": note})
    (copy / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    files = {path.name: path.read_bytes() for path in copy.iterdir()}
    with mock_hub({"model": files}, monkeypatch, tmp_path / "cache") as hub:
        hub.mirror = mirror
        verdict = check("test/model", "--download-dir", tmp_path / "cache", "--gpu-size=1GB")
    assert verdict["fits"] and verdict["layouts"] == check(copy, "--gpu-size=1GB")["layouts"]
    assert hub.sent < sum(map(len, files.values())) / 8
    assert not list((tmp_path / "cache").rglob("*.safetensors"))
