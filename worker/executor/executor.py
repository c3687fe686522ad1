"""Runs steps on a rank that samples: cache copies, drafts, the layers, then the head and sampling.

`forward` and `sample` only queue work on a GPU, and `collect` waits for it. So the host can plan
and queue the next step while this one runs. A CPU does the work in the call that asks for it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, repeat

import torch
from torch import Tensor

from kvmesh.cluster.protocol.request import PoolingMode, TokenScore
from kvmesh.worker.distributed.collectives import Pipeline
from kvmesh.worker.executor.adapters import AdapterRows
from kvmesh.worker.executor.batching import BatchBuilder
from kvmesh.worker.executor.cache_work import CacheWorker
from kvmesh.worker.executor.drafters.base import Drafter
from kvmesh.worker.kernels.interface import Forward
from kvmesh.worker.models.interface import Model
from kvmesh.worker.sampling.interface import BatchSampler, Readback, Sampled, Sampler
from kvmesh.worker.scheduler.plan import (
    DRAFTED,
    DecodeInput,
    NewRequest,
    StepPlan,
    StepResult,
)
from kvmesh.worker.transfer.tiers.device import DeviceStores

# Prompts are scored this many logits at a time, so that memory does not grow with their length.
SCORE_LOGITS = 2**23


@dataclass
class Ticket:
    """A step in flight. Sample it before the next `forward`, and collect the oldest first."""

    number: int
    samplers: list[Sampler] = field(default_factory=list)
    drafts: list[list[int]] | None = None  # for each sampler
    drafted: Tensor | None = None  # those of them that the drafter made
    hidden: Tensor | None = None  # to sample from; from `forward` until `sample`
    inputs: Sequence[DecodeInput] = ()  # those that it samples for
    sampled: Readback[list[Sampled]] | None = None
    scores: list[tuple[int, Readback[list[TokenScore]]]] = field(default_factory=list)  # seq_id
    pooled: dict[int, Tensor] = field(default_factory=dict)  # by seq_id, on their way to the host
    done: torch.cuda.Event | None = None


class Executor:
    def __init__(
        self,
        model: Model,
        forward: Forward,
        kernel_progress: Callable[[], int],
        builder: BatchBuilder,
        stores: DeviceStores,
        cache: CacheWorker,
        sampling: BatchSampler,
        drafter: Drafter | None,
        pipeline: Pipeline,
        adapters: AdapterRows | None = None,
    ) -> None:
        self._adapters = adapters
        self._model = model
        self._forward = drafter.beside(forward) if drafter else forward
        self._drafter, self._pipeline = drafter, pipeline
        self._kernel_progress = kernel_progress
        self._builder = builder
        self._stores = stores
        self._cache = cache
        self._sampling = sampling
        self._samplers: dict[int, Sampler] = {}
        self._slices_scored = 0

    def progress(self) -> int:
        """A count that goes on rising during a step, however long that is. Any thread may ask."""
        return self._kernel_progress() + self._slices_scored

    def add(self, new: NewRequest) -> list[Sampler]:
        """Rank 0 calls this as a request arrives; the others when it reaches them in a plan."""
        for seq in new.seqs:
            if seq.seq_id not in self._samplers:
                self._samplers[seq.seq_id] = self._sampling.new_sampler(
                    new.sampling, seq.choice, new.prompt, seq.output
                )
        return [self._samplers[seq.seq_id] for seq in new.seqs]

    def forward(self, plan: StepPlan) -> Ticket:
        self._update_samplers(plan)
        if self._drafter and plan.work.catch_ups:
            self._drafter.catch_up(plan.work.catch_ups)
        ticket = Ticket(plan.number)
        with self._cache.step(plan):
            if plan.inputs:
                self._compute(plan, ticket)
        return ticket

    def sample(self, ticket: Ticket) -> None:
        """It waits only for grammars' masks, which need the earlier steps' tokens on the host."""
        hidden, ticket.hidden = ticket.hidden, None
        if hidden is not None:
            if ticket.drafts is None and not (self._adapters and self._adapters.in_use):
                ticket.sampled = self._sampling.replay(hidden, ticket.samplers)
            if ticket.sampled is None:
                logits = self._logits(hidden, _rows(ticket.inputs))
                ticket.sampled = self._sampling.sample(
                    logits, ticket.samplers, ticket.drafts, ticket.drafted
                )
        if self._stores.device.type == "cuda":
            ticket.done = torch.cuda.current_stream().record_event()

    def collect(self, ticket: Ticket) -> StepResult:
        if ticket.done is not None:
            ticket.done.synchronize()
        scores: dict[int, list[TokenScore]] = defaultdict(list)
        for seq_id, some in ticket.scores:
            scores[seq_id] += some.result()
        pooled = {seq_id: each.numpy().tobytes() for seq_id, each in ticket.pooled.items()}
        return StepResult(ticket.sampled.result() if ticket.sampled else [], scores, pooled)

    def _update_samplers(self, plan: StepPlan) -> None:
        for new in plan.added:
            self.add(new)
        for seq_id in plan.removed:
            self._sampling.release(self._samplers.pop(seq_id))
        if plan.started:
            self._sampling.take_rows([(self._samplers[seq], row) for seq, row in plan.started])

    def _compute(self, plan: StepPlan, ticket: Ticket) -> None:
        inputs = plan.inputs
        ticket.inputs = sampling = [step for step in inputs if step.logits_policy is not None]
        ticket.samplers = [self._samplers[step.metadata.seq_id] for step in sampling]
        self._sampling.prepare(ticket.samplers)
        if self._drafter:
            self._drafter.begin(plan)
        if any(step.metadata.drafts for step in sampling):
            self._draft(sampling, ticket)
        if plan.decodes == len(inputs):
            batch = self._builder.decodes(inputs, self._sampling.last_tokens, ticket.drafted)
            ticket.hidden = self._forward(batch)
            return
        hidden: list[Tensor] = []
        if computed := [step for step in inputs if step.input_ids]:
            hidden.append(self._decode(computed, ticket))
        if kept := [step.metadata.use_hidden for step in sampling if not step.input_ids]:
            hidden.append(self._stores.hidden.rows[self._stores.index(kept)])
        for step in inputs:
            if step.metadata.pool and not step.input_ids:
                _pool(self._stores.hidden.rows[step.metadata.use_hidden][None], step, ticket)
        if sampling:
            ticket.hidden = hidden[0] if len(hidden) == 1 else torch.cat(hidden)

    def _logits(self, hidden: Tensor, rows: Iterable[int]) -> Tensor:
        if self._adapters is None:
            return self._model.logits(hidden)
        return self._adapters.logits(self._model.logits, hidden, rows)

    def _draft(self, sampling: Sequence[DecodeInput], ticket: Ticket) -> None:
        ticket.drafts = [step.input_ids[1:] if step.metadata.drafts else [] for step in sampling]
        if places := [place for place, drafts in enumerate(ticket.drafts) if DRAFTED in drafts]:
            assert self._drafter is not None
            inputs, samplers = [sampling[n] for n in places], [ticket.samplers[n] for n in places]
            ticket.drafted = self._drafter.draft(inputs, samplers)
            if self._pipeline.size > 1:
                self._pipeline.send(ticket.drafted, 0)

    def _decode(self, inputs: Sequence[DecodeInput], ticket: Ticket) -> Tensor:
        """The pass through the decoder. Returns the hidden states that are sampled from."""
        last_tokens = self._sampling.last_tokens
        if all(map(_only_samples, inputs)):
            return self._forward(self._builder.decodes(inputs, last_tokens, ticket.drafted))
        # The tokens whose hidden states are wanted: to sample from, then to keep, then to read.
        ends = list(zip(inputs, accumulate(len(step.input_ids) for step in inputs), strict=True))
        wanted: list[int] = []
        for step, end in ends:
            if step.logits_policy is not None:
                wanted += range(end - 1 - step.metadata.drafts, end)
        sampled = len(wanted)
        keeping = [(step.metadata.keep_hidden, end - 1) for step, end in ends]
        kept = {slot: last for slot, last in keeping if slot}
        wanted += kept.values()
        scored: list[tuple[DecodeInput, slice]] = []
        for step, end in ends:
            if count := len(step.metadata.score_targets or ()):
                first = end - len(step.input_ids) + step.metadata.score_skip
                scored.append((step, slice(len(wanted), len(wanted) + count)))
                wanted += range(first, first + count)
            elif pool := step.metadata.pool:
                count = step.kv_cache.length + len(step.input_ids) - pool.start
                scored.append((step, slice(len(wanted), len(wanted) + count)))
                wanted += range(end - count, end)

        hidden = self._forward(self._builder.batch(inputs, wanted, last_tokens, ticket.drafted))
        if kept:
            self._stores.hidden.rows[self._stores.index([*kept])] = hidden[sampled:][: len(kept)]
        for step, rows in scored:
            (_pool if step.metadata.pool else self._score)(hidden[rows], step, ticket)
        return hidden[:sampled]

    def _score(self, hidden: Tensor, step: DecodeInput, ticket: Ticket) -> None:
        metadata = step.metadata
        targets = metadata.score_targets or []
        rows = max(1, SCORE_LOGITS // self._model.vocab_size)
        for first in range(0, len(targets), rows):
            part = hidden[first : first + rows]
            logits = self._logits(part, repeat(step.kv_cache.row, len(part)))
            some = self._sampling.score(logits, targets[first : first + rows], metadata.score_top)
            ticket.scores.append((metadata.seq_id, some))
            self._slices_scored += 1


def _pool(hidden: Tensor, step: DecodeInput, ticket: Ticket) -> None:
    pooling, hidden = step.metadata.pool, hidden.float()
    assert pooling is not None
    if pooling.mode is PoolingMode.WEIGHTED:
        hidden = (
            hidden * (torch.arange(len(hidden), device=hidden.device) + pooling.start + 1)[:, None]
        )
    pooled = hidden.amax(0) if pooling.mode is PoolingMode.MAX else hidden.sum(0)
    ticket.pooled[step.metadata.seq_id] = pooled.to("cpu", non_blocking=True)


def _rows(sampling: Sequence[DecodeInput]) -> Iterator[int]:
    """The row of each of their logits."""
    return (step.kv_cache.row for step in sampling for _ in range(1 + step.metadata.drafts))


def _only_samples(step: DecodeInput) -> bool:
    """As a decode does: from its one token and any drafts, with nothing to keep or to score."""
    extras = step.metadata.keep_hidden or step.metadata.score_targets
    single = len(step.input_ids) == 1 + step.metadata.drafts
    return single and step.logits_policy is not None and not extras
