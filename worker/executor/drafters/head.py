"""A checkpoint's multi-token prediction head as the drafter.

At each position it takes the token and the served model's hidden state from the position before.
Those states are not cached, so it follows every pass of the served model, and keeps the last few.
After a cache hit that has no pending logits the state before is unknown, and zeros stand in for it.
That can only make drafts worse.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor

from kvmesh.worker.executor.batching import BatchBuilder
from kvmesh.worker.executor.drafters.base import Drafter
from kvmesh.worker.kernels.batch import Batch, Feeds
from kvmesh.worker.kernels.interface import Forward
from kvmesh.worker.models.interface import DraftModel
from kvmesh.worker.sampling.interface import BatchSampler
from kvmesh.worker.scheduler.limits import Limits
from kvmesh.worker.scheduler.plan import DecodeInput, StepPlan
from kvmesh.worker.transfer.tiers.device import DeviceStores


class HeadDrafter(Drafter):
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
        self._stores, self._ring = stores, limits.ring
        kept = stores.hidden.rows
        # [rows, ring, hidden]: the state at position p is in column p % ring.
        self._recent = kept.new_zeros((limits.max_seqs, limits.ring, model.hidden_size))
        # A replayed pass reads its `previous` from a fixed address.
        self._previous = kept.new_zeros((limits.decode_rows, model.hidden_size))
        self._replayed = accelerate(
            lambda batch: model.forward(batch, stores.lanes, self._previous[: len(batch.positions)])
        )

    def begin(self, plan: StepPlan) -> None:
        if plan.started:  # or a row's last sequence would leave a trace in this one's blocks
            self._recent.index_fill_(0, self._stores.index([row for _, row in plan.started]), 0)
        for step in plan.inputs if plan.decodes < len(plan.inputs) else ():
            if slot := step.metadata.use_hidden:
                column = (step.kv_cache.length - 1) % self._ring
                self._recent[step.kv_cache.row, column] = self._stores.hidden.rows[slot]

    def beside(self, forward: Forward) -> Forward:
        def both(batch: Batch) -> Tensor:
            hidden = forward(batch if batch.outputs is None else replace(batch, outputs=None))
            self._follow(batch, hidden)
            return hidden if batch.outputs is None else hidden.index_select(0, batch.outputs)

        return both

    def _follow(self, batch: Batch, hidden: Tensor) -> None:
        """Also over drafts, whose entries were made from the head's own states until now."""
        singles, rows, columns = batch.decodes, batch.token_rows, batch.positions % self._ring
        self._recent[rows[:singles], columns[:singles]] = hidden[:singles]
        if batch.replayable:
            self._next_pass(batch, self._before(batch.rows, batch.positions))
            return
        firsts, lasts = batch.query_starts[:-1], batch.query_starts[singles + 1 :] - 1
        previous = hidden.roll(1, 0)
        previous[firsts] = self._before(batch.rows, batch.positions[firsts])
        self._recent[rows[lasts], columns[lasts]] = hidden[lasts]
        self._model.forward(replace(batch, outputs=firsts[:0]), self._stores.lanes, previous)

    def _before(self, rows: Tensor, positions: Tensor) -> Tensor:
        return self._recent[rows, (positions - 1) % self._ring]

    def _first_pass(self, inputs: Sequence[DecodeInput]) -> Tensor:
        lengths = [step.kv_cache.length for step in inputs]
        owners = [step.kv_cache.row for step in inputs]
        tokens = [step.input_ids[0] for step in inputs]
        ids, positions, rows = self._builder.upload([tokens, lengths, owners])
        batch = self._builder.singles(ids, positions, rows, Feeds.of_decodes(owners, lengths))
        return self._next_pass(batch, self._before(rows, positions))

    def _next_pass(self, batch: Batch, previous: Tensor) -> Tensor:
        self._previous[: len(previous)] = previous
        return self._replayed(batch)
