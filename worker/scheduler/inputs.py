"""Reserves the blocks for a running sequence's next tokens, and describes them to the ranks."""

from collections.abc import Sequence

from kvmesh.cluster.protocol.request import Pooling
from kvmesh.worker.scheduler.plan import (
    DRAFTED,
    IN_FLIGHT,
    DecodeInput,
    KVCacheHandle,
    StepMetadata,
)
from kvmesh.worker.scheduler.sequence import BatchSeq


def decode_input(seq: BatchSeq) -> DecodeInput | None:
    """The sequence's latest token, or None if there is no room. Most inputs are of this kind."""
    table, start = seq.table, seq.scheduled
    assert table is not None
    if start >= table.writable and not table.reserve(start, start + 1):
        return None
    return DecodeInput(
        seq.request.request_id,
        [IN_FLIGHT if seq.in_flight else seq.out[-1]],
        KVCacheHandle(table.row, start),
        table.state,
        [start],
        StepMetadata(seq.seq_id),
        seq.sampler.policy,
    )


def add_drafts(seq: BatchSeq, given: DecodeInput, drafts: Sequence[int]) -> None:
    """Put as many of them after its latest token as there is room for."""
    table, start = seq.table, seq.scheduled + 1
    assert table is not None
    if not (count := table.reserve_drafts(start, len(drafts))):
        return
    given.input_ids += drafts[:count]
    given.position_ids = range(start - 1, start + count)
    given.recurrent_state, given.metadata.drafts, seq.verifying = table.state, count, True
    if drafts[0] == DRAFTED:
        given.metadata.unseen = seq.tokens(table.late.take(seq.scheduled), seq.scheduled)


def prefill_input(seq: BatchSeq, budget: int) -> DecodeInput | None:
    """The next chunk of its known tokens, which is empty if their logits are pending."""
    table, start, known = seq.table, seq.scheduled, seq.known
    assert table is not None
    end = min(known, start + budget, *seq.checkpoints)
    metadata = StepMetadata(seq.seq_id)
    if start == end:
        metadata.use_hidden = table.hidden_slot
    elif not table.reserve(start, end):
        return None
    elif end == known and not seq.out:
        metadata.keep_hidden = table.reserve_hidden(end)
    # Chunks in flight have scored, or pooled, up to `start`.
    if (pooling := seq.request.pooling) is not None:
        first = max(start, limit) if (limit := seq.reuse_limit) is not None else known - 1
        metadata.pool = Pooling(pooling.mode, first) if first < end else None
    elif (scored := seq.reuse_limit) is not None and end > (scored := max(scored, start)):
        metadata.score_targets = seq.request.prompt[scored + 1 : end + 1]
        metadata.score_skip = scored - start
        metadata.score_top = seq.request.sampling.prompt_logprobs or 0
    samples = end == known and seq.n_gen < seq.max_tokens
    return DecodeInput(
        request_id=seq.request.request_id,
        input_ids=seq.tokens(start, end),
        kv_cache=KVCacheHandle(table.row, start),
        recurrent_state=table.state,
        position_ids=range(start, end),
        metadata=metadata,
        logits_policy=seq.sampler.policy if samples else None,
    )
