"""What the engine needs from a model."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from kvmesh.cluster.cache.layout import Lane
from kvmesh.worker.kernels.batch import Batch
from kvmesh.worker.kernels.interface import PLAIN, SlotStore, Storage
from kvmesh.worker.models.adapter_weights import AdapterWeights


class Model(Protocol):
    """One rank's shard of a decoder."""

    lanes: tuple[Lane, ...]  # full, windowed, then state lanes; after them a drafter's, likewise
    hidden_size: int
    vocab_size: int
    vocab_range: range  # this rank's columns of the logits: `topology.share(vocab_size)`
    # By layer, int64 [experts]: the tokens routed to each. Only a stage's first rank has any.
    expert_counts: dict[int, Tensor]
    adapters: AdapterWeights | None  # None unless it is to take any

    def new_store(
        self, lane: int, slots: int, block_size: int, storage: Storage = PLAIN
    ) -> SlotStore: ...

    def forward(
        self, batch: Batch, stores: Sequence[SlotStore], previous: Tensor | None = None
    ) -> Tensor:
        """[outputs, hidden] after the final norm, the same on every rank of a stage. Collective.

        Any stage but the last gives [T, hidden] instead, which the next overwrites as `previous`.
        """

    def logits(self, hidden: Tensor) -> Tensor:
        """[n, hidden] -> [n, len(vocab_range)], in the activation type."""


class DraftModel(Protocol):
    """One rank's shard of a draft model or an MTP head. Its lanes follow its target's."""

    hidden_size: int
    vocab_range: range  # the target's

    def forward(
        self, batch: Batch, stores: Sequence[SlotStore], previous: Tensor | None = None
    ) -> Tensor:
        """As `Model.forward`. `stores` and the batch's tables are those of all lanes.

        A head needs `previous`, [T, hidden]: for the token at position p, the target's result at
        p - 1, or its own when it drafts on. It caches the pair at p. A draft model takes None.
        """

    def logits(self, hidden: Tensor) -> Tensor:
        """[n, hidden] -> [n, len(vocab_range)]. Columns that it lacks are -inf."""
