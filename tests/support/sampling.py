"""Samplers over sharded logits, with no model. Each rank is a thread; gloo joins them."""

from contextlib import ExitStack

import numpy as np
import pytest
from scipy import stats
from tokenizers import Tokenizer

from kvmesh.cluster.cache.layout import split
from kvmesh.worker.sampling.batch import ShardedSampler
from kvmesh.worker.sampling.scan import Scan
from kvmesh.worker.sampling.scan_cpu import CpuScan
from kvmesh.worker.sampling.vocabulary import VocabShard
from tests.support import models
from tests.support.checkpoints import tiny_checkpoint

ROWS = 256


class Fused(Scan):
    """Asks for the fused kernels, in Triton's interpreter."""


def started(batch, samplers):
    """`samplers`, each in a row of its own. The rows are not their places in a step."""
    batch.take_rows([(sampler, ROWS - 1 - place) for place, sampler in enumerate(samplers)])
    return samplers


def next_tokens(batch, logits, samplers):
    return [each.tokens[0] for each in batch.sample(logits, samplers).result()]


def on_ranks(size, vocab_size, folder, work, scan=CpuScan):
    """Run `work(batch_sampler, columns)` on every rank, check that they agree, and return that."""

    def run(collectives):
        ids = split(vocab_size, collectives.rank, size)
        batch = ShardedSampler(
            folder, scan(VocabShard(vocab_size, ids, models.CPU)), collectives, ROWS, scan is Fused
        )
        try:
            return work(batch, slice(ids.start, ids.stop))
        finally:
            batch.close()

    with ExitStack() as stack:
        if scan is Fused:
            stack.enter_context(pytest.importorskip("tests.support.gpu").interpreted())
        results = models.on_ranks(size, run)
    assert len({repr(result) for result in results}) == 1  # repr, since NaN equals nothing
    return results[0]


def sample_once(logits, params, folder, size=1, scan=CpuScan, prompt=(0,), output=()):
    """Row i of `logits` sampled under `params[i]`: the results and the policy counts."""

    def work(batch, columns):
        samplers = started(batch, [batch.new_sampler(each, 0, prompt, output) for each in params])
        batch.prepare(samplers)
        return batch.sample(logits[:, columns].clone(), samplers).result(), batch.counts

    return on_ranks(size, logits.shape[1], folder, work, scan)


def tokenizer_folder(folder, markers=()):
    """SmolLM2's tokenizer in `folder`, with `markers` added as Qwen adds its own."""
    tokenizer = Tokenizer.from_file(str(tiny_checkpoint() / "tokenizer.json"))
    tokenizer.add_tokens(list(markers))
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


def filtered_probabilities(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """The distribution that a sample should follow, stated plainly. Ties favour the lowest id."""
    weights = (logits.double() / temperature).softmax(0).numpy()
    kept = np.argsort(-weights, kind="stable")[: top_k or None]
    shares = weights[kept] / weights[kept].sum()
    in_nucleus = (shares.cumsum() - shares < top_p) | (top_p == 1)
    kept = kept[in_nucleus & (shares >= min_p * shares[0])]
    probabilities = np.zeros_like(weights)
    probabilities[kept] = weights[kept] / weights[kept].sum()
    return probabilities


def frequencies_fit(tokens, probabilities):
    """A chi-squared test at the 0.1% level, over up to 20 bins of tokens in order of likelihood."""
    counts = np.bincount(tokens, minlength=len(probabilities))
    if counts[probabilities == 0].any():
        return False
    order = np.argsort(-probabilities)[: np.count_nonzero(probabilities)]
    shares = probabilities[order]
    bins = np.unique((shares.cumsum() - shares) // 0.05, return_inverse=True)[1]
    observed, expected = np.bincount(bins, counts[order]), np.bincount(bins, shares) * len(tokens)
    return stats.chisquare(observed, expected).pvalue > 1e-3
