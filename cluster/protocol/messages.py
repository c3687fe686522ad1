"""What a gateway and a group say to each other on their stream (see `wire`).

The gateway opens with `Hello`. The group answers with a `Snapshot`, then sends an `Update` for each
step that changed anything, and a `Heartbeat` every second from outside its step loop. What is
only in its disk cache the gateway asks for, a page at a time.
"""

from enum import StrEnum

from msgspec import Struct

from kvmesh.cluster.cache.identity import Tier
from kvmesh.cluster.cache.key import CacheKey, CacheScope
from kvmesh.cluster.cache.layout import CacheLayout
from kvmesh.cluster.model_files.adapter import Adapter
from kvmesh.cluster.model_files.model_text import ModelText
from kvmesh.cluster.model_files.served_model import ServedModel
from kvmesh.cluster.protocol.request import Deadline, Delta, GenerateRequest

PROTOCOL_VERSION = 9
HEARTBEAT_SECONDS = 1.0
# What both sides reckon with until it is measured: the host's rate over that of prefill, and a
# reply's tokens.
UNMEASURED_HOST_RATIO = 8.0
UNMEASURED_REPLY = 128
# Decoding a token costs one token's prefill, and as much again for each this many of context.
CONTEXT_PER_PREFILL_TOKEN = 600

ExpertTokens = dict[int, list[int]]  # by layer, then by expert: the tokens routed to it so far


class GroupState(StrEnum):
    STARTING = "starting"
    READY = "ready"
    DRAINING = "draining"
    ASLEEP = "asleep"


class RankInfo(Struct, frozen=True):
    rank: int
    pid: int
    node: str
    kv_heads: tuple[int, ...]
    layers: tuple[int, ...] = ()  # its stage's. `CacheLayout.rank_identity` gives its coordinates


class GroupInfo(Struct, frozen=True):
    """What stays the same for a loaded group's whole life."""

    id: str
    host: str  # the stream's address and secret
    port: int
    secret: str
    model: ServedModel
    layout: CacheLayout
    ranks: tuple[RankInfo, ...]
    vocab_size: int  # of the logits
    max_model_len: int  # prompt plus output; a sequence of this length always fits the pool
    pool_tokens: int
    pool_bytes: int  # over all ranks
    max_num_seqs: int
    device: str
    dtype: str
    kernels: str  # the tuned path, in words
    store_id: str | None = None  # of its disk cache folder
    peer_addresses: tuple[tuple[str, int], ...] = ()  # where each rank answers other groups
    peer_secret: str = ""
    quantization: str | None = None  # the checkpoint's method, or that of --quantization
    speculation: str | None = None  # the method of speculative decoding, unless it is off
    adapter_slots: int = 0
    adapter_rank: int = 0  # the largest that a slot holds
    generates: bool = True  # False if the checkpoint has no output head
    kernel_faults: dict[str, str] = {}  # why each of these GPU kernels failed its self-check


class Place(Struct, frozen=True, array_like=True, gc=False):
    lane: int
    tier: Tier
    slot: int  # the same on every rank; -1 on disk


class SpanRecord(Struct, frozen=True, array_like=True, gc=False):
    """All that one group holds of one span. As an event it replaces the previous record."""

    hash: bytes
    parent: bytes
    start: int  # a multiple of the block size
    end: int  # short of the next multiple where a prompt or a sequence ended
    session_id: int
    places: tuple[Place, ...]  # empty once the group has dropped the span


class DiskCursor(Struct, frozen=True, array_like=True):
    """How far the changes to a disk cache have been followed. It holds for all of its groups."""

    epoch: int = -1  # of the folder's index
    changed: int = 0
    gone: int = 0


class DiskChanges(Struct, frozen=True):
    cursor: DiskCursor  # after these
    anew: bool = False  # all that was known of the folder before is void
    more: bool = False
    records: list[SpanRecord] = []
    gone: list[bytes] = []
    spans: int = 0  # in the folder, of this cache format


class BlockCounts(Struct, frozen=True):
    """The device pool, in blocks of its size in tokens. total = free + cached + leased."""

    total: int = 0
    free: int = 0
    cached: int = 0
    leased: int = 0


class Rates(Struct, frozen=True):
    """Speeds that a group has measured on its own work. 0 means not measured yet."""

    step_seconds: float = 0.0  # a step without prefill, at the recent batch size
    prefill: float = 0.0  # this and the rest: tokens a second
    host: float = 0.0
    disk: float = 0.0
    pull: float = 0.0
    reply_tokens: float = 0.0  # the mean length of recent replies


class Counters(Struct):
    """Totals since the group started."""

    steps: int = 0
    prefill_tokens: int = 0  # that went through the decoder layers
    generated_tokens: int = 0
    pending_logit_hits: int = 0
    preemptions: int = 0
    pauses: int = 0  # apart from those: streams that were ahead, and kept their blocks
    evictions: int = 0  # blocks that left the device
    device_hit_tokens: int = 0  # cached prompt tokens, by where they were found
    host_hit_tokens: int = 0
    disk_hit_tokens: int = 0
    peer_hit_tokens: int = 0
    transfers: int = 0
    failed_transfers: int = 0
    drafts: int = 0  # one for each step of a sequence that verified any draft tokens
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    handover_tokens: int = 0  # pulled from the prefill groups that computed them; these are no hits
    early_handover_tokens: int = 0  # of those, asked for while their prompt was being computed

    @property
    def hit_tokens(self) -> dict[str, int]:
        """By where they were found."""
        return {
            "device": self.device_hit_tokens,
            "host": self.host_hit_tokens,
            "disk": self.disk_hit_tokens,
            "peer": self.peer_hit_tokens,
        }


