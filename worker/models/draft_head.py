"""One rank's shard of an MTP head: one more layer, which guesses a token further than its model."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kvmesh.worker.kernels.batch import Batch
from kvmesh.worker.kernels.interface import PLAIN, SlotStore, Storage
from kvmesh.worker.kernels.quantized import same_values, widened
from kvmesh.worker.models.decoder import Decoder
from kvmesh.worker.models.layers.head import Head
from kvmesh.worker.models.stack import Stack
from kvmesh.worker.models.weight import Weight
from kvmesh.worker.models.weight_slicer import WeightSlicer, span
from kvmesh.worker.quant.source import WeightSource

_COMPARED_AT_ONCE = 1 << 24  # weights


class DraftHead:
    """Implements `DraftModel`. Ranks split its projection by input."""

    def __init__(
        self, head: Head, shard: WeightSlicer, stored: WeightSource | None, target: Decoder
    ) -> None:
        """`stored` are the weights before any `--quantization`, or None if they are random."""
        self.hidden_size, self.vocab_range = target.hidden_size, target.vocab_range
        self._kernels, self._all_reduce = shard.kernels, shard.topology.tensor.all_reduce
        layer, holds = target.layer_count, shard.topology.predicts  # it is in the last stage
        scopes, norm = ([(layer, head.scope)], head.final_norm) if holds else ([], None)
        self._stack = Stack(shard, {layer: head.blocks}, scopes, norm, len(target.lanes))
        self.lanes = self._stack.lanes
        if not holds:
            return

        def own_table(name: str, *usual: str) -> Weight | None:
            if stored is None or not stored.has(f"{name}.weight"):
                return None
            original = next(each for each in usual if stored.has(f"{each}.weight"))
            if _repeats(stored, name, original, target):
                return None
            return shard.rows(name, target.vocab_size, span(target.vocab_range))

        embeddings = own_table(head.embeddings, "embed_tokens", "lm_head")
        self._embeddings = embeddings.table(shard.kernels) if embeddings else target.embeddings
        output = own_table(head.output, "lm_head", "embed_tokens")
        self._output = output.linear(shard.kernels) if output else target.head
        self._embedding_norm = head.embedding_norm.load(shard, shard.hidden)
        self._hidden_norm = head.hidden_norm.load(shard, shard.hidden)
        self._inputs = shard.share(2 * shard.hidden, f"{head.projection}.weight")
        self._project = shard.output(head.projection, 2 * shard.hidden, self._inputs)

    def new_store(
        self, lane: int, slots: int, block_size: int, storage: Storage = PLAIN
    ) -> SlotStore:
        return self._stack.new_store(lane, slots, block_size, storage)

    def forward(
        self, batch: Batch, stores: Sequence[SlotStore], previous: Tensor | None = None
    ) -> Tensor:
        assert previous is not None
        tokens = self._all_reduce(self._embeddings.embed(batch.token_ids, self.vocab_range.start))
        halves = self._embedding_norm(tokens, None), self._hidden_norm(previous, None)
        pairs = self._kernels.concat(*halves, 1)
        return self._stack(self._all_reduce(self._project(pairs[:, self._inputs])), batch, stores)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._output(hidden)


def _repeats(stored: WeightSource, name: str, original: str, target: Decoder) -> bool:
    """Whether two tables agree in this rank's rows."""
    shape, own = (target.vocab_size, target.hidden_size), target.vocab_range
    step = max(1, _COMPARED_AT_ONCE // target.hidden_size)

    def piece(table: str, first: int) -> Tensor:
        rows = span(own[first : first + step])
        return widened(stored.matrix(f"{table}.weight", shape, (rows,), torch.float32, False))

    return all(same_values(piece(name, n), piece(original, n)) for n in range(0, len(own), step))
