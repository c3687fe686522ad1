"""One choice of one request, as the scheduler sees it."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from kvmesh.cluster.cache.hashing import PrefixHashes
from kvmesh.cluster.protocol.request import Finish, GenerateRequest, TokenScore
from kvmesh.worker.cache.blocks import Block, Need
from kvmesh.worker.cache.meter import Source
from kvmesh.worker.cache.spans import Span
from kvmesh.worker.cache.table import BlockTable
from kvmesh.worker.sampling.interface import Sampler, Stage


@dataclass(slots=True)
class PrefixWait:
    """A waiting sequence's deadline for a prefix that is on its way."""

    reached: int  # how much of the prefix had come when the deadline was set
    deadline: float
    late: bool = False  # from then on it computes all that is not on the device


@dataclass(frozen=True, slots=True)
class Shortage:
    """The room that a waiting sequence did not find."""

    need: Need
    early: bool  # it was to promote its prefix, not to start


@dataclass(slots=True)
class Due:
    """A sequence's `Deadline`, on its group's clock."""

    at: float  # of its next token
    token_seconds: float
    last_resort: float
    pauses: bool
    urgent_at: float = 0.0  # while it waits: from then on, streams pause to make room for it
    lets_pass: bool = True  # until then, those that find room may start before it


@dataclass(eq=False, slots=True)
class BatchSeq:
    """A sequence has tokens that are known and `pos` of them computed. Steps close the gap.

    `out`, `pos` and `hashes` hold only what is committed. `scheduled` runs ahead of them.
    """

    seq_id: int
    request: GenerateRequest
    choice: int
    sampler: Sampler
    hashes: PrefixHashes  # of the prompt, and of `out` as far as `hash_output` has seen it
    max_tokens: int
    turn: float  # the lower, the sooner it is served and the later it is preempted
    out: list[int] = field(default_factory=list)
    pos: int = 0  # the next KV position
    logits_idx: int = -1  # its row in the logits of its latest step in flight
    finish: Finish | None = None
    stop_tokens: frozenset[int] = frozenset()
    due: Due | None = None
    slot: int | None = None  # of its adapter, once it may start with that

    table: BlockTable | None = None  # from its start until its last step has been collected
    in_flight: int = 0  # its steps that are not committed yet
    scheduled: int = 0  # the next KV position after those
    verifying: bool = False  # its step in flight has drafts, so where it goes on is not known yet
    yielding: bool = False  # it gets no more steps, and is preempted when it has none in flight
    prefilling: bool = False  # it runs, and the tokens that it started with are not all computed
    checkpoints: set[int] = field(default_factory=set)  # positions that others will go on from
    started_at: float | None = None  # when it first ran
    pulled_at: float | None = None  # when a pull of its prefix began
    cached_tokens: int | None = None  # set when it first runs
    prompt_scores: list[TokenScore] | None = None  # gathered so far, if they are wanted
    pooled: bytes | None = None  # likewise
    pooled_to: int = 0
    announced: bool = False  # its first delta has gone out
    cleared: bool = False  # its cache key was cleared after it came, so it adds nothing to it

    # While it waits:
    expected: int = 0  # tokens that it will probably not have to compute
    pinned: list[Block] = field(default_factory=list)  # its match, while part of that is fetched
    fetched: list[Counter[Source]] = field(default_factory=list)  # tokens, for each fetch
    fetches: int = 0
    wait: PrefixWait | None = None
    pull: Callable[[], None] | None = None  # begins the pull of its prefix, once there is room
    paused_at: Span | None = None  # the last span of a stream that pauses
    # What its last match found, so that it is not matched again until that may have changed:
    awaits: "PrefixHashes | BatchSeq | None" = None  # the pull or the sequence with its prefix
    lacks: Shortage | None = None
    promoted: bool = False  # it has had its early look at the lower tiers

    @property
    def chain(self) -> Sequence[Stage]:
        return self.sampler.chain

    @property
    def n_gen(self) -> int:
        return len(self.out)

    @property
    def active(self) -> bool:
        """Whether it is in the running batch."""
        return self.table is not None and self.finish is None

    @property
    def lacks_adapter(self) -> bool:
        return self.slot is None and self.request.adapter is not None

    @property
    def known(self) -> int:
        return len(self.request.prompt) + len(self.out)

    @property
    def reuse_limit(self) -> int | None:
        """The first position that is still to be scored or pooled, and so must be computed."""
        if (scores := self.prompt_scores) is not None:
            scored = self.request.sampling.score_from - 1 + len(scores)
            return scored if scored + 1 < len(self.request.prompt) else None
        if self.request.pooling is None or (first := self.request.reads_from) is None:
            return None
        return max(first, self.pooled_to)

    def hash_output(self) -> None:
        """Bring `hashes` up to date. Only sealing and matching need that, so most steps skip it."""
        self.hashes.extend(self.tokens(len(self.hashes), self.known))

    def tokens(self, start: int, end: int) -> list[int]:
        prompt = self.request.prompt
        if start >= len(prompt):
            return self.out[start - len(prompt) : end - len(prompt)]
        tokens = prompt[start:end]
        tokens.extend(self.out[: max(0, end - len(prompt))])
        return tokens
