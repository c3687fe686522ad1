"""A draft model computes beside its target what it would alone, or is refused with the reason."""

import json
import re
from dataclasses import replace

import pytest
import torch
from tokenizers import Tokenizer, models

from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.errors import StartupError
from kvmesh.cluster.model_files.draft_files import pinned_draft
from kvmesh.cluster.model_files.watched import ModelFiles
from kvmesh.worker.distributed.axes import Axes
from kvmesh.worker.distributed.placement import RankPlacement
from kvmesh.worker.kernels.cpu.replay import Replayer
from kvmesh.worker.models import inspect_model
from kvmesh.worker.models.speculation import inspect_speculation
from kvmesh.worker.rank.assembly import _Assembler
from tests.support.checkpoints import tiny_checkpoint
from tests.support.drafts import draft_for, with_draft_head
from tests.support.hub import NEW, OLD, mock_hub
from tests.support.models import (
    CPU,
    VOCAB,
    Stepper,
    edited_copy,
    load,
    model_logprobs,
    on_ranks,
    random_tokens,
)
from tests.support.quantized import quantized_copy

TOKENS = random_tokens(40)


def tiny(family="llama", vocab_size=VOCAB, **fields):
    return tiny_checkpoint(family, vocab_size=vocab_size, **fields)


def both_logits(target, draft, ranks=1, tokens=TOKENS, **options):
    """The target's and the draft's, which take turns on a chunk and then on single tokens."""

    def work(collectives):
        model, _ = load(target, collectives, speculative_config={"model": str(draft)}, **options)
        stepper, found = Stepper(model, [tokens]), ([], [])
        for count in (len(tokens) - 2, 1, 1):
            batch = stepper.batch([count])
            for each, rows in zip((model, model.drafter), found, strict=True):
                rows.append(each.logits(each.forward(batch, stepper.stores)).clone())
        return [torch.cat(rows) for rows in found]

    return [torch.cat(shards, 1) for shards in zip(*on_ranks(ranks, work), strict=True)]


def assert_as_alone(logits, folder, tokens=TOKENS, **options):
    (alone,) = model_logprobs(folder, [tokens], **options)
    torch.testing.assert_close(logits.log_softmax(1), alone, atol=1e-4, rtol=0)


def with_tokens(folder, parent, count, fields=None, **renamed):
    copy = edited_copy(folder, parent, fields)
    words = {renamed.get(f"w{n}", f"w{n}"): n for n in range(count)}
    Tokenizer(models.WordLevel(words, "w0")).save(str(copy / "tokenizer.json"))
    return copy


def inspected(config):
    return inspect_speculation(config, inspect_model(config), "cpu")


@pytest.mark.parametrize(
    ("target", "draft"),
    [("qwen3_next", "gemma4_text"), ("gemma3_text", "deepseek_v3"), ("llama", "qwen3_5_text")],
)
def test_any_two_families_go_together(target, draft):
    for ranks, kernels in [(1, "auto"), (2, "torch")]:
        found = both_logits(tiny(target), tiny(draft), ranks, kernels=kernels)
        assert_as_alone(found[0], tiny(target))
        assert_as_alone(found[1], tiny(draft))


def test_its_lanes_and_layers_follow_the_targets_and_its_weights_are_in_the_fingerprint():
    def beside(draft):
        return load(tiny("qwen3_next"), speculative_config={"model": str(draft)})

    model, fingerprint = beside(tiny("gemma3_text"))
    assert [lane.layers for lane in model.lanes] == [(1,), (0, 2), (4,), (3, 5)]
    others = beside(draft_for("gemma3_text", vocab_size=VOCAB))[1], load(tiny("qwen3_next"))[1]
    assert len({fingerprint, *others}) == 3


def test_logits_that_differ_by_padding(tmp_path):
    narrow = with_tokens(tiny(), tmp_path / "narrow", VOCAB)
    wide = with_tokens(tiny(vocab_size=320), tmp_path / "wide", VOCAB)
    padded = both_logits(wide, narrow, 2, kernels="auto")[1]
    assert padded.shape[1] == 320 and (padded[:, VOCAB:] == -torch.inf).all()
    assert_as_alone(padded[:, :VOCAB], narrow)
    # The target may sample a token that the draft has no embedding for.
    assert both_logits(wide, narrow, tokens=[5, 310, 6], kernels="auto")[1][:, 0].isfinite().all()
    cut, whole = both_logits(narrow, wide, 2)[1], model_logprobs(wide, [TOKENS])[0]
    expected = whole[:, :VOCAB].log_softmax(1)
    torch.testing.assert_close(cut.log_softmax(1), expected, atol=1e-4, rtol=0)


def test_a_draft_with_a_shorter_context_is_itself_within_it_and_goes_on_beyond(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}
    stretchy = edited_copy(
        tiny(), tmp_path, {"max_position_embeddings": 16, "rope_parameters": rope}
    )
    for draft in (stretchy, tiny("gpt2", max_position_embeddings=16)):
        logits = both_logits(tiny(), draft, kernels="auto", max_model_len=500)[1]
        assert logits.isfinite().all()
        assert_as_alone(logits[:16], draft, TOKENS[:16])


