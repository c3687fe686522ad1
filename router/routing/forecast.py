"""When a request would get its first token from a group that serves by deadline, and at what cost.

It waits for the prefill that is due sooner, for room, and for its cached blocks. Its own prefill
then delays all that is due later.
"""

from typing import NamedTuple

from kvmesh.router.routing.decision import Candidate
from kvmesh.router.routing.policy import Situation

# Room is held for this many times a mean reply's steps: the long replies are those that stay, and
# prefills come between the steps.
_LINGERING = 2.0


class Forecast(NamedTuple):
    first_token: float  # this and the rest: seconds
    late: float  # the most by which any deadline on the group would be missed
    harm: float  # how much the request adds to those misses, its own included


def forecast(
    situation: Situation, candidate: Candidate, computed: int, transfer: float, pauses: bool
) -> Forecast:
    group, due, targets = situation.groups[candidate.group], situation.due, situation.targets
    rate = group.load.rates.prefill or situation.speeds.prefill
    step = group.load.rates.step_seconds or situation.speeds.step_seconds
    own, busy, ahead, late, harm = computed / rate, step, step, group.load.backlog.overdue, 0.0
    for queued in group.queue(situation.gateways):
        busy += queued.tokens / rate
        if queued.due <= due:
            ahead, late = busy, max(late, busy - queued.due)
        elif (missed := busy + own - queued.due) > 0:
            late, harm = max(late, missed), harm + min(missed, own)
    spare = pauses * group.load.pause_tokens
    room = _steps_to_room(situation, candidate, situation.lacking_tokens(candidate) - spare) * step
    # With no room even for a short prompt, a long one would only make more streams pause.
    over = (candidate.fullness - 1) * group.pool_tokens - spare
    late = max(late, _steps_to_room(situation, candidate, over) * step - targets.first_token)
    first_token = max(ahead, room + transfer + step) + own
    # What even an idle group could not do in time is no reason to refuse it.
    missed = max(0.0, first_token - max(due, transfer + step + own))
    # A long prompt may be as late as its target is long, or only short ones would get in.
    missed *= targets.most_late / max(targets.most_late, due)
    return Forecast(first_token, max(late, missed), harm + max(0.0, first_token - due))


def _steps_to_room(situation: Situation, candidate: Candidate, lacking: float) -> float:
    """Until enough of the running sequences have ended."""
    group = situation.groups[candidate.group]
    rows = (candidate.requests + 1 - group.max_num_seqs) / group.max_num_seqs
    return max(0.0, rows, _LINGERING * lacking / group.pool_tokens) * situation.speeds.reply_tokens
