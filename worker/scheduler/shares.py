"""How much of the work one step takes, so that a pipeline has a step for each of its stages."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from kvmesh.worker.scheduler.limits import Limits
from kvmesh.worker.scheduler.sequence import BatchSeq

# A step for prompts is at least this share of the largest. Smaller ones read the weights too often.
_SMALLEST = 1 / 4
_LOOKAHEAD = 64  # waiting sequences


class Share(NamedTuple):
    tokens: int
    decodes: int


def share_of(limits: Limits, running: Sequence[BatchSeq], waiting: Sequence[BatchSeq]) -> Share:
    if (stages := limits.stages) == 1:
        return Share(limits.step_tokens, limits.max_seqs)
    decodes = -(-sum(not seq.prefilling for seq in running) // stages)
    prompts = sum(seq.known - seq.scheduled for seq in running if seq.prefilling)
    prompts += sum(seq.known - seq.expected for seq in islice(waiting, _LOOKAHEAD))
    tokens = decodes + max(-(-prompts // stages), int(limits.step_tokens * _SMALLEST), 1)
    return Share(min(tokens, limits.step_tokens), decodes)
