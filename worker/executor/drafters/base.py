"""Makes a step's drafts before the served model runs: a pass and a guess for each position.

The drafts stay on the device, and every rank makes the same ones.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from kvmesh.worker.cache.work import CatchUp
from kvmesh.worker.executor.batching import BatchBuilder
from kvmesh.worker.kernels.batch import Batch, Feeds
from kvmesh.worker.kernels.interface import Forward
from kvmesh.worker.models.interface import DraftModel
from kvmesh.worker.sampling.interface import BatchSampler, Sampler
from kvmesh.worker.scheduler.plan import DecodeInput, StepPlan


class Drafter(ABC):
    def __init__(self, model: DraftModel, builder: BatchBuilder, sampling: BatchSampler) -> None:
        self._model, self._builder, self._sampling = model, builder, sampling

    def catch_up(self, work: Sequence[CatchUp]) -> None:  # noqa: B027 (a head is never behind)
        """The first thing in a step."""

    def begin(self, plan: StepPlan) -> None:  # noqa: B027
        """The step's blocks and tables are in place."""

    def beside(self, forward: Forward) -> Forward:
        """The served model's pass, with whatever this has to do in each."""
        return forward

    def draft(self, inputs: Sequence[DecodeInput], samplers: Sequence[Sampler]) -> Tensor:
        """int32: the drafts of each input in turn."""
        # The longest first, so that those which go on are always the first few.
        order = sorted(range(len(inputs)), key=lambda place: -inputs[place].metadata.drafts)
        steps, own = [inputs[place] for place in order], [samplers[place] for place in order]
        going = [
            sum(step.metadata.drafts > ahead for step in steps)
            for ahead in range(steps[0].metadata.drafts)
        ]
        starts, ranks = [0, *accumulate(going)], {place: n for n, place in enumerate(order)}
        lengths = [step.kv_cache.length for step in steps]
        owners = [step.kv_cache.row for step in steps]
        positions, rows, places = self._builder.upload(
            [
                lengths,
                owners,
                [
                    start + ranks[place]
                    for place, step in enumerate(inputs)
                    for start in starts[: step.metadata.drafts]
                ],
            ]
        )
        hidden, drafts = self._first_pass(steps), list[Tensor]()
        for ahead, count in enumerate(going):
            if ahead:
                at = positions[:count] + ahead
                feeds = Feeds.of_decodes(owners[:count], [n + ahead for n in lengths[:count]])
                batch = self._builder.singles(drafts[-1][:count], at, rows[:count], feeds)
                hidden = self._next_pass(batch, hidden[:count])
            drafts.append(self._sampling.guess(self._model.logits(hidden), own[:count], ahead))
        return torch.cat(drafts).index_select(0, places)

    @abstractmethod
    def _first_pass(self, inputs: Sequence[DecodeInput]) -> Tensor:
        """The hidden state after each input's first token."""

    @abstractmethod
    def _next_pass(self, batch: Batch, previous: Tensor) -> Tensor:
        """And after a draft for each, which was guessed from `previous`."""
