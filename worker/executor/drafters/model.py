"""A smaller model as the drafter. It runs only to draft, and to catch up as a block is sealed."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

import numpy as np
from torch import Tensor

from kvmesh.worker.cache.work import CatchUp, RecurrentStateHandle
from kvmesh.worker.executor.batching import BatchBuilder
from kvmesh.worker.executor.drafters.base import Drafter
from kvmesh.worker.kernels.batch import Batch
from kvmesh.worker.kernels.interface import Forward
from kvmesh.worker.models.interface import DraftModel
from kvmesh.worker.sampling.interface import BatchSampler
from kvmesh.worker.scheduler.limits import Limits
from kvmesh.worker.scheduler.plan import DecodeInput, KVCacheHandle, StepMetadata
from kvmesh.worker.transfer.tiers.device import DeviceStores


class ModelDrafter(Drafter):
    def __init__(
        self,
        model: DraftModel,
        builder: BatchBuilder,
        sampling: BatchSampler,
        stores: DeviceStores,
        limits: Limits,
        accelerate: Callable[[Forward], Forward],
    ) -> None:
        super().__init__(model, builder, sampling)
        self._limits = limits
        self._forward = accelerate(lambda batch: model.forward(batch, stores.lanes))

    def catch_up(self, work: Sequence[CatchUp]) -> None:
        self._take_in(
            [
                _chunk(each.row, each.start, np.frombuffer(each.tokens, "<u4").tolist(), each.state)
                for each in work
            ]
        )

    def _first_pass(self, inputs: Sequence[DecodeInput]) -> Tensor:
        # Those that drafted in the last step lack only what it accepted, and take that in here.
        lags = [step.metadata.unseen or [] for step in inputs]
        crowded = len(inputs) + sum(map(len, lags)) > self._limits.decode_rows
        runs, behind = [], []
        for step, unseen in zip(inputs, lags, strict=True):
            (row, end), state = _place(step), step.recurrent_state
            if crowded or len(unseen) > self._limits.drafts:
                behind.append(_chunk(row, end - len(unseen), unseen, state))
                unseen = []
            runs.append(_chunk(row, end - len(unseen), [*unseen, step.input_ids[0]], state))
        self._take_in(behind)
        self._builder.write((), runs)
        hidden = self._forward(self._builder.decodes(runs))
        self._builder.write((), inputs)
        if len(hidden) == len(runs):
            return hidden
        lasts = [end - 1 for end in accumulate(len(run.input_ids) for run in runs)]
        return hidden.index_select(0, *self._builder.upload([lasts]))

    def _next_pass(self, batch: Batch, previous: Tensor) -> Tensor:
        return self._forward(batch)

    def _take_in(self, chunks: Sequence[DecodeInput]) -> None:
        for some in _steps_of(chunks, self._limits.step_tokens):
            self._builder.write((), some)
            some.sort(key=lambda chunk: len(chunk.input_ids))
            self._forward(self._builder.batch(some, wanted=[]))


def _place(step: DecodeInput) -> tuple[int, int]:
    return step.kv_cache.row, step.kv_cache.length


def _chunk(
    row: int, start: int, tokens: list[int], state: RecurrentStateHandle | None
) -> DecodeInput:
    """Committed tokens, which move a state on in its own slot."""
    own = state and RecurrentStateHandle(state.slots)
    positions = [*range(start, start + len(tokens))]
    return DecodeInput("", tokens, KVCacheHandle(row, start), own, positions, StepMetadata(0), None)


def _steps_of(chunks: Sequence[DecodeInput], budget: int) -> Iterator[list[DecodeInput]]:
    """In their order, cut to steps of at most `budget` tokens that have each row once."""
    step: dict[int, DecodeInput] = {}
    left = budget
    for chunk in chunks:
        (row, start), tokens = _place(chunk), chunk.input_ids
        while tokens:
            if not left or row in step:
                yield [*step.values()]
                step, left = {}, budget
            step[row] = _chunk(row, start, tokens[:left], chunk.recurrent_state)
            taken = len(step[row].input_ids)
            start, tokens, left = start + taken, tokens[taken:], left - taken
    if step:
        yield [*step.values()]
