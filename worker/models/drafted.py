"""A model and its drafter, as one model to the cache."""

from collections.abc import Sequence

from torch import Tensor

from kvmesh.worker.kernels.batch import Batch
from kvmesh.worker.kernels.interface import PLAIN, SlotStore, Storage
from kvmesh.worker.models.decoder import Decoder
from kvmesh.worker.models.draft_head import DraftHead


class Drafted:
    """Implements `Model`: it computes as the target does, and has the lanes of both."""

    def __init__(self, target: Decoder, drafter: Decoder | DraftHead) -> None:
        self._target, self.drafter = target, drafter
        self.first_lane = len(target.lanes)  # of the drafter
        self.lanes = (*target.lanes, *drafter.lanes)
        self.hidden_size, self.expert_counts = target.hidden_size, target.expert_counts
        self.adapters = target.adapters
        self.vocab_size, self.vocab_range = target.vocab_size, target.vocab_range

    def new_store(
        self, lane: int, slots: int, block_size: int, storage: Storage = PLAIN
    ) -> SlotStore:
        if lane < self.first_lane:
            return self._target.new_store(lane, slots, block_size, storage)
        return self.drafter.new_store(lane - self.first_lane, slots, block_size, storage)

    def forward(
        self, batch: Batch, stores: Sequence[SlotStore], previous: Tensor | None = None
    ) -> Tensor:
        return self._target.forward(batch, stores, previous)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._target.logits(hidden)
