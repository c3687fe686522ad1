"""Every family's layers take PEFT's adapters, however ranks cut them."""

import pytest
import torch

from tests.support.adapters import peft_adapter, peft_logprobs
from tests.support.checkpoints import FAMILIES, reference_logprobs, tiny_checkpoint
from tests.support.models import VOCAB, Stepper, load, on_ranks, random_tokens
from tests.support.quantized import quantized_copy

SEQUENCES = [random_tokens(count, seed) for seed, count in enumerate((30, 21, 26))]


def mixed_logprobs(folder, adapters, ranks, kernels, **options):
    """Sequence i runs under adapters[i], all in one batch: a prompt, and then two decodes."""

    def work(collectives):
        model, _ = load(folder, collectives, kernels, enable_lora=True, max_loras=3, **options)
        bank, stepper = model.adapters.bank, Stepper(model, SEQUENCES)
        for row, adapter in enumerate(adapters):
            if adapter is not None:
                model.adapters.load(2 - row, adapter)
                bank.row_slots[row] = 2 - row
        parts = [[] for _ in SEQUENCES]
        for counts in ([len(each) - 2 for each in SEQUENCES], [1, 1, 1], [1, 1, 1]):
            batch = stepper.batch(counts)
            with bank.applied(batch.token_rows):
                logits = model.logits(model.forward(batch, stepper.stores)).float().clone()
            for row, part in enumerate(parts):
                part.append(logits[batch.token_rows == row])
        return [torch.cat(part) for part in parts]

    by_rank = on_ranks(ranks, work)
    return [torch.cat(shards, 1).log_softmax(-1) for shards in zip(*by_rank, strict=True)]


def assert_as_peft(base, adapters, found):
    for adapter, tokens, ours in zip(adapters, SEQUENCES, found, strict=True):
        plain = reference_logprobs(base, tokens)
        expected = peft_logprobs(base, adapter, tokens) if adapter else plain
        assert (ours - expected).abs().max() < 2e-3
        assert adapter is None or (expected - plain).abs().max() > 0.1


@pytest.mark.parametrize("family", [*FAMILIES, "gemma3", "qwen3_5"])
def test_each_linear_layer_is_adapted_as_in_peft(family):
    base = tiny_checkpoint(family, vocab_size=VOCAB)
    adapters = [peft_adapter(base), None, peft_adapter(base, seed=1, r=3)]
    assert_as_peft(base, adapters, mixed_logprobs(base, adapters, 2, "auto"))


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("ranks", [1, 3, 5])
def test_patterns_rslora_and_some_layers_on_any_number_of_ranks(ranks, kernels):
    base = tiny_checkpoint(vocab_size=VOCAB)
    patterned = peft_adapter(
        base,
        rank_pattern={"q_proj": 16, r"layers\.1\.mlp\.down_proj": 1, "proj": 9},
        alpha_pattern={"v_proj": 20, r"^model\.layers\.0\..*up_proj": 2},
        use_rslora=True,
    )
    partial = peft_adapter(base, target_modules=["v_proj", "up_proj"], layers_to_transform=[1])
    adapters = [patterned, partial, None]
    assert_as_peft(base, adapters, mixed_logprobs(base, adapters, ranks, kernels))


@pytest.mark.parametrize("writer", ["gptq-act-order", "ct-w8a8"])
def test_a_quantised_base(writer, tmp_path):
    stored, widened = quantized_copy(tiny_checkpoint(vocab_size=VOCAB), tmp_path, writer)
    adapters = [peft_adapter(tiny_checkpoint(vocab_size=VOCAB)), None, None]
    assert_as_peft(widened, adapters, mixed_logprobs(stored, adapters, 2, "auto", dtype="float32"))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_factors_far_outside_the_range_of_16_bits_keep_their_precision(dtype):
    base = tiny_checkpoint(vocab_size=VOCAB)
    usual, tiny = peft_adapter(base), peft_adapter(base, strength=0.3e-9, lora_alpha=8 * 10**9)
    first, second = (mixed_logprobs(base, [a], 1, "auto", dtype=dtype)[0] for a in (usual, tiny))
    assert (first - second).abs().max() < 0.1
    assert (second - peft_logprobs(base, tiny, SEQUENCES[0])).abs().mean() < 0.05
