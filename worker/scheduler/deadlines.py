"""When a sequence's next token is due, and what its slack allows.

A stream gains a token's target time with each token, so one that runs faster builds up slack. It
may spend that on long steps, which speed up prompts, or on a pause, which frees its room.
"""

import math
from collections.abc import Iterable, Sequence

from kvmesh.cluster.protocol.request import Deadline
from kvmesh.worker.cache.meter import Meter
from kvmesh.worker.scheduler.sequence import BatchSeq, Due

# Seconds that a stream can be ahead of its deadline. So it is also the longest pause.
MOST_SLACK = 10.0
_SLACK_USED = 0.9  # by one step, whose time is only an estimate
_CATCHING_UP = 0.5  # of a token's target: the step of a stream that is behind
_SMALLEST_STEP = 1 / 16  # of the largest, since each step reads all the weights
# The share of its spare time for which a sequence waits for room, before others pause for it.
_NEW_PATIENCE = 0.4
_PAUSED_PATIENCE = 0.8


def begin(seq: BatchSeq, deadline: Deadline | None, now: float, meter: Meter) -> None:
    """Set a new sequence's turn. Priority can bring that forward, but cannot make it late."""
    shift = seq.request.shift
    if deadline is None:
        seq.turn = now + shift
        return
    next_token = min(deadline.next_token, MOST_SLACK) if seq.out else deadline.next_token
    seq.turn, start = now + next_token - deadline.early + shift, now + max(shift, 0)
    last_resort = math.inf if seq.out else start + deadline.last_resort
    seq.due = Due(start + next_token, deadline.token_seconds, last_resort, deadline.pauses)
    seq.due.lets_pass = not deadline.early
    seq.due.urgent_at = now + _NEW_PATIENCE * (seq.turn - now - lead_seconds(seq, meter))


def gained(seq: BatchSeq, due: Due, tokens: int, now: float) -> None:
    if len(seq.out) == tokens:
        due.at, due.last_resort = now, math.inf
    due.at = min(due.at + tokens * due.token_seconds, now + MOST_SLACK)


def pause(seq: BatchSeq, due: Due, now: float, meter: Meter) -> None:
    due.lets_pass = True
    due.urgent_at = now + _PAUSED_PATIENCE * (due.at - now - lead_seconds(seq, meter))


def lead_seconds(seq: BatchSeq, meter: Meter) -> float:
    """From when a sequence gets room until its next token."""
    cached = seq.pos if seq.table else seq.expected
    return meter.seconds_to_resume(cached, seq.known - cached)


def prefill_budget(
    running: Iterable[BatchSeq], in_flight: Sequence[int], most: int, now: float, meter: Meter
) -> int:
    """The prompt tokens that a step can take without making a stream late.

    `in_flight` has the prompt tokens of each step that runs before it.
    """
    start = now + sum(in_flight) / meter.prefill_rate + len(in_flight) * meter.step_seconds
    seconds = math.inf
    for seq in running:
        if (due := seq.due) and seq.out:
            slack = due.at + seq.in_flight * due.token_seconds - start
            seconds = min(seconds, max(_SLACK_USED * slack, _CATCHING_UP * due.token_seconds))
    tokens = (seconds - meter.step_seconds) * meter.prefill_rate
    return int(min(most, max(tokens, _SMALLEST_STEP * most, 1)))
