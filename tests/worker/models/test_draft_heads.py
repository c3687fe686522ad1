"""MTP heads give the logits of transformers' MTP model, which loads the same files by itself."""

import functools
import json

import pytest
import torch

from tests.support.checkpoints import auto_class
from tests.support.drafts import HEADED, with_draft_head
from tests.support.models import VOCAB, Stepper, load, on_ranks, random_tokens

MTP = {"method": "mtp"}
TOKENS = random_tokens(40)


@functools.cache
def reference(folder):
    """The target's logits for `TOKENS`, and the head's."""
    from transformers.modeling_layers import MtpModel

    kind = json.loads((folder / "config.json").read_text())["model_type"]
    model = auto_class(kind).from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )
    text = model.config.get_text_config()
    text.num_mtp_layers, text.mtp_layer_types = 1, ["full_attention"]
    text.mtp_mlp_layer_types = ["sparse"]
    model._keys_to_ignore_on_load_unexpected = ["^mtp", rf"layers\.{text.num_hidden_layers}\."]
    ids = torch.tensor([TOKENS])
    with torch.no_grad():
        hidden = model.get_decoder()(ids, use_cache=False).last_hidden_state
        del model.get_decoder().layers[2:]  # it takes its kind of norm from the last layer
        head = MtpModel.from_pretrained(model)
        positions = torch.arange(len(TOKENS))[None]
        drafted = head.forward_layer(0, shifted(hidden[0])[None], positions, None, input_ids=ids)
        return model.lm_head(hidden[0]), model.lm_head(drafted[0])


def shifted(hidden):
    return torch.cat([torch.zeros_like(hidden[:1]), hidden[:-1]])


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
        torch.testing.assert_close(found, list(reference(folder)), atol=2e-4, rtol=0)
    agreement = (found[0].argmax(1) == found[1].argmax(1)).float().mean()
    assert 0.3 < agreement < 0.9  # which the tests of speculation rely on
