"""Compares the fused kernels with torch's passes, on this device and this vocabulary.

It is not collective: one rank plays all, so that a fault cannot leave another waiting.
"""

from itertools import product

import torch

from kvmesh.cluster.cache.layout import split
from kvmesh.cluster.protocol.request import SamplingParams
from kvmesh.worker.distributed.collectives import SingleRank
from kvmesh.worker.sampling.candidates import CandidateExchange
from kvmesh.worker.sampling.choose import Chooser
from kvmesh.worker.sampling.fused import FusedChooser
from kvmesh.worker.sampling.fused_kernels import Scanned, pick, scan
from kvmesh.worker.sampling.interface import PolicyCounts
from kvmesh.worker.sampling.rows import Part, RowState
from kvmesh.worker.sampling.sampler import SequenceSampler
from kvmesh.worker.sampling.scan import Scan
from kvmesh.worker.sampling.vocabulary import VocabShard

_UNFILTERED = 2
_SAMPLERS = (
    SamplingParams(1, temperature=0),
    SamplingParams(1, temperature=1, seed=1),
    SamplingParams(1, temperature=1.5, top_p=0.3, seed=2),
    SamplingParams(1, temperature=2, top_k=20, top_p=0.5, seed=3),
    SamplingParams(1, temperature=2, min_p=0.3, seed=4),
)


@torch.inference_mode()
def compare_samples(
    vocab_size: int, ranks: int, dtype: torch.dtype, device: torch.device
) -> str | None:
    """What is wrong, if anything. Logits come in `dtype`, and in float32 after an edit."""
    shard, count = VocabShard(vocab_size, range(vocab_size), device), len(_SAMPLERS)
    samplers = [SequenceSampler(each, 0, [0], [], vocab_size, [], None) for each in _SAMPLERS]
    for row, sampler in enumerate(samplers):
        sampler.row = row
    step, state = Part.of_step(shard, samplers), RowState(shard, count)
    state.take(step)
    exchange = CandidateExchange(Scan(shard), SingleRank())
    plain, fused = (
        Chooser(exchange, state, PolicyCounts()).bind(step),
        FusedChooser(exchange, state),
    )
    generator, rows = torch.Generator().manual_seed(0), step.row_index
    wrong = torch.zeros((), dtype=torch.bool, device=device)
    for _, kind in product(range(2), dict.fromkeys((dtype, torch.float32))):
        logits = (2 * torch.randn(count, vocab_size, generator=generator)).to(kind).to(device)
        expected = plain(logits.to(torch.float32, copy=True), False)[:, 2]
        if ranks > 1:
            shares = [split(vocab_size, rank, ranks) for rank in range(ranks)]
            own = [logits[:, ids.start : ids.stop].contiguous() for ids in shares]
            scans = [
                scan(part, ids.start, len(shares[0]), rows, fused.samplers)
                for part, ids in zip(own, shares, strict=True)
            ]
            every = Scanned(torch.stack([each.stretches for each in scans]), scans[0].peaks)
            for part in (own[0], own[-1]):  # each width is compiled on its own
                picks = pick(part, rows, fused.samplers, every, False)
                wrong |= (picks[:, 2] != expected)[:_UNFILTERED].any()
        next_positions = state.positions + 1
        wrong |= (fused.bind(step)(logits, True)[:, 2] != expected).any()
        wrong |= ((state.last_tokens != expected) | (state.positions != next_positions)).any()
    return "it picks other tokens than torch's" if wrong.cpu() else None
