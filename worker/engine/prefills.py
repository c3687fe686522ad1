"""A gateway's requests that this group only prefills: each choice ends with its first token.

The prompt's blocks then stay leased until the gateway cancels the request, which it does once the
decoding group has them. The next prompt could otherwise evict those that are still to be pulled.
"""

from collections.abc import Sequence

from kvmesh.cluster.protocol.request import Delta, Finish
from kvmesh.worker.cache.blocks import Block, BlockCache
from kvmesh.worker.scheduler.sequence import BatchSeq


class Prefills:
    def __init__(self, cache: BlockCache) -> None:
        self._cache = cache
        self._kept: dict[str, list[Block]] = {}  # by request id

    def __len__(self) -> int:
        return len(self._kept)

    def begin(self, seqs: Sequence[BatchSeq]) -> None:
        for seq in seqs:
            seq.max_tokens = min(seq.max_tokens, seq.n_gen + 1)

    def ended(self, seq: BatchSeq, delta: Delta) -> None:
        """Call before the next step is scheduled. A reply that really ends keeps its finish."""
        request, cache = seq.request, self._cache
        if delta.finish is not Finish.LENGTH or seq.n_gen >= request.sampling.max_tokens:
            return
        delta.finish = Finish.PREFILLED
        if request.request_id not in self._kept and not seq.cleared:
            match = cache.match(seq.hashes, len(request.prompt))
            blocks = list(match.blocks(cache.layout))
            hidden = len(cache.layout.lanes) - 1
            if blocks and blocks[-1][0].device[hidden]:
                blocks.append((blocks[-1][0], hidden))
            cache.lease_all(blocks)
            self._kept[request.request_id] = blocks

    def release(self, request_id: str) -> None:
        self._cache.release_all(self._kept.pop(request_id, []))

    def release_all(self) -> None:
        for request_id in list(self._kept):
            self.release(request_id)
