"""MTP heads give the logits of transformers' MTP model, which loads the same files by itself."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvmesh.check.footprint import _held_bytes
from kvmesh.cluster.errors import StartupError
from tests.support.checkpoints import tiny_checkpoint
from tests.support.drafts import HEADED, head_reference, shifted, with_draft_head
from tests.support.models import VOCAB, Stepper, edited_copy, load, on_ranks, random_tokens
from tests.support.quantized import quantized_copy

MTP = {"method": "mtp"}
TOKENS = random_tokens(40)


def head_logits(folder, ranks=1, **options):
    """The target's logits for `TOKENS`, and the head's: from a chunk, then token by token."""

    def work(collectives):
        model, _ = load(folder, collectives, speculative_config=MTP, **options)
        stepper, states, own, drafted = Stepper(model, [TOKENS]), [], [], []
        for count in (len(TOKENS) - 3, 1, 1, 1):
            batch = stepper.batch([count])
            states.append(model.forward(batch, stepper.stores).clone())
            previous = shifted(torch.cat(states))[-count:]
            hidden = model.drafter.forward(batch, stepper.stores, previous).clone()
            own.append(model.logits(states[-1]).clone())
            drafted.append(model.drafter.logits(hidden).clone())
        return torch.cat(own), torch.cat(drafted)

    return [torch.cat(shards, 1) for shards in zip(*on_ranks(ranks, work), strict=True)]


@pytest.mark.parametrize("family", [*HEADED, "glm4_moe_lite", "qwen3_5", "qwen3_5_moe_text"])
def test_a_head_equals_transformers(family):
    folder = with_draft_head(family, vocab_size=VOCAB)
    for ranks, kernels in [(1, "auto"), (2, "torch")]:
        found = head_logits(folder, ranks, kernels=kernels)
        torch.testing.assert_close(
            found, list(head_reference(folder, tuple(TOKENS))), atol=2e-4, rtol=0
        )
    agreement = (found[0].argmax(1) == found[1].argmax(1)).float().mean()
    assert 0.3 < agreement < 0.9  # which the tests of speculation rely on


def test_a_head_has_whole_experts_too():
    folder = with_draft_head("deepseek_v3", vocab_size=VOCAB)
    found = head_logits(folder, 3, kernels="auto", enable_expert_parallel=True)
    expected = list(head_reference(folder, tuple(TOKENS)))
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


def changed(folder, parent, change, fields=None):
    copy = edited_copy(folder, parent, fields)
    tensors = {name: each.clone() for name, each in load_file(copy / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, copy / "model.safetensors")
    return copy


def test_the_heads_tables_are_held_once_unless_they_differ(tmp_path):
    def held(folder):
        return _held_bytes(load(folder, speculative_config=MTP)[0])

    folder = with_draft_head("glm4_moe", vocab_size=VOCAB)
    names = [f"model.layers.2.{name}.weight" for name in ("embed_tokens", "shared_head.head")]
    without = changed(folder, tmp_path / "a", lambda tensors: [*map(tensors.pop, names)])
    assert held(without) == held(folder)

    def swap_and_double(tensors):
        tensors[names[0]][[TOKENS[-1], 0]] = tensors[names[0]][[0, TOKENS[-1]]]
        tensors[names[1]][-1] *= 2  # which only the second rank sees

    own = changed(folder, tmp_path / "b", swap_and_double)
    assert held(own) == held(folder) + 2 * VOCAB * 96 * 4
    (target, usual), (same, found) = head_logits(folder, 2), head_logits(own, 2)
    usual[:, -1] *= 2
    torch.testing.assert_close((same, found[:-1]), (target, usual[:-1]))
    assert not torch.allclose(found[-1], usual[-1], atol=0.1)


@pytest.mark.parametrize(
    ("family", "writer", "others"),
    [("deepseek_v3", "fp8-block", {}), ("qwen3_next", "awq", {"^mtp|in_proj_ba": None})],
    ids=["a quantised head", "a head left in 16 bits"],
)
def test_a_quantised_checkpoint(tmp_path, family, writer, others):
    source = with_draft_head(family, vocab_size=VOCAB, **({"v_head_dim": 16} if not others else {}))
    coded, plain = quantized_copy(source, tmp_path, writer, others)
    torch.testing.assert_close(head_logits(coded, 2), head_logits(plain), atol=1e-3, rtol=0)


def test_a_head_is_quantised_on_load_and_can_be_random():
    folder = with_draft_head("deepseek_v3", vocab_size=VOCAB)
    exact, rounded = head_logits(folder)[1], head_logits(folder, quantization="int8")[1]
    assert 0 < (rounded - exact).norm() < 0.05 * exact.norm()
    bare = tiny_checkpoint("qwen3_next", vocab_size=VOCAB)
    one, two = (head_logits(bare, ranks, load_format="dummy") for ranks in (1, 2))
    torch.testing.assert_close(one, two, atol=1e-4, rtol=0)


def test_only_a_head_that_is_used_changes_the_fingerprint_and_the_lanes():
    folder = with_draft_head("qwen3_5_text", vocab_size=VOCAB)
    (plain, usual), (drafted, other) = load(folder), load(folder, speculative_config=MTP)
    assert other != usual == load(folder, speculative_config={"method": "suffix"})[1]
    assert [lane.layers for lane in drafted.lanes] == [(1,), (0, 2), (3,)]
    assert drafted.lanes[: drafted.first_lane] == plain.lanes
    assert load(folder, speculative_config={"model": str(folder)})[1] == other


def test_a_missing_or_broken_head_is_refused(tmp_path):
    def refused(folder, words, **options):
        with pytest.raises(StartupError, match=re.escape(words)):
            load(folder, **{"speculative_config": MTP} | options)

    llama, bare = (tiny_checkpoint(each, vocab_size=VOCAB) for each in ("llama", "glm4_moe"))
    refused(llama, "has no MTP head: only those of DeepSeek V3")
    announced = edited_copy(bare, tmp_path / "a", {"num_nextn_predict_layers": 1})
    refused(announced, "has num_nextn_predict_layers, but its files have no tensor layers.2.eh_")
    denied = edited_copy(bare, tmp_path / "b", {"num_nextn_predict_layers": 0}, ["num_mtp_layers"])
    refused(denied, "its num_nextn_predict_layers is 0", load_format="dummy")
    folder = with_draft_head("qwen3_next", vocab_size=VOCAB)
    refused(folder, "not with", speculative_config=MTP | {"model": str(llama)})
    broken = changed(folder, tmp_path / "c", lambda tensors: tensors.pop("mtp.norm.weight"))
    refused(broken, "lacks the tensor mtp.norm.weight")
    stray = {"mtp.layers.0.extra.weight": torch.ones(1), "mtp.layers.1.a.weight": torch.ones(1)}
    refused(changed(folder, tmp_path / "d", lambda tensors: tensors.update(stray)), "has 1 tensor")
