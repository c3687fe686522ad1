"""Log-probabilities: of given tokens, and of each row's likeliest."""

from typing import Self

import numpy as np
import torch
from torch import Tensor

from kvmesh.worker.distributed.collectives import Collectives
from kvmesh.worker.sampling.candidates import CandidateExchange
from kvmesh.worker.sampling.cutoff import Unranked
from kvmesh.worker.sampling.filters import FILTERS, Filter, TopK
from kvmesh.worker.sampling.rows import Part
from kvmesh.worker.sampling.sampler import MIN_TEMPERATURE, SequenceSampler


class AsSampled:
    """Logits after the edits, the temperature and the filters. Greedy rows have only the edits."""

    def __init__(self, part: Part, among_scored: list[int], collectives: Collectives) -> None:
        self._part, self._collectives, upload = part, collectives, part.shard.upload
        self._among_scored = upload(among_scored, np.int64)
        self._temperatures = upload([[s.temperature or 1.0] for s in part.samplers], np.float32)
        values = {kind: [_value(kind, each) for each in part.samplers] for kind in FILTERS}
        self._filters = {
            kind: upload(each, np.float32)[:, None]
            for kind, each in values.items()
            if any(value != kind.off for value in each)
        }

    @classmethod
    def among(cls, step: Part, scored: list[int], collectives: Collectives) -> Self | None:
        wanting = [n for n, place in enumerate(scored) if step.samplers[place].params.processed]
        places = [scored[n] for n in wanting]
        return cls(step.narrow(places), wanting, collectives) if wanting else None

    def copy(self, logits: Tensor) -> Tensor:
        return logits.index_select(0, self._part.place_index)

    def put(self, edited: Tensor, tokens: Tensor, scored: Tensor) -> None:
        """Into the scored rows. `tokens` are the whole step's. It is collective."""
        if self._filters:
            rows, ids = (
                Unranked(self._collectives, edited, self._temperatures),
                self._part.shard.ids,
            )
            for kind, values in self._filters.items():
                rows.drop(kind.cut(rows, values))
            # Rounding may put a sampled token just beyond this cut.
            columns = torch.arange(ids.start, ids.stop, device=edited.device)
            edited = torch.where(columns == self._part.of(tokens)[:, None], edited, rows.logits)
        scored.index_copy_(0, self._among_scored, edited / self._temperatures)


def _value(kind: type[Filter], sampler: SequenceSampler) -> float:
    params = sampler.params
    if kind is TopK and params.top_k == 1 and params.temperature >= MIN_TEMPERATURE:
        return 1  # which a sampler takes for greedy
    return sampler.filters[kind].value if kind in sampler.filters else kind.off


def score_rows(exchange: CandidateExchange, logits: Tensor, targets: Tensor, top: int) -> Tensor:
    """For float32 row i: the logprob of `targets[i]`, the `top` best tokens, and their logprobs.

    It is collective.
    """
    ids = exchange.shard.ids
    columns = targets.long()[:, None] - ids.start
    inside = columns.clamp(0, len(ids) - 1)
    own = logits.gather(1, inside).masked_fill_(inside != columns, -torch.inf)
    target_logits = exchange.one_each(own).amax(0)

    best = exchange.top(logits, max(top, 1), torch.ones_like(own))
    both = torch.cat([target_logits, best.logits[:, :top]], 1)
    logprobs = both - best.peaks - best.mass.log()
    return torch.cat([logprobs[:, :1], best.tokens[:, :top], logprobs[:, 1:]], 1)
