"""What one more row adds to the time of a decode step, as a share of that step without drafts.

A step's time drifts with the machine and grows with the contexts. So only neighbouring steps of one
batch size are compared: if they had x and y draft rows, their times are as 1 + cx to 1 + cy.
"""

from collections import defaultdict
from dataclasses import dataclass

_PRIOR_WEIGHT = 0.05  # about that of one pair of steps, with four drafts between them
_MEMORY = 0.995  # for each step; what fades gives way to the prior, so drafts are tried again
_BOUNDS = 0.05, 100.0  # of the cost over the prior's


@dataclass(slots=True)
class _Sums:
    above: float = 0.0
    below: float = 0.0


class RowCost:
    def __init__(self, fixed_rows: int) -> None:
        """Until it is measured, reading the weights is taken to cost as much as `fixed_rows`."""
        self._fixed_rows = fixed_rows
        self._sums: dict[int, _Sums] = defaultdict(_Sums)  # by the batch size's bits

    def share(self, batch: int) -> float:
        sums = self._sums[batch.bit_length()]
        factor = (sums.above + _PRIOR_WEIGHT) / (max(sums.below, 0) + _PRIOR_WEIGHT)
        return min(max(factor, _BOUNDS[0]), _BOUNDS[1]) / (batch + self._fixed_rows)

    def measured(self, batch: int) -> bool:
        return self._sums[batch.bit_length()].below > _PRIOR_WEIGHT

    def compare(self, batch: int, before: tuple[int, float], after: tuple[int, float]) -> None:
        """Each is a step's draft rows and seconds."""
        x, y = (rows / (batch + self._fixed_rows) for rows, _ in (before, after))
        # Shares of the pair's time, so that one step that was held up cannot outweigh the rest.
        first, second = (seconds / (before[1] + after[1]) for _, seconds in (before, after))
        sums = self._sums[batch.bit_length()]
        sums.above = sums.above * _MEMORY + (y - x) * (second - first)
        sums.below = sums.below * _MEMORY + (y - x) * (first * y - second * x)
