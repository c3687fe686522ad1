"""What the block cache asks the ranks to do with their memory, and what they report back."""

from typing import NamedTuple

from msgspec import Struct

from kvmesh.cluster.cache.hashing import TOKEN_BYTES
from kvmesh.cluster.cache.identity import Tier
from kvmesh.cluster.cache.key import CacheScope


class RecurrentStateHandle(Struct, array_like=True, gc=False):
    slots: list[tuple[int, int]]  # lane, slot
    spares: dict[int, list[int]] = {}  # by lane: the slot for the state after each draft


class TableWrite(Struct, array_like=True, gc=False):
    lane: int
    row: int
    column: int
    slots: list[int]


class SpanInfo(Struct, frozen=True, array_like=True, gc=False):
    """All about a span that travels with its bytes."""

    hash: bytes
    parent: bytes
    root: bytes
    start: int
    tokens: bytes
    session_id: int
    uses: int = 0
    last_used: float = 0.0

    @property
    def length(self) -> int:
        return len(self.tokens) // TOKEN_BYTES


class Stored(NamedTuple):
    """A span in the disk cache."""

    span: SpanInfo
    lanes: int  # a bit mask


class BlockRef(Struct, frozen=True, array_like=True, gc=False):
    """One lane of a span, and where to read it."""

    span: SpanInfo
    lane: int
    tier: Tier
    slot: int


class Demote(Struct, tag=True, array_like=True, gc=False):
    lane: int
    device_slot: int
    host_slot: int
    span: bytes  # its hash
    host_pages: list[int]  # of which the host slot is made


class Save(Struct, tag=True, array_like=True, gc=False):
    block: BlockRef


class Copy(Struct, tag=True, array_like=True, gc=False):
    lane: int
    source: int
    target: int


class Remap(Struct, tag=True, array_like=True, gc=False):
    """From now on a device slot is made of these pages, which may have been another lane's."""

    lane: int
    slot: int
    pages: list[int]


class CatchUp(Struct, array_like=True, gc=False):
    """The draft model takes in tokens that the served model has already computed."""

    row: int
    start: int
    tokens: bytes
    state: RecurrentStateHandle | None


def milestone(plan: int, computed: bool) -> int:
    """How far a rank has got: through the cache work of a plan, or through its step as well."""
    return 2 * plan + computed


class Lender(Struct, frozen=True):
    group: str
    ranks: int
    milestone: int  # its ranks hold the blocks once they have reached this
    timeout: float
    cuts: tuple[int, ...] = ()  # as in its `CacheLayout`


class Fetch(Struct):
    """Fill device slots from a lower tier or a peer, beside the steps."""

    job: int
    blocks: list[BlockRef]
    targets: list[int]
    lender: Lender | None = None


class Sweep(Struct):
    """Delete from the disk cache."""

    job: int
    key: CacheScope  # whose blocks; None is all


class CacheWork(Struct, omit_defaults=True):
    """Done before the forward pass, in the order of these fields and of each list."""

    catch_ups: list[CatchUp] = []  # by the block tables as they were before this plan
    # Lane and slot of fetched blocks that are the same on every rank of a stage. Only its first
    # stores and moves those outside the device, and then broadcasts them.
    spreads: list[tuple[int, int]] = []
    exports: list[Demote | Save] = []
    copies: list[Copy | Remap] = []
    fetches: list[Fetch] = []
    sweeps: list[Sweep] = []

    def __bool__(self) -> bool:
        moves = self.spreads or self.exports or self.copies or self.fetches
        return bool(moves or self.sweeps or self.catch_ups)


class AdapterLoaded(Struct, array_like=True):
    slot: int
    problem: str | None = None


class Report(Struct, omit_defaults=True):
    """News of a rank's background work."""

    job: int | None = None  # a fetch or sweep that has ended
    failed: list[int] = []  # a fetch's blocks that did not arrive; [0] if a sweep left files
    saves: int = 0  # how many more `Save`s have been dealt with
    found: list[tuple[SpanInfo, int]] = []  # spans and lanes whose shard is now on disk
    lost: list[tuple[bytes, int]] = []
    refused: list[tuple[bytes, int]] = []  # saves that failed, as on a full disk
    adapter: AdapterLoaded | None = None