def test_it_takes_the_targets_types_but_not_its_overrides(tmp_path):
    draft = edited_copy(tiny("qwen2"), tmp_path, {"dtype": "bfloat16"})
    options = {"quantization": "int8", "hf_overrides": {"num_hidden_layers": 1}}
    logits = both_logits(tiny(), draft, **options)[1]
    assert_as_alone(logits, draft, quantization="int8", dtype="float32")
    coded, plain = quantized_copy(tiny("qwen2"), tmp_path, "awq")
    assert_as_alone(both_logits(tiny(), coded, **options)[1], plain)


@pytest.mark.parametrize("method", ["mtp", "draft_model"])
def test_a_rank_tries_its_drafter_and_can_replay_it(method):
    folder = str(with_draft_head("qwen3_next", vocab_size=VOCAB))
    asked = {"method": method, "model": folder, "num_speculative_tokens": 2}
    config = ServeConfig(model=folder, speculative_config=asked, max_num_batched_tokens=16)
    placement = RankPlacement("g", 0, 1, "node", "127.0.0.1", "cpu", 1)
    assembler = _Assembler(config, ModelFiles(config), placement, CPU, Axes(), lambda _: None)
    parts = assembler.finish(1)
    assembler._trial_steps(
        parts.device_pool.costs, parts.limits
    ).largest()  # which only a GPU would run
    found = parts.speculation
    assert (found.method, found.most_tokens, found.first_lane) == (method, 2, 2)
    assert parts.limits.drafts == 2

    stepper, previous = Stepper(parts.model, [TOKENS]), torch.empty(1, 96)

    def eager(batch):
        return found.model.forward(batch, stepper.stores, previous if method == "mtp" else None)

    replayed = parts.kernels.accelerate(eager, tuple(stepper.tables), 1)
    for token in TOKENS[:3]:  # at position 0 a step can be repeated, even with a recurrent state
        stepper.done[0] = 0
        batch = replace(stepper.batch([1]), token_ids=torch.tensor([token], dtype=torch.int32))
        previous.normal_()
        assert torch.equal(replayed(batch).clone(), eager(batch))
    assert isinstance(replayed, Replayer) and replayed.replays == 2


def test_the_method_is_recognised():
    def method(folder, **asked):
        found = inspected(ServeConfig(model=str(folder), speculative_config=asked))
        return found and found.method

    headed = with_draft_head("glm4_moe", vocab_size=VOCAB)
    assert method(headed) == "ngram"
    assert method(headed, model=f"{headed}/") == "mtp"
    assert method(headed, model=tiny()) == method(tiny(), model=tiny()) == "draft_model"
    assert method(tiny(), model="/nowhere", num_speculative_tokens=0) is None


def test_a_draft_that_cannot_work_is_refused(tmp_path):
    target = with_tokens(tiny(), tmp_path / "target", VOCAB)

    def refused(draft, words, **options):
        config = ServeConfig(model=str(target), speculative_config={"model": draft}, **options)
        with pytest.raises(StartupError, match=f"^the draft model .*{re.escape(words)}"):
            inspected(config)

    refused(with_tokens(tiny(), tmp_path / "a", VOCAB, w7="x"), "7, which is 'x' and not 'w7'")
    refused(
        with_tokens(tiny(), tmp_path / "b", 299), "2 id(s) differ, such as 299, which is unused"
    )
    refused(tiny(vocab_size=320), "it has 320 tokens, not 301")
    refused(tiny("qwen3_next"), "can be from 1 to 3", tensor_parallel_size=4)
    refused("/nowhere", "is not a folder")
    short = with_tokens(tiny(), tmp_path / "c", VOCAB, {"vocab_size": 150})
    refused(short, "only 150 of 301 logits", tensor_parallel_size=2)
    attached = [{"architectures": ["LlamaForCausalLMEagle3"]}, {"medusa_num_heads": 5}]
    for n, fields in enumerate(attached):
        refused(edited_copy(tiny(), tmp_path / str(n), fields), "as EAGLE and Medusa do")
    first = edited_copy(tiny(), tmp_path / "d", {"num_hidden_layers": 1})
    refused(first.rename(tmp_path / "EAGLE-llama"), "as EAGLE and Medusa do")


def test_on_the_hub_a_refusal_downloads_no_weights_and_a_draft_has_its_own_commit(
    monkeypatch, tmp_path
):
    def files(folder):
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    headed = files(with_draft_head("qwen3_next", vocab_size=VOCAB))
    index = {"weight_map": {"mtp.fc.weight": "mtp.safetensors"}}
    sharded = {
        "config.json": headed["config.json"],
        "model.safetensors.index.json": json.dumps(index).encode(),
    }
    repos = {"bare": files(tiny("qwen3_next")), "headed": headed, "sharded": sharded}
    mtp = {"speculative_config": {"method": "mtp"}}
    with mock_hub(repos, monkeypatch, tmp_path) as hub:
        with pytest.raises(StartupError, match=r"no tensor mtp\.fc\.weight"):
            inspected(hub.config("bare", **mtp))
        assert inspected(hub.config("headed", **mtp)).head
        assert inspected(hub.config("sharded", **mtp)).head
        assert not list(tmp_path.rglob("*.safetensors"))

        config = hub.config("bare", revision="v1", speculative_config={"model": "test/headed"})
        assert inspected(config).draft.spec.folder.name == NEW
        agreed = pinned_draft(config, lambda name, _: {"draft-model": OLD}[name])
        assert inspected(agreed).draft.spec.folder.name == OLD
