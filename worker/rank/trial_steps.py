"""Steps on scratch blocks, before a group serves: to see what memory they take, and what time."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

from kvmesh.worker.cache.meter import WarmUp
from kvmesh.worker.distributed.topology import Topology
from kvmesh.worker.executor.batching import BatchBuilder
from kvmesh.worker.kernels.interface import Batch
from kvmesh.worker.models.interface import DraftModel, Model
from kvmesh.worker.sampling.batch import sampling_bytes
from kvmesh.worker.scheduler.limits import Limits
from kvmesh.worker.scheduler.plan import DecodeInput, KVCacheHandle, StepMetadata
from kvmesh.worker.transfer.tiers.device import DeviceStores

_FIRST_PROMPT = 64  # tokens
_LONG_ENOUGH = 0.05  # seconds, of a step whose time says what prefill costs
_WORTH_REPEATING = 1.0  # seconds; in a longer step, what happens only once counts for little


class TrialSteps:
    """Its methods are collective."""

    def __init__(
        self,
        model: Model,
        topology: Topology,
        limits: Limits,
        stores: DeviceStores,
        builder: BatchBuilder,
    ) -> None:
        self._model, self._topology, self._limits = model, topology, limits
        self._stores, self._builder = stores, builder

    def largest(self, drafter: DraftModel | None, drafts_from_hidden: bool) -> None:
        """A full step and a full batch of logits."""
        limits = self._limits
        batch, hidden = self._forward(limits.step_tokens)
        if not self._topology.predicts:
            return
        logits = self._model.logits(hidden[: limits.decode_rows])
        logits.new_empty(sampling_bytes(*logits.shape), dtype=torch.uint8)
        if drafter:
            previous = hidden.clone() if drafts_from_hidden else None
            drafter.logits(drafter.forward(batch, self._stores.lanes, previous)[: limits.max_seqs])

    def warm_up(self, all_stages: Callable[[float], float]) -> WarmUp:
        """`all_stages` turns this rank's seconds into the group's, which are equal on all ranks."""

        def seconds(tokens: int) -> float:
            first = all_stages(self._seconds(tokens))  # which may compile, or fault pages in
            if first > _WORTH_REPEATING and tokens > 1 and not self._stores.hidden.rows.is_cuda:
                return first
            return min(first, all_stages(self._seconds(tokens)))

        step, most = seconds(1), min(self._limits.step_tokens, self._limits.max_model_len)
        prefill = seconds(tokens := min(_FIRST_PROMPT, most))
        while prefill < step + _LONG_ENOUGH and tokens < most:
            prefill = seconds(tokens := min(4 * tokens, most))
        return WarmUp(step, tokens, prefill)

    def _seconds(self, tokens: int) -> float:
        began = time.perf_counter()
        _, result = self._forward(tokens)
        if self._topology.predicts:
            result = self._model.logits(result[-1:])
        result[-1:, :1].tolist()  # waits for the device
        return time.perf_counter() - began

    def _forward(self, tokens: int) -> tuple[Batch, Tensor]:
        context, inputs = self._limits.max_model_len, []
        for first in range(0, tokens, context):
            length = min(context, tokens - first)
            cache, positions = KVCacheHandle(self._builder.scratch_row, 0), list(range(length))
            inputs.append(
                DecodeInput("", [0] * length, cache, None, positions, StepMetadata(0), None)
            )
        inputs.sort(key=lambda step: len(step.input_ids))
        batch, received = self._builder.batch(inputs), None
        if not self._topology.embeds:
            received = self._stores.hidden.rows.new_zeros((tokens, self._model.hidden_size))
        return batch, self._model.forward(batch, self._stores.lanes, received)
