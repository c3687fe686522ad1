"""A trace's request as the router and a simulated group see it: block numbers for tokens."""

from dataclasses import dataclass, field

from kvmesh.cluster.cache.hashing import HASH_BYTES, PrefixHashes
from kvmesh.cluster.cache.layout import CacheLayout
from kvmesh.cluster.index import Prompt
from kvmesh.simulate.cache import SimulatedSpan
from kvmesh.simulate.trace import TraceRequest

ROOT = b"root"


class _NumberedHashes(PrefixHashes):
    """The trace's block numbers stand in for hashes, since it has no tokens to hash."""

    def __init__(self, chain: list[bytes], length: int, block_size: int) -> None:
        self.root, self.block_size = ROOT, block_size
        self.blocks = chain[: length // block_size]
        self._length, self._last = length, chain[-1]

    def __len__(self) -> int:
        return self._length

    def ending_at(self, end: int) -> bytes:
        if end % self.block_size:
            return self._last if end == self._length else b"unknown"
        return super().ending_at(end)


class TracePrompt(Prompt):
    def __init__(self, request: TraceRequest, block_size: int) -> None:
        super().__init__(range(request.input_length))
        self.chain = [number.to_bytes(HASH_BYTES) for number in request.blocks]
        self._numbered = _NumberedHashes(self.chain, request.input_length, block_size)

    def hashes(self, layout: CacheLayout) -> PrefixHashes:
        return self._numbered


@dataclass(slots=True, eq=False)
class Sequence:
    number: int
    arrival: float
    chain: list[bytes]  # of the prompt, with its short last block
    input_length: int
    output_length: int
    lender: str | None = None
    prefill: "Sequence | None" = None  # its part on a prefill group, which is then the lender

    to_compute: int = 0  # prompt tokens; an estimate until it is admitted
    spans: list[SimulatedSpan] = field(default_factory=list)
    ready_at: float = 0.0  # when its cached blocks are all on the device
    cached_tokens: int = 0  # the next two are parts of this
    host_tokens: int = 0
    pulled_tokens: int = 0
    first_token: float = 0.0  # this and the next: on the replay's clock
    finish: float = 0.0
