"""What the gateways are told of the sequences that wait, so they can foresee and move them."""

from collections.abc import Sequence
from operator import attrgetter

from kvmesh.cluster.protocol.messages import UNMEASURED_REPLY, Backlog, Queued, Waiter
from kvmesh.worker.cache.blocks import BlockCache
from kvmesh.worker.cache.meter import Meter
from kvmesh.worker.scheduler.sequence import BatchSeq

_MOST_QUEUED = 32  # entries; the last stands for all that follow
_MOST_WAITERS = 8
_DIGITS = 1  # of seconds, so that a load does not change merely with time


def backlog_of(
    prefilling: Sequence[BatchSeq],
    waiting: Sequence[BatchSeq],
    cache: BlockCache,
    meter: Meter,
    rows_free: bool,
    slots_free: bool,
) -> Backlog:
    now, overdue, ahead = cache.clock.monotonic(), 0.0, 0
    queue: list[Queued] = []
    waiters: list[Waiter] = []
    for seq in sorted((*prefilling, *waiting), key=attrgetter("turn")):
        if seq.due is None:
            continue
        due, tokens = seq.due.at - now, seq.known - (seq.pos if seq.table else seq.expected)
        if seq.lacks_adapter:  # others pass it, so it makes nobody late
            if len(waiters) < _MOST_WAITERS and seq.choice == 0 and not slots_free:
                waiters.append(_waiter(seq, ahead + tokens, cache, meter, rows_free=False))
            continue
        ahead += tokens
        if len(queue) == _MOST_QUEUED:
            tokens += queue.pop().tokens
        if tokens > 1:
            queue.append(Queued(round(due, _DIGITS), tokens))
        if seq.table is None:
            overdue = max(overdue, -due)
            if len(waiters) < _MOST_WAITERS and seq.choice == 0 and not (seq.pinned or seq.awaits):
                waiters.append(_waiter(seq, ahead, cache, meter, rows_free))
    return Backlog(tuple(queue), tuple(waiters), round(overdue, _DIGITS))


def _waiter(seq: BatchSeq, ahead: int, cache: BlockCache, meter: Meter, rows_free: bool) -> Waiter:
    short = seq.lacks is not None and not seq.lacks.early
    lacking = cache.tokens_in(cache.lacking(seq.lacks.need, 0)) if seq.lacks and short else 0
    seconds = meter.seconds_to_resume(0, ahead)
    if short or not rows_free:
        seconds += (meter.rates().reply_tokens or UNMEASURED_REPLY) / 2 * meter.step_seconds
    return Waiter(seq.request.request_id, round(seconds, _DIGITS), lacking)
