"""A GPU's way to choose: the two kernels of `fused_kernels`, with one exchange before or between.

Without filters the ranks exchange a few winners for each row. A filter may keep any number of
tokens, and the host cannot wait to see how many, so then the ranks exchange whole rows.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from kvmesh.worker.sampling.candidates import CandidateExchange
from kvmesh.worker.sampling.choose import Choose
from kvmesh.worker.sampling.fused_kernels import Samplers, Scanned, pick, scan
from kvmesh.worker.sampling.interface import Record
from kvmesh.worker.sampling.rows import Part, RowState


class FusedChooser:
    """As `Chooser`, but it takes logits of any float type, and leaves them unchanged."""

    def __init__(self, exchange: CandidateExchange, state: RowState) -> None:
        self._exchange, self.sharded = exchange, exchange.collectives.size > 1
        held = state.last_tokens, state.positions, state.streams, state.temperatures, state.filters
        self.samplers = Samplers(*held, exchange.scan.codes)

    def bind(self, step: Part) -> Choose:
        return partial(self.choose, step.row_index, self.gathers(step))

    def gathers(self, step: Part) -> bool:
        return self.sharded and any(sampler.filters for sampler in step.samplers)

    def choose(self, rows: Tensor, gathers: bool, logits: Tensor, moves: Tensor | bool) -> Tensor:
        exchange = self._exchange
        if gathers:
            logits = exchange.whole(logits)
            own = scan(logits, 0, logits.shape[1], rows, self.samplers)
            every = own.stretches[None]
        else:
            own = scan(logits, exchange.shard.ids.start, exchange.widest, rows, self.samplers)
            every = exchange.one_each(own.stretches)
        return pick(logits, rows, self.samplers, Scanned(every, own.peaks), moves)


class ReplayedPicks:
    """The output head and the choice, as one recording. Collective."""

    def __init__(
        self,
        chooser: FusedChooser,
        head: Callable[[Tensor], Tensor],
        hidden: Tensor,
        record: Record,
    ) -> None:
        """It keeps `hidden`, which has room for the largest step."""
        self._chooser, self._hidden = chooser, hidden
        self._rows = rows = torch.full((len(hidden),), -1, device=hidden.device)
        self._step: Part | None = None  # whose rows those are

        def run(gathers: bool, size: int) -> Tensor:
            return chooser.choose(rows[:size], gathers, head(hidden[:size]), True)

        self._replays = {
            gathers: record(partial(run, gathers), len(hidden))
            for gathers in sorted({False, chooser.sharded})
        }

    def __call__(self, hidden: Tensor, step: Part) -> Tensor:
        """The picks, past which the samplers have moved."""
        count = len(hidden)
        if step is not self._step:
            self._rows.fill_(-1)[:count] = step.row_index
            self._step, self._replay = step, self._replays[self._chooser.gathers(step)]
        self._hidden[:count] = hidden
        return self._replay(count).clone()
