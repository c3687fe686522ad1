"""The samplers' state on the device, in tensors with a row for each running sequence.

The host writes a row when a sequence takes it. After that only the device moves it on.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from kvmesh.worker.sampling.filters import FILTERS
from kvmesh.worker.sampling.noise import STREAM_WORDS, stream
from kvmesh.worker.sampling.sampler import SequenceSampler
from kvmesh.worker.sampling.vocabulary import VocabShard


@dataclass(frozen=True, eq=False)
class Part:
    """Some of a step's samplers, with their indices on the device."""

    shard: VocabShard
    samplers: Sequence[SequenceSampler]
    places: Sequence[int]  # in the step's logits, ascending
    whole: bool

    @classmethod
    def of_step(cls, shard: VocabShard, samplers: Sequence[SequenceSampler]) -> "Part":
        return cls(shard, samplers, range(len(samplers)), True)

    def narrow(self, members: Sequence[int]) -> "Part":
        """Those of its samplers that have these ascending places within it."""
        if len(members) == len(self.samplers):
            return self
        samplers = [self.samplers[member] for member in members]
        return Part(self.shard, samplers, [self.places[member] for member in members], False)

    @cached_property
    def rows(self) -> list[int]:
        return [sampler.row for sampler in self.samplers]

    @cached_property
    def place_index(self) -> Tensor:
        return self.shard.upload(self.places, np.int64)

    @cached_property
    def row_index(self) -> Tensor:
        return self.shard.upload(self.rows, np.int64)

    @cached_property
    def ones(self) -> Tensor:
        return torch.ones_like(self.row_index)

    def of(self, by_place: Tensor) -> Tensor:
        """Its rows of a tensor that has one for each of the step's samplers; no copy for all."""
        return by_place if self.whole else by_place.index_select(0, self.place_index)

    def gather(self, by_row: Tensor) -> Tensor:
        """A copy of its rows of some state."""
        return by_row.index_select(0, self.row_index)


class RowState:
    """What every sampler has. An edit keeps its own state beside this."""

    def __init__(self, shard: VocabShard, count: int) -> None:
        self.count = count
        self._shard = shard
        device = shard.device
        self.last_tokens = torch.zeros(count, dtype=torch.int32, device=device)
        self.positions = torch.zeros(count, dtype=torch.int64, device=device)  # of the next token
        self.streams = torch.zeros((count, STREAM_WORDS), dtype=torch.int64, device=device)
        self.temperatures = torch.zeros((count, 1), dtype=torch.float32, device=device)
        self.filters = torch.zeros((count, len(FILTERS)), dtype=torch.float64, device=device)

    def take(self, part: Part) -> None:
        own, rows, upload = part.samplers, part.row_index, self._shard.upload
        latest = [(each.output or each.prompt)[-1] for each in own]
        positions = [len(each.prompt) + len(each.output) for each in own]
        streams = np.array([stream(each.params.seed, each.choice) for each in own], np.uint64)
        filters = [
            [each.filters[kind].value if kind in each.filters else kind.off for kind in FILTERS]
            for each in own
        ]
        self.last_tokens.index_copy_(0, rows, upload(latest, np.int32))
        self.positions.index_copy_(0, rows, upload(positions, np.int64))
        self.streams.index_copy_(0, rows, upload(streams.view(np.int64), np.int64))
        self.temperatures.index_copy_(0, rows, upload([[s.temperature] for s in own], np.float32))
        self.filters.index_copy_(0, rows, upload(filters, np.float64))

    @contextmanager
    def looking_ahead(self, part: Part, tokens: int) -> Iterator[None]:
        self.positions.index_add_(0, part.row_index, part.ones, alpha=tokens)
        yield
        self.positions.index_add_(0, part.row_index, part.ones, alpha=-tokens)

    def advance(self, part: Part, tokens: Tensor, counted: Tensor | None) -> None:
        """Move on past int32 `tokens`: all of them, or those for which `counted` is true."""
        if counted is not None:
            tokens = torch.where(counted, tokens, part.gather(self.last_tokens))
        self.last_tokens.index_copy_(0, part.row_index, tokens)
        self.positions.index_add_(
            0, part.row_index, part.ones if counted is None else counted.long()
        )
