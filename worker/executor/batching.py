"""Turns a step's inputs into the tensors that the kernels take, with one copy to the device."""

from collections.abc import Sequence
from itertools import accumulate, chain
from operator import sub

import numpy as np
import torch
from torch import Tensor

from kvmesh.cluster.cache.layout import Lane, LaneKind
from kvmesh.worker.cache.work import RecurrentStateHandle, TableWrite
from kvmesh.worker.kernels.batch import Batch, Feeds
from kvmesh.worker.scheduler.limits import Limits
from kvmesh.worker.scheduler.plan import DRAFTED, IN_FLIGHT, DecodeInput
from kvmesh.worker.uploads import upload


class BatchBuilder:
    """Owns the block tables, which live on the device and change only where the plan says.

    `last_tokens` are by row, and stand in for `IN_FLIGHT`. `drafted` are in the order of the
    `DRAFTED` ids that they stand in for. Both are int32, on the device.
    """

    def __init__(
        self, lanes: Sequence[Lane], limits: Limits, blocks: int, device: torch.device
    ) -> None:
        self.scratch_row = rows = limits.max_seqs
        self.device = device
        widths = [blocks if rule.kind is LaneKind.PAGED else limits.ring for rule in lanes]
        sizes = [(rows + 1) * width for width in widths]
        self._widths = widths
        self._recurrent = any(rule.kind is LaneKind.STATE for rule in lanes)
        self._settled: dict[int, RecurrentStateHandle | None] = {}  # rows whose rings have one slot
        most = max(limits.step_tokens, rows)
        self._starts = torch.arange(most + 1, dtype=torch.int32, device=device)
        self._offsets = [0, *accumulate(sizes)]
        self._cells = torch.zeros(sum(sizes), dtype=torch.int32, device=device)
        self.tables = tuple(part.view(rows + 1, -1) for part in self._cells.split(sizes))

    def write(self, writes: Sequence[TableWrite], inputs: Sequence[DecodeInput]) -> None:
        cells: list[int] = []
        slots: list[int] = []
        for write in chain(writes, *map(self._rings, inputs if self._recurrent else ())):
            first = self._offsets[write.lane] + write.row * self._widths[write.lane] + write.column
            cells += range(first, first + len(write.slots))
            slots += write.slots
        if cells:
            where, what = self.upload([cells, slots])
            self._cells[where.long()] = what

    def _rings(self, step: DecodeInput) -> list[TableWrite]:
        """Each column is the sequence's own slot, but for those of its drafts' positions."""
        state, row = step.recurrent_state, step.kv_cache.row
        if state is None or state == self._settled.get(row):
            return []
        self._settled[row] = None if state.spares else state
        writes = []
        for lane, slot in state.slots:
            ring = [slot] * self._widths[lane]
            for position, spare in enumerate(state.spares.get(lane, ()), step.kv_cache.length + 1):
                ring[position % len(ring)] = spare
            writes.append(TableWrite(lane, row, 0, ring))
        return writes

    def decodes(
        self,
        inputs: Sequence[DecodeInput],
        last_tokens: Tensor | None = None,
        drafted: Tensor | None = None,
    ) -> Batch:
        """A batch that can be replayed: an input of several tokens becomes a run."""
        tokens = [token for step in inputs for token in step.input_ids]
        positions = [position for step in inputs for position in step.position_ids]
        owners = [step.kv_cache.row for step in inputs for _ in step.input_ids]
        ids, at, rows = self.upload([tokens, positions, owners])
        ids = self._filled(tokens, ids, rows, last_tokens, drafted)
        return self.singles(ids, at, rows, Feeds.of_decodes(owners, positions))

    def singles(self, ids: Tensor, positions: Tensor, rows: Tensor, feeds: Feeds) -> Batch:
        columns = ids, positions, positions + 1, rows
        return Batch.of_decodes(columns, self._starts, self.tables, feeds)

    def batch(
        self,
        inputs: Sequence[DecodeInput],
        wanted: list[int] | None = None,
        last_tokens: Tensor | None = None,
        drafted: Tensor | None = None,
    ) -> Batch:
        """`inputs` have at least one token each, and those with only one but for drafts are first.

        `wanted` are the tokens whose hidden states are needed; None is all.
        """
        lengths, contexts, rows = [], [], []
        for step in inputs:
            count = 1 + step.metadata.drafts
            lengths += [len(step.input_ids) // count] * count
            contexts += [position + 1 for position in step.position_ids[-count:]]
            rows += [step.kv_cache.row] * count
        tokens = [token for step in inputs for token in step.input_ids]
        ids, at, owners, query_starts, context_lens, seq_rows, outputs = self.upload(
            [
                tokens,
                [position for step in inputs for position in step.position_ids],
                [step.kv_cache.row for step in inputs for _ in step.input_ids],
                [0, *accumulate(lengths)],
                contexts,
                rows,
                wanted or [],
            ]
        )
        return Batch(
            token_ids=self._filled(tokens, ids, owners, last_tokens, drafted),
            positions=at,
            token_rows=owners,
            query_starts=query_starts,
            context_lens=context_lens,
            rows=seq_rows,
            tables=self.tables,
            decodes=lengths.count(1),
            known=Feeds(rows, [*map(sub, contexts, lengths)], lengths),
            outputs=None if wanted is None else outputs,
        )

    def upload(self, columns: list[list[int]]) -> tuple[Tensor, ...]:
        """Each as int32 on the device."""
        sizes = [*map(len, columns)]
        joined = np.fromiter(chain(*columns), np.int32, sum(sizes))
        return upload(joined, np.int32, self.device).split_with_sizes(sizes)

    def _filled(
        self,
        tokens: list[int],
        ids: Tensor,
        rows: Tensor,
        last_tokens: Tensor | None,
        drafted: Tensor | None,
    ) -> Tensor:
        if last_tokens is not None and IN_FLIGHT in tokens:
            ids = torch.where(ids == IN_FLIGHT, last_tokens.index_select(0, rows), ids)
        if drafted is not None:
            (places,) = self.upload([[n for n, token in enumerate(tokens) if token == DRAFTED]])
            ids = ids.index_copy(0, places.long(), drafted)
        return ids