class Queued(Struct, frozen=True, array_like=True, gc=False):
    """Prompt tokens that are still to be computed, and the seconds until they are due."""

    due: float
    tokens: int


class Waiter(Struct, frozen=True, array_like=True, gc=False):
    """A sequence that has nothing under way on its group, and so could as well be on another."""

    request_id: str
    seconds: float  # until its next token, if it stays
    lacking: int  # tokens of room that others must first give back


class Backlog(Struct, frozen=True, gc=False):
    """A group's sequences that have deadlines, and wait for room or for their prefill."""

    queue: tuple[Queued, ...] = ()  # in the order of service
    waiters: tuple[Waiter, ...] = ()  # the first few
    overdue: float = 0.0  # seconds, of the one that is furthest past its deadline


class AdapterLoad(Struct, frozen=True, gc=False):
    """A group's slots for adapters."""

    resident: tuple[str, ...] = ()  # the digests of those that are loaded, or being loaded
    idle_slots: int = 0  # that could take another at once
    empty_slots: int = 0  # of those, the ones that would displace none
    load_seconds: float = 0.0  # 0 means not measured yet
    loads: int = 0  # this and the next: since the group started
    failures: int = 0


class Load(Struct, frozen=True):
    state: GroupState = GroupState.READY
    running: int = 0  # sequences
    waiting: int = 0
    queued_tokens: int = 0  # uncached prompt tokens still to compute, running and waiting
    blocks: BlockCounts = BlockCounts()
    host_blocks: int = 0
    disk_blocks: int = 0
    rates: Rates = Rates()
    counters: Counters | None = None
    expected: int = 0  # of `waiting`, those whose prompts are still on a prefill group
    waiting_tokens: int = 0  # the room that the waiting sequences have yet to get
    pause_tokens: int = 0  # how much of paused streams the host tier can keep
    backlog: Backlog = Backlog()
    adapters: AdapterLoad | None = None


class _Tagged(Struct, tag=True, omit_defaults=True):
    pass


class Hello(_Tagged):
    secret: str
    version: int
    only_text: bool = False  # answer with `ModelTextReply`, and begin no stream


class Submit(_Tagged):
    """Start a request, or continue one that another group began."""

    request: GenerateRequest
    resume: dict[int, list[int]] | None = None  # unfinished choices and their output so far
    pull_from: str | None = None  # a group that holds more of the prompt than this one
    cleared: bool = False  # it began before its cache key's last clear, and must leave no blocks
    deadline: Deadline | None = None  # with none, it is served in the order of arrival


class Expect(_Tagged):
    """Another group prefills a request, whose `Submit` will follow. Pull its blocks meanwhile."""

    request_id: str
    prompt: list[int]
    cache_key: CacheKey
    choices: int
    source: str
    sealed: int = 0  # tokens of the prompt that the source has already
    migrating: bool = False  # the source decodes it, and `prompt` is its text so far
    adapter: Adapter | None = None


class Sealed(_Tagged):
    """The source of an expected request has that many of its tokens by now."""

    request_id: str
    tokens: int


class Cancel(_Tagged):
    """The group sends nothing more for what is cancelled, and keeps nothing for a hand-over."""

    request_id: str
    choice: int | None = None  # None is all


class Recall(_Tagged):
    """Seal all that is computed of a request, and end it with `Finish.RECALLED`."""

    request_id: str


class Parting(_Tagged):
    """To a draining group: the gateway has heard the end of all that it sent there."""


class WantSnapshot(_Tagged):
    pass


class Clear(_Tagged):
    """Drop blocks in every tier. Answered by `Cleared`, after the events it caused."""

    call_id: int
    key: CacheScope  # None is all


class ListDisk(_Tagged):
    """Answered by `DiskListed`."""

    call_id: int
    after: DiskCursor


class Copies(_Tagged):
    """Advice for eviction: which of the group's spans are spare copies, or are so no longer."""

    spare: list[bytes] = []
    sole: list[bytes] = []


class Snapshot(_Tagged):
    next_event: int
    records: list[SpanRecord]
    load: Load


class Update(_Tagged):
    """Apply `events` before `deltas`, so that a client's follow-up finds the blocks."""

    first_event: int  # the number of events[0], or of the next event if there are none
    events: list[SpanRecord]
    deltas: list[Delta]
    load: Load
    submits: int  # how many `Submit`s and `Expect`s of this connection `load` accounts for


class Cleared(_Tagged):
    call_id: int
    spans: int
    whole: bool = True  # False if files are left on disk


class DiskListed(_Tagged):
    call_id: int
    changes: DiskChanges


class ModelTextReply(_Tagged):
    text: ModelText


class Heartbeat(_Tagged):
    sent: float = 0.0  # on the group's monotonic clock
    experts: ExpertTokens | None = None  # if they have changed since the last one


ToGroup = (
    Hello
    | Submit
    | Expect
    | Sealed
    | Cancel
    | Recall
    | Parting
    | WantSnapshot
    | Clear
    | Copies
    | ListDisk
)
ToGateway = Snapshot | Update | Cleared | DiskListed | ModelTextReply | Heartbeat
