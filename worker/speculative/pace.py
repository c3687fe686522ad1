"""Decides how many of the guessed tokens a step verifies, for the most tokens in a second."""

from collections.abc import Sequence
from typing import NamedTuple

from kvmesh.worker.scheduler.plan import DRAFTED, StepPlan
from kvmesh.worker.speculative.row_cost import RowCost

_FIXED_ROWS = {"cpu": 8, "cuda": 32}
_MARGIN = 1.15  # a row must promise this much more than it costs, since both are estimates
# In a batch, those without drafts pay for the others', and the first extra rows cost the most. So a
# step must promise this much more speed, or it has none.
_LEAST_GAIN = 0.25
_RESTING_STEPS = 3  # for which a batch is not asked again, when its guesses were worth nothing
_FEW = 4  # sequences, whose guesses cost too little to rest
_SUREST = 0.98  # of any guess
# Steps that all have drafts say little of what drafts cost. After this many, one may go without.
_STEPS_UNMEASURED = 4


class Offer(NamedTuple):
    chances: list[float]  # falling
    modelled: bool  # a model has to make each token, so its row costs more


class _Timed(NamedTuple):
    batch: int
    drafts: int
    seconds: float
    modelled: frozenset[bool]


class Pace:
    def __init__(self, device: str) -> None:
        self._costs = {modelled: RowCost(_FIXED_ROWS[device]) for modelled in (False, True)}
        self._last: _Timed | None = None
        self._sizes: set[int] = set()
        self._unmeasured = 0
        self._resting = 0

    def may_pay(self, batch: int) -> bool:
        """False where not even a sure token would, as in a full batch, or guessing should rest."""
        if self._resting:
            return False
        least = min(cost.share(batch) for cost in self._costs.values())
        return self._unmeasured < _STEPS_UNMEASURED and least * batch * _MARGIN < _SUREST

    def gain(self, offer: Offer, batch: int) -> float:
        """The tokens that it would add to a step, less those that its rows cost."""
        cost = self._costs[offer.modelled].share(batch) * batch * _MARGIN
        return sum(chance - cost for chance in offer.chances if chance > cost)

    def lengths(self, offers: Sequence[Offer], batch: int, rows: int) -> list[int]:
        """Rows are taken by their worth, for as long as they raise the step's tokens a second."""
        shares = {modelled: cost.share(batch) for modelled, cost in self._costs.items()}
        worths = [
            (chance / shares[offer.modelled], place, shares[offer.modelled])
            for place, offer in enumerate(offers)
            for chance in offer.chances
        ]
        lengths, tokens, time = [0] * len(offers), float(batch), 1.0
        for worth, place, share in sorted(worths, reverse=True)[:rows]:
            if worth < _MARGIN * tokens / time:
                break
            lengths[place] += 1
            tokens, time = tokens + worth * share, time + share
        if not any(cost.measured(batch) for cost in self._costs.values()):
            time = (1 + time) / 2  # or rows that are cheaper than they seem would never be tried
        if tokens / time > batch * (1 + _LEAST_GAIN * (1 - 1 / batch)):
            return lengths
        self._resting = (1 + _RESTING_STEPS) * (batch > _FEW)
        return [0] * len(offers)

    def stepped(self, plan: StepPlan, seconds: float) -> None:
        batch, last = len(plan.inputs), self._last
        self._resting = max(0, self._resting - 1)
        drafting = [step for step in plan.inputs if step.metadata.drafts]
        drafts = sum(step.metadata.drafts for step in drafting)
        kinds = frozenset(step.input_ids[-1] == DRAFTED for step in drafting)
        unsure = any(not self._costs[modelled].measured(batch) for modelled in kinds)
        self._unmeasured = self._unmeasured + 1 if unsure else 0
        # The first step of a size may be the one that is recorded, or compiled.
        usual = batch + drafts in self._sizes and not plan.work.catch_ups
        self._sizes.add(batch + drafts)
        if not (usual and plan.decodes == batch and seconds):
            self._last = None
            return
        self._last = _Timed(batch, drafts, seconds, kinds)
        if last is not None and last.batch == batch:
            for modelled, cost in self._costs.items():
                if kinds | last.modelled <= {modelled}:
                    cost.compare(batch, (last.drafts, last.seconds), (drafts, seconds))
