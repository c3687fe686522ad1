"""One rank's shard of a decoder of any family: embeddings, a stack of blocks, the output head."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from kvmesh.cluster.cache.layout import Lane
from kvmesh.worker.kernels.batch import Batch
from kvmesh.worker.kernels.interface import PLAIN, SlotStore, Storage
from kvmesh.worker.kernels.quantized import same_values
from kvmesh.worker.models.adapter_weights import AdapterWeights
from kvmesh.worker.models.family import Family
from kvmesh.worker.models.progress import with_bar
from kvmesh.worker.models.stack import Stack
from kvmesh.worker.models.weight import Linear, Table
from kvmesh.worker.models.weight_slicer import WeightSlicer, span


class Decoder:
    """Implements `Model`, or with a `target` `DraftModel`."""

    embeddings: Table  # only where they are used
    head: Linear  # only in the last stage
    adapters: AdapterWeights | None = None

    def __init__(
        self,
        family: Family,
        shard: WeightSlicer,
        progress: Callable[[str], None],
        target: "Decoder | None" = None,
        headed: bool = False,
    ) -> None:
        """Its lanes and layers are numbered after a `target`'s, and its logits are as wide.

        If it is `headed`, the last stage has the embeddings too, for a draft head.
        """
        self._topology = topology = shard.topology
        self.hidden_size, self.layer_count = family.hidden_size, family.num_hidden_layers
        self.vocab_size: int = target.vocab_size if target else family.vocab_size
        self.vocab_range = own = topology.share(self.vocab_size)
        self.positions = shard.positions
        self._kernels = shard.kernels
        self._logit_cap = family.logit_cap()
        self._rows = range(own.start, min(own.stop, family.vocab_size))
        self._load_vocabulary(shard, family, topology.embeds or (headed and topology.predicts))
        self._positions: Table | None = None  # every rank holds them all
        if topology.embeds and (name := family.learned_positions):
            self._positions = shard.rows(name, family.max_position_embeddings).table(shard.kernels)
        inputs = family.layer_inputs()
        self._begin_layer_inputs = inputs.load(shard) if inputs else None

        first_layer, first_lane = (target.layer_count, len(target.lanes)) if target else (0, 0)
        layers = {first_layer + index: family.layer(index) for index in topology.all_layers}
        title = "loading the draft model" if target else "loading weights"
        scopes = [(first_layer + index, f"layers.{index}") for index in topology.layers]
        norm = family.final_norm() if topology.predicts else None
        self.expert_counts: dict[int, Tensor] = {}
        if target is None and topology.tensor.rank == 0:
            shard = replace(shard, expert_counts=self.expert_counts)
        self._stack = Stack(shard, layers, with_bar(scopes, title, progress), norm, first_lane)
        self.lanes: tuple[Lane, ...] = self._stack.lanes

    def _load_vocabulary(self, shard: WeightSlicer, family: Family, embeds: bool) -> None:
        names, tied = ["embed_tokens", "lm_head"], family.tie_word_embeddings
        if tied:
            # Either copy may be missing. If both are there and differ, both count.
            names = [name for name in names if shard.has(f"{name}.weight")] or names
        predicts = shard.topology.predicts
        names = [*dict.fromkeys([*names[:1] * embeds, *names[-1:] * predicts])]
        weights = [shard.rows(name, family.vocab_size, span(self._rows)) for name in names]
        shared = len(weights) <= 1 or (tied and same_values(*(w.widened() for w in weights)))
        reused, shape = embeds and predicts and shared, (family.vocab_size, family.hidden_size)
        head = shard.origin("lm_head", shape, span(self._rows))
        if embeds:
            self.embeddings = weights[0].table(shard.kernels, head if reused else None)
        if reused:
            self.head = self.embeddings.linear
        elif predicts:
            self.head = replace(weights[-1], origin=head).linear(shard.kernels)

    def new_store(
        self, lane: int, slots: int, block_size: int, storage: Storage = PLAIN
    ) -> SlotStore:
        return self._stack.new_store(lane, slots, block_size, storage)

    def forward(
        self, batch: Batch, stores: Sequence[SlotStore], previous: Tensor | None = None
    ) -> Tensor:
        if previous is not None:
            return self._stack(previous, batch, stores)
        own = self.embeddings.embed(batch.token_ids, self.vocab_range.start)
        residual = self._topology.tensor.all_reduce(own)
        if self._positions is not None:
            residual = self._kernels.add(residual, self._positions.embed(batch.positions, 0))
        if self._begin_layer_inputs is not None:
            self._begin_layer_inputs(residual, batch)
        return self._stack(residual, batch, stores)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.head(hidden)
        if self._logit_cap is not None:
            logits.div_(self._logit_cap).tanh_().mul_(self._logit_cap)
        if missing := len(self.vocab_range) - len(self._rows):
            logits = F.pad(logits, (0, missing), value=-math.inf)
        return logits
