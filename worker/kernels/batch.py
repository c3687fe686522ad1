"""One step's tokens, as every kernel back end takes them. Shapes are as in `interface`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch import Tensor


class Feeds(NamedTuple):
    """For each sequence, on the host."""

    rows: Sequence[int]
    cached: Sequence[int]  # its tokens before this step
    new: Sequence[int]

    @classmethod
    def of_decodes(cls, rows: Sequence[int], positions: Sequence[int]) -> "Feeds":
        return cls(rows, positions, [1] * len(rows))


@dataclass(frozen=True)
class Batch:
    """One step's tokens. Tensors are int32, on the device. Single-token sequences come first.

    Slot 0 of every lane is scratch and is never given to a sequence. The last row of every table is
    all zeros, so a back end can pad a batch with sequences of one token that use that row.
    Other table entries outside a sequence's window or past its end are stale: never read them.
    Positions of a block past a sequence's end may hold anything, NaN included.

    Neighbouring single-token sequences with one row, other than the last row, are a run: a token
    and its drafts, at successive positions. Each sees those before it. So a step that verifies
    drafts has the shape of any decode step, and is replayed as one.

    A state lane's table is a ring: the state after position p is in column p % columns. A sequence
    reads the state before its first token and writes the one after its last, often in one slot.
    """

    token_ids: Tensor  # [T]
    positions: Tensor  # [T]
    token_rows: Tensor  # [T] the row of the tables that each token's sequence uses
    query_starts: Tensor  # [S + 1] sequence s has tokens query_starts[s] : query_starts[s + 1]
    context_lens: Tensor  # [S] its length once these tokens are in
    rows: Tensor  # [S]
    # For each lane: [rows, columns] slots. Updated in place, so their addresses never change.
    tables: tuple[Tensor, ...]
    decodes: int  # how many leading sequences have exactly one token
    known: Feeds | None = None
    outputs: Tensor | None = None  # the tokens whose hidden states are wanted; None is all

    @classmethod
    def of_decodes(
        cls,
        columns: Iterable[Tensor],
        starts: Tensor,
        tables: tuple[Tensor, ...],
        known: Feeds | None = None,
    ) -> "Batch":
        """A view of four [S] `decode_columns`, and of `starts`, which are 0, 1, 2…"""
        token_ids, positions, context_lens, rows = columns
        return cls(
            token_ids=token_ids,
            positions=positions,
            token_rows=rows,
            query_starts=starts[: len(rows) + 1],
            context_lens=context_lens,
            rows=rows,
            tables=tables,
            decodes=len(rows),
            known=known,
        )

    @property
    def replayable(self) -> bool:
        """Every sequence has one token, and wants its result."""
        return self.decodes == len(self.rows) and self.outputs is None

    @property
    def decode_columns(self) -> tuple[Tensor, ...]:
        """All that differs between two replayable batches of one size."""
        return self.token_ids, self.positions, self.context_lens, self.rows

    @cached_property
    def feeds(self) -> Feeds:
        """A recording's batch does not know them, and to read them would spoil the recording."""
        if self.known is not None:
            return self.known
        new = self.query_starts.diff()
        return Feeds(self.rows.tolist(), (self.context_lens - new).tolist(), new.tolist())

    @cached_property
    def decodes_alone(self) -> "Batch":
        columns = (column[: self.decodes] for column in self.decode_columns)
        known = self.known and Feeds(*(each[: self.decodes] for each in self.known))
        return Batch.of_decodes(columns, self.query_starts, self.tables, known)
