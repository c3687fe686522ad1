"""Adds what a step sampled to its sequence, as far as the sequence goes on, and makes the delta."""

import math

import numpy as np

from kvmesh.cluster.protocol.messages import Counters
from kvmesh.cluster.protocol.request import Delta, Finish, PoolingMode, Stay
from kvmesh.worker.sampling.interface import Sampled
from kvmesh.worker.scheduler.plan import DecodeInput
from kvmesh.worker.scheduler.sequence import BatchSeq


def extend(seq: BatchSeq, sampled: Sampled) -> Delta:
    """The delta says if the sequence has ended."""
    tokens, scores, finish, error = sampled.tokens, sampled.scores, None, None
    if not seq.stop_tokens.isdisjoint(tokens):
        kept = 1 + next(place for place, token in enumerate(tokens) if token in seq.stop_tokens)
        tokens, scores, finish = tokens[:kept], scores and scores[:kept], Finish.STOP
    elif sampled.complete:
        finish = Finish.STOP
    elif sampled.error is not None:
        finish, error = Finish.ERROR, sampled.error
    elif len(seq.out) + len(tokens) >= seq.max_tokens:
        finish = Finish.LENGTH
    seq.out += tokens
    return Delta(seq.request.request_id, seq.choice, tokens, finish, scores, None, None, error)


def count_drafts(given: DecodeInput, sampled: Sampled, delta: Delta, counters: Counters) -> None:
    """Note in the delta and the counters what became of the input's drafts."""
    drafts, gained = given.input_ids[1:], len(delta.tokens)
    # A sequence that ends does so on a token of its own, which may yet equal its draft.
    on_a_draft = gained < len(sampled.tokens) or delta.tokens[-1:] == drafts[gained - 1 : gained]
    delta.accepted_drafts = max(0, gained - 1 + on_a_draft)
    delta.rejected_drafts = len(drafts) - delta.accepted_drafts
    counters.drafts += 1
    counters.draft_tokens += len(drafts)
    counters.accepted_draft_tokens += delta.accepted_drafts


def add_pooled(seq: BatchSeq, part: bytes, end: int) -> None:
    """`part` is of the positions from where it had got to, until `end`."""
    assert seq.request.pooling is not None
    if seq.pooled is not None:
        join = np.maximum if seq.request.pooling.mode is PoolingMode.MAX else np.add
        part = join(*(np.frombuffer(each, np.float32) for each in (seq.pooled, part))).tobytes()
    seq.pooled, seq.pooled_to = part, end


def first_delta(seq: BatchSeq, sampled: Sampled | None, now: float) -> Delta:
    """As `extend`, with the news of the prompt. `sampled` is None if the task samples nothing."""
    scores = seq.prompt_scores
    if scores and any(math.isnan(score.logprob) for score in scores):
        sampled, scores = Sampled([], error="the model's logits are NaN for this prompt"), None
    delta = extend(seq, sampled or Sampled([]))
    delta.cached_tokens, delta.prompt_scores, seq.announced = seq.cached_tokens, scores, True
    delta.pooled = seq.pooled
    assert seq.started_at is not None
    delta.stay = Stay(now - seq.started_at, None if seq.pulled_at is None else now - seq.pulled_at)
    return delta
