"""Runs steps as one stage of a pipeline.

Every stage runs every plan, in order. Rank 0 is in the last stage, so the sampler, the grammars and
a drafter are where the scheduler is, and only activations travel.
"""

from collections import deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kvmesh.worker.distributed.topology import Topology
from kvmesh.worker.executor.batching import BatchBuilder
from kvmesh.worker.executor.cache_work import CacheWorker
from kvmesh.worker.executor.executor import Executor, Ticket
from kvmesh.worker.kernels.batch import Batch
from kvmesh.worker.kernels.interface import Forward, Kernels, SlotStore
from kvmesh.worker.models.interface import Model
from kvmesh.worker.scheduler.plan import DRAFTED, StepPlan, StepResult


def stage_forward(
    model: Model,
    stores: Sequence[SlotStore],
    kernels: Kernels,
    topology: Topology,
    step_tokens: int,
    accelerate: Callable[[Forward], Forward],
) -> Forward:
    """This rank's layers, on what the stage before sends. Their result goes on to the next."""
    pipeline, stage = topology.pipeline, topology.pipeline.rank
    shape = (step_tokens if stage else 0, model.hidden_size)
    # A replayed pass reads its input from a fixed address.
    received = torch.zeros(shape, dtype=kernels.activation_dtype, device=kernels.device)
    layers = accelerate(
        lambda batch: model.forward(
            batch, stores, received[: len(batch.positions)] if stage else None
        )
    )

    def forward(batch: Batch) -> Tensor:
        if stage:
            pipeline.receive(received[: len(batch.positions)], stage - 1)
        result = layers(batch)
        if not topology.predicts:
            pipeline.send(result, stage + 1)
        return result

    return layers if pipeline.size == 1 else forward


class EarlierStage:
    """Any stage but the last. It samples nothing, so it has nothing to collect."""

    def __init__(
        self, forward: Forward, topology: Topology, builder: BatchBuilder, cache: CacheWorker
    ) -> None:
        self._forward, self._topology = forward, topology
        self._builder, self._cache = builder, cache

    def run(self, plan: StepPlan) -> None:
        with self._cache.step(plan):
            if inputs := [step for step in plan.inputs if step.input_ids]:
                drafted = self._receive_drafts(sum(s.input_ids.count(DRAFTED) for s in inputs))
                if all(len(step.input_ids) == 1 + step.metadata.drafts for step in inputs):
                    self._forward(self._builder.decodes(inputs, drafted=drafted))
                else:
                    self._forward(self._builder.batch(inputs, drafted=drafted))

    def _receive_drafts(self, count: int) -> Tensor | None:
        if not (count and self._topology.embeds):
            return None
        pipeline = self._topology.pipeline
        drafted = torch.empty(count, dtype=torch.int32, device=self._builder.device)
        pipeline.receive(drafted, pipeline.size - 1)
        return drafted


class Deferred:
    """Rank 0's executor on a CPU, where to launch a step is to wait for the stages before.

    It runs each step only as it is collected, so that the loop can first send out the later ones.
    """

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._plans: deque[StepPlan] = deque()
        self.progress = executor.progress

    def forward(self, plan: StepPlan) -> Ticket:
        self._plans.append(plan)
        return Ticket(plan.number)

    def sample(self, ticket: Ticket) -> None:
        pass

    def collect(self, ticket: Ticket) -> StepResult:
        ticket = self._executor.forward(self._plans.popleft())
        self._executor.sample(ticket)
        return self._executor.collect(ticket)
