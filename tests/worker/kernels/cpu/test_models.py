"""Whole models on the tuned kernels: their error, and decode steps replayed from a recording."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvmesh.cluster.config.model import DEFAULT_MODEL
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.model_files.checkpoint import fetch_metadata, fetch_weights
from kvmesh.worker.distributed.collectives import SingleRank
from tests.support.checkpoints import FAMILIES, reference_logprobs, tiny_checkpoint
from tests.support.cpu import ISAS, CpuKernels, load_on
from tests.support.models import VOCAB, Stepper, on_ranks, random_tokens

SEQUENCES = [random_tokens(46, seed) for seed in range(3)]
# Decodes of three sizes, each more than once, with prefills between them.
STEPS = [(30, 14, 0), (1, 1, 0), (1, 1, 0), (1, 1, 33), (1, 1, 1), (0, 1, 1), (0, 0, 1)]
STEPS += [(1, 1, 1), (5, 1, 0), (1, 0, 0), (1, 1, 1)]
REPLAYS = 5


def run_steps(folder, base, isa, same_host=True, after=lambda hidden: hidden):
    """This rank's logits for each sequence, and how many steps were replayed."""
    kernels = CpuKernels(torch.float32, 2, isa)
    model = load_on(kernels, folder, kernels.collectives(base, same_host))
    stepper = Stepper(model, SEQUENCES)
    forward = kernels.accelerate(
        lambda batch: after(model.forward(batch, stepper.stores)), tuple(stepper.tables), 4
    )
    logits = [[] for _ in SEQUENCES]
    with torch.inference_mode():
        for counts in STEPS:
            batch = stepper.batch(counts)
            parts = model.logits(forward(batch)).split(batch.query_starts.diff().tolist())
            for row, part in zip(batch.rows.tolist(), parts, strict=True):
                logits[row].append(part.clone())
    return [torch.cat(parts) for parts in logits], getattr(forward, "replays", 0)


def assert_matches_transformers(folder, logits_by_rank):
    for tokens, *shards in zip(SEQUENCES, *logits_by_rank, strict=True):
        actual = torch.cat(shards, 1).log_softmax(-1)
        expected = reference_logprobs(folder, tokens)[: len(actual)]
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_replayed_and_matches_transformers(family):
    folder = tiny_checkpoint(family, vocab_size=VOCAB)
    for ranks, isa in [(2, ISAS[0]), *((1, isa) for isa in ISAS)]:
        results = on_ranks(ranks, lambda base, isa=isa: run_steps(folder, base, isa))
        assert_matches_transformers(folder, [logits for logits, _ in results])
        assert [replays for _, replays in results] == [REPLAYS] * ranks


@pytest.mark.parametrize(
    "after",
    [lambda x: x * 1, lambda x: x.T.contiguous().T.contiguous()],
    ids=["arithmetic", "a-copy-that-looks-like-a-view"],
)
def test_a_forward_that_calls_torch_is_not_replayed(after):
    folder = tiny_checkpoint(vocab_size=VOCAB)
    logits, replays = run_steps(folder, SingleRank(), ISAS[0], after=after)
    assert_matches_transformers(folder, [logits])
    assert replays == 0


def test_ranks_on_different_hosts_are_not_replayed():
    folder = tiny_checkpoint(vocab_size=VOCAB)
    results = on_ranks(2, lambda base: run_steps(folder, base, ISAS[0], same_host=False))
    assert_matches_transformers(folder, [logits for logits, _ in results])
    assert [replays for _, replays in results] == [0, 0]


@pytest.mark.slow
def test_bfloat16_is_no_less_accurate_than_transformers_in_bfloat16():
    config = ServeConfig(model=DEFAULT_MODEL)
    folder = fetch_metadata(config)
    fetch_weights(config, folder, lambda _: None)
    text = (
        "A lighthouse keeper trims the lamp at dusk, writes the weather in a log, and climbs the "
        "stairs again at midnight to wind the clockwork that turns the lens. Ships know it by its"
    )
    tokens = AutoTokenizer.from_pretrained(folder).encode(text)

    def transformers_logprobs(dtype):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        with torch.inference_mode():
            return model(torch.tensor([tokens])).logits[0].float().log_softmax(-1)

    exact = transformers_logprobs(torch.float32)
    theirs = (transformers_logprobs(torch.bfloat16) - exact).abs()
    for isa in ISAS:
        stepper = Stepper(
            load_on(CpuKernels(torch.bfloat16, 2, isa), folder, SingleRank()), [tokens]
        )
        logits = [stepper.step([count])[0] for count in (len(tokens) - 4, 1, 1, 1, 1)]
        ours = (torch.cat(logits).log_softmax(-1) - exact).abs()
        print(f"{isa}: mean error {ours.mean():.4f}; transformers in bfloat16: {theirs.mean():.4f}")
        assert ours.mean() <= theirs.mean()
        assert ours.max() <= theirs.max()
