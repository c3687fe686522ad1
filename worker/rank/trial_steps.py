"""Steps on scratch blocks, before a group serves: to see what they call, and what they take."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from kvmesh.worker.cache.meter import WarmUp
from kvmesh.worker.distributed.topology import Topology
from kvmesh.worker.executor.batching import BatchBuilder
from kvmesh.worker.kernels.batch import Batch
from kvmesh.worker.models.interface import DraftModel, Model
from kvmesh.worker.sampling.batch import sampling_bytes
from kvmesh.worker.scheduler.limits import Limits
from kvmesh.worker.scheduler.plan import DecodeInput, KVCacheHandle, StepMetadata
from kvmesh.worker.transfer.tiers.device import DeviceStores

_FIRST_PROMPT = 64  # tokens
_LONG_ENOUGH = 0.05  # seconds, of a step whose time says what prefill costs
_WORTH_REPEATING = 1.0  # seconds; in a longer step, what happens only once counts for little


@dataclass(frozen=True)
class TrialSteps:
    """Its methods are collective."""

    model: Model
    topology: Topology
    limits: Limits
    stores: DeviceStores
    builder: BatchBuilder
    drafter: DraftModel | None = None
    drafts_from_hidden: bool = False

    def smallest(self) -> None:
        """A decode and a chunk."""
        for tokens in (1, min(2, self.limits.step_tokens)):
            self._through_all(self._batch(tokens))

    def largest(self) -> None:
        """A full step and a full batch of logits."""
        self._through_all(self._batch(self.limits.step_tokens), sampled=True)

    def decodes(self, count: int) -> None:
        """The layers alone."""
        self._forward(self._batch(count, each=1))

    def standing(self) -> tuple[Callable[[], Tensor], Callable[[], None]]:
        """A decode step that reads fixed addresses, and a way to change what they hold."""
        batch = self._batch(min(2, self.limits.step_tokens), each=1)
        received = self.stores.hidden.rows.new_zeros((batch.decodes, self.model.hidden_size))

        def step() -> Tensor:
            previous = None if self.topology.embeds else received.clone()
            return self.model.forward(batch, self.stores.lanes, previous)

        def change() -> None:  # alike in both rows, which write to one slot
            batch.token_ids.fill_(self.model.vocab_size // 2)
            received.copy_(torch.arange(received.shape[1], device=received.device).cos())

        return step, change

    def warm_up(self, all_stages: Callable[[float], float]) -> WarmUp:
        """`all_stages` turns this rank's seconds into the group's, which are equal on all ranks."""

        def seconds(tokens: int) -> float:
            first = all_stages(self._seconds(tokens))  # which may compile, or fault pages in
            if first > _WORTH_REPEATING and tokens > 1 and not self.stores.hidden.rows.is_cuda:
                return first
            return min(first, all_stages(self._seconds(tokens)))

        step, most = seconds(1), min(self.limits.step_tokens, self.limits.max_model_len)
        prefill = seconds(tokens := min(_FIRST_PROMPT, most))
        while prefill < step + _LONG_ENOUGH and tokens < most:
            prefill = seconds(tokens := min(4 * tokens, most))
        return WarmUp(step, tokens, prefill)

    def _seconds(self, tokens: int) -> float:
        began = time.perf_counter()
        result = self._forward(self._batch(tokens))
        if self.topology.predicts:
            result = self.model.logits(result[-1:])
        result[-1:, :1].cpu()  # waits for the device
        return time.perf_counter() - began

    def _through_all(self, batch: Batch, sampled: bool = False) -> None:
        """The layers, the head and any drafter. Then once more with adapters, if it takes any."""
        limits, adapters = self.limits, self.model.adapters
        for bank in (None, adapters.bank) if adapters else (None,):
            with bank.applied(batch.token_rows) if bank else nullcontext():
                hidden = self._forward(batch)
            if not self.topology.predicts:
                continue
            with bank.applied(batch.token_rows[: limits.decode_rows]) if bank else nullcontext():
                logits = self.model.logits(hidden[: limits.decode_rows])
            logits.new_empty(sampling_bytes(*logits.shape) * sampled, dtype=torch.uint8)
            if (drafter := self.drafter) and not bank:
                previous = hidden.clone() if self.drafts_from_hidden else None
                drafter.logits(
                    drafter.forward(batch, self.stores.lanes, previous)[: limits.max_seqs]
                )

    def _batch(self, tokens: int, each: int = 0) -> Batch:
        """Sequences of that many tokens each, or as long as they can be."""
        each, inputs = each or self.limits.max_model_len, []
        for first in range(0, tokens, each):
            length = min(each, tokens - first)
            cache, positions = KVCacheHandle(self.builder.scratch_row, 0), list(range(length))
            inputs.append(
                DecodeInput("", [0] * length, cache, None, positions, StepMetadata(0), None)
            )
        inputs.sort(key=lambda step: len(step.input_ids))
        return self.builder.batch(inputs)

    def _forward(self, batch: Batch) -> Tensor:
        received, shape = None, (len(batch.positions), self.model.hidden_size)
        if not self.topology.embeds:
            received = self.stores.hidden.rows.new_zeros(shape)
        return self.model.forward(batch, self.stores.lanes, received)
