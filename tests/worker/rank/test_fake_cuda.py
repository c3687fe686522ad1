"""Every family, quantisation and layout starts and serves on a GPU of fake tensors.

No tensor is on the wrong device or of the wrong type, no step waits for the device, a stage's ranks
make the same collective calls, and a group that stops gives all its memory back.
"""

import json
import subprocess
import sys
from itertools import cycle, zip_longest
from pathlib import Path

import pytest

from tests.support.adapters import peft_adapter
from tests.support.checkpoints import FAMILIES, tiny_checkpoint
from tests.support.drafts import draft_for, with_draft_head
from tests.support.models import VOCAB
from tests.support.quantized import WRITERS, quantized_copy

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

USUAL = {
    "dtype": "bfloat16",
    "max_num_seqs": 2,
    "max_num_batched_tokens": 40,
    "max_model_len": 160,
    "block_size": 16,
    "kv_cache_tokens": 256,
    "host_cache": 0,
}
TWO, STAGES = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}
KV_TYPES = cycle(["auto", "int8", "fp8"])
# By name: a family, and its settings. Those in capitals stand for files.
TUNED = {
    **{
        f"{name} {writer}": (name, {"kv_cache_dtype": next(KV_TYPES), "WRITER": writer})
        for name, writer in zip_longest([name for name in FAMILIES if name != "gpt2"], WRITERS)
    },
    "gpt2": ("gpt2", {}),
    **{f"{name} on load": ("llama", {"quantization": name}) for name in ("int8", "int4", "fp8")},
    "float32": ("qwen3_next", {"dtype": "float32"}),
    "float16": ("deepseek_v3", {"dtype": "float16"}),
    "uneven ranks": ("minimax_m2", TWO),
    "a latent on two ranks": ("deepseek_v3", TWO | {"WRITER": "fp8-block", "host_cache": 2**20}),
    "whole experts": ("qwen3_moe", TWO | {"enable_expert_parallel": True, "WRITER": "awq"}),
    "stages": ("gemma3_text", STAGES),
    "stages of two ranks": ("qwen3_next", STAGES | TWO | {"HEAD": True}),
    "adapters": ("deepseek_v3", {"ADAPTER": True}),
    "ngram": ("llama", {"speculative_config": {"method": "ngram"}, "max_num_seqs": 4}),
    "a draft model": ("llama", {"DRAFT": True}),
    "a draft head": ("deepseek_v3", {"HEAD": True}),
    "lower tiers": ("qwen3_next", {"host_cache": 2**22, "DISK": True}),
    "a measured pool": ("llama", {"kv_cache_tokens": None, "gpu_memory_utilization": 0.03}),
}
PLAIN = {"kernels": "torch"}
OTHERS = {
    "eager": ("llama", {"enforce_eager": True}),
    "plain": ("gemma3_text", PLAIN | {"kv_cache_dtype": "fp8", "ADAPTER": True}),
    "plain experts": ("gpt_oss", PLAIN | TWO),
    "plain states": ("qwen3_next", PLAIN | {"HEAD": True}),
}
PLANTED = {
    "a read": "a read of the device in a step",
    "a wait": "pageable or awaited host memory in a step",
    "a host tensor": "Expected all tensors to be on the same device",
    "a narrow table": "_rotate_kernel's rope has torch.bfloat16",
}


def settings_of(family, given, folder):
    files = {name: given[name] for name in given if name.isupper()}
    settings = USUAL | {name: given[name] for name in given if name not in files}
    model = (with_draft_head if "HEAD" in files else tiny_checkpoint)(family, vocab_size=VOCAB)
    if files.get("WRITER"):
        model = quantized_copy(model, folder, files["WRITER"])[0]
    if "ADAPTER" in files:
        settings["lora_modules"] = [f"own={peft_adapter(model)}"]
    if "HEAD" in files:
        settings["speculative_config"] = {"method": "mtp", "num_speculative_tokens": 2}
    if "DRAFT" in files:
        settings["speculative_config"] = {"model": str(draft_for(family, vocab_size=VOCAB))}
    if "DISK" in files:
        settings["disk_cache"] = str(folder / "cache")
    return settings | {"model": str(model)}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    cases = (
        TUNED
        | OTHERS
        | {name: ("llama", {"plant": name, "enforce_eager": True}) for name in PLANTED}
    )
    asked = {
        name: settings_of(*case, tmp_path_factory.mktemp("case")) for name, case in cases.items()
    }
    done = subprocess.run(
        [sys.executable, "-m", "tests.worker.rank.on_fake_cuda"],
        input=json.dumps(asked),
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return dict(map(json.loads, done.stdout.splitlines()))


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("name", TUNED | OTHERS)
def test_nothing_is_misplaced_awaited_or_left(outcomes, name):
    outcome = outcomes[name]
    assert outcome["problems"] == []
    assert (outcome["left"], outcome["left_pinned"]) == (0, 0)


@pytest.mark.parametrize("name", TUNED)
def test_the_start_tries_every_kernel_that_steps_launch(outcomes, name):
    outcome = outcomes[name]
    assert outcome["kernels"] == "Triton kernels, with CUDA graphs for decode"
    assert outcome["replays"] > 0 and outcome["untried"] == []


def test_the_features_were_used(outcomes):
    assert outcomes["lower tiers"]["host_hits"] > 0 and outcomes["lower tiers"]["pinned"] > 0
    assert outcomes["stages"]["collectives"] > 0 and outcomes["uneven ranks"]["collectives"] > 0
    for name in ("ngram", "a draft model", "a draft head", "stages of two ranks"):
        assert outcomes[name]["drafts"] > 0, name
    assert "_shrink_kernel" in outcomes["adapters"]["launched"]
    assert (outcomes["eager"]["kernels"], outcomes["eager"]["replays"]) == (
        "Triton kernels, no graphs",
        0,
    )
    assert outcomes["plain"]["launched"] == {}


def test_a_group_stays_within_its_share_of_the_card(outcomes):
    outcome, share = outcomes["a measured pool"], 0.03 * 80 * 2**30
    assert 2**28 < outcome["peak"] < share - 2**31


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_caught(outcomes, name):
    assert any(PLANTED[name] in problem for problem in outcomes[name]["problems"])
