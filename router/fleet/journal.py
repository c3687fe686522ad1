"""A gateway's recent past, for operators: decisions, events and hot prefixes. It holds no text."""

import heapq
import logging
from collections import deque
from enum import StrEnum

from msgspec import Struct

from kvmesh.cluster.cache.hashing import PrefixHashes
from kvmesh.cluster.clock import Clock
from kvmesh.router.routing import Candidate, Decision

log = logging.getLogger(__name__)

RECENT = 40  # decisions, and events
_CANDIDATES = 6
_FIRST_TOKENS = 256
_PREFIXES = 128
_HALF_LIFE_SECONDS = 300.0


class EventKind(StrEnum):
    STARTING = "starting"
    JOINED = "joined"
    DRAINING = "draining"
    LEFT = "left"
    LOST = "lost"
    FAILOVER = "failover"
    SCALE = "scale"
    REFUSED = "refused"
    VERSION = "version"
    ADAPTER = "adapter"


class ClusterEvent(Struct, frozen=True):
    time: float
    kind: EventKind
    text: str


class Routing(Struct):
    """One decision, and then what came of it."""

    time: float
    request_id: str
    prompt_tokens: int
    group: str
    resumed: bool
    candidates: list[Candidate]  # the chosen one, then the cheapest others
    cached_tokens: int | None = None
    first_token: float | None = None  # seconds
    outcome: str = "running"
    decode_group: str | None = None  # if `group` only prefills it


class HotPrefix(Struct):
    hash: bytes  # of its last span
    tokens: int
    hits: int = 0
    last_hit: float = 0.0
    heat: float = 0.0  # tokens saved, as of `last_hit`; older hits count for less

    def heat_at(self, now: float) -> float:
        return self.heat * 0.5 ** (max(0.0, now - self.last_hit) / _HALF_LIFE_SECONDS)


class Journal:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.events: deque[ClusterEvent] = deque(maxlen=RECENT)
        self.routings: deque[Routing] = deque(maxlen=RECENT)
        self.first_tokens: deque[tuple[float, float]] = deque(maxlen=_FIRST_TOKENS)  # when, seconds
        self._prefixes: dict[bytes, HotPrefix] = {}

    def note(self, kind: EventKind, text: str) -> None:
        self.events.append(ClusterEvent(self._clock.time(), kind, text))
        grave = kind in (EventKind.LOST, EventKind.REFUSED)
        log.log(logging.WARNING if grave else logging.INFO, "%s", text)

    def first_token(self, seconds: float) -> None:
        self.first_tokens.append((self._clock.time(), seconds))

    def routed(
        self, request_id: str, decision: Decision, hashes: PrefixHashes, resumed: bool
    ) -> Routing:
        now = self._clock.time()
        candidates = heapq.nsmallest(
            _CANDIDATES, decision.candidates, key=lambda c: (c.group != decision.group, c.cost)
        )
        routing = Routing(now, request_id, decision.prompt_len, decision.group, resumed, candidates)
        self.routings.append(routing)
        shared = max(candidate.match.matched_len for candidate in decision.candidates)
        if shared and not resumed:
            self._hit(hashes.ending_at(shared), shared, now)
        return routing

    def hottest(self, count: int) -> list[HotPrefix]:
        now = self._clock.time()
        return heapq.nlargest(count, self._prefixes.values(), key=lambda p: p.heat_at(now))

    def _hit(self, span: bytes, tokens: int, now: float) -> None:
        prefix = self._prefixes.get(span)
        if prefix is None:
            if len(self._prefixes) >= 2 * _PREFIXES:
                self._prefixes = {kept.hash: kept for kept in self.hottest(_PREFIXES)}
            prefix = self._prefixes[span] = HotPrefix(span, tokens)
        prefix.heat = prefix.heat_at(now) + tokens
        prefix.hits += 1
        prefix.last_hit = now
