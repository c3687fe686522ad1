"""What one more row adds to the time of a decode step, as a share of that step without drafts.

A step's time drifts with the machine and grows with the contexts. So only neighbouring steps of one
batch size are compared: if they had x and y draft rows, their times are as 1 + cx to 1 + cy. Any
step may be held up, so the estimate is a median of what the latest pairs say.
"""

from bisect import bisect_left
from collections import defaultdict, deque
from itertools import accumulate

# A pair weighs as much as its steps differ, in rows over those that a step without drafts is worth.
_HEAVIEST = 0.25
_PRIOR_WEIGHT = 0.55  # more than the two pairs that one step is in
_ENOUGH = 1.5  # of weight, for the cost to count as measured
_PAIRS = 32
_MEMORY = 0.996  # for each step; what fades gives way to the prior, so drafts are tried again
_BOUNDS = 0.05, 100.0  # of the cost over the prior's


class _Estimate:
    def __init__(self) -> None:
        self.factor, self.weight = 1.0, 0.0
        self._pairs: deque[tuple[float, float, int]] = deque(maxlen=_PAIRS)  # factor, weight, step
        self._steps = 0

    def add(self, factor: float, weight: float) -> None:
        self._steps += 1
        if weight:
            self._pairs.append((factor, weight, self._steps))
        votes = [(each, full * _MEMORY ** (self._steps - at)) for each, full, at in self._pairs]
        self.weight = sum(weight for _, weight in votes)
        votes = sorted([*votes, (1.0, _PRIOR_WEIGHT)])
        sums = [*accumulate(weight for _, weight in votes)]
        self.factor = votes[bisect_left(sums, sums[-1] / 2)][0]


class RowCost:
    def __init__(self, fixed_rows: int) -> None:
        """Until it is measured, reading the weights is taken to cost as much as `fixed_rows`."""
        self._fixed_rows = fixed_rows
        self._estimates: dict[int, _Estimate] = defaultdict(_Estimate)  # by the batch size's bits

    def share(self, batch: int) -> float:
        return self._estimates[batch.bit_length()].factor / (batch + self._fixed_rows)

    def measured(self, batch: int) -> bool:
        return self._estimates[batch.bit_length()].weight > _ENOUGH

    def compare(self, batch: int, first: tuple[int, float], second: tuple[int, float]) -> None:
        """Each is a step's draft rows and seconds."""
        (fewer, quick), (more, slow) = sorted((first, second))
        x, y = (rows / (batch + self._fixed_rows) for rows in (fewer, more))
        least, most = _BOUNDS
        below = quick * y - slow * x
        factor = min(max((slow - quick) / below, least), most) if below > 0 else most
        self._estimates[batch.bit_length()].add(factor, min(y - x, _HEAVIEST))
