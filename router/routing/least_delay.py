"""The `kvmesh` policy: send a request where it waits least and delays the others least.

A candidate's cost, in seconds, adds up
- the request's own wait: for the prefill queued there, for its cached blocks, for its own prefill;
- the delay to others: its prefill holds up whoever comes next, and its prefill, transfers and
  decoding slow the sequences that are there already;
- memory: its prompt, weighed by how full the pool is, any room that is lacking, and a second copy;
- loading its adapter, where that is in no slot;
- the deadlines that it would miss there, its own or others'.

Nearly equal loads count as equal, so that among them even a short match decides.
"""

from dataclasses import dataclass

from kvmesh.cluster.cache.format import CacheFormat
from kvmesh.cluster.index import NO_MATCH
from kvmesh.cluster.protocol.messages import CONTEXT_PER_PREFILL_TOKEN, UNMEASURED_REPLY
from kvmesh.router.routing.decision import Candidate
from kvmesh.router.routing.forecast import forecast
from kvmesh.router.routing.policy import Policy, Situation

# A delay between tokens, against one before the first: a stream that has begun hides a pause.
STREAM_WEIGHT = 0.25
# Waiting for a token's room to be given back, against waiting for a token's prefill.
_LACKING_WEIGHT = 0.25
_MISS_WEIGHT = 4.0  # of a second past a deadline
_MEMORY_WEIGHT = 4.0
# A pull makes a second copy, in the place of another prefix. All who use it share that cost.
_COPY_WEIGHT = 6.0
_ADAPTER_WEIGHT = 2.0  # of a wait for a load, whose work also slows the steps
_COMPARABLE_REQUESTS = 2
_COMPARABLE_FULLNESS = 0.03
# Whole blocks that make up less of a prompt than this are a common opening, not a conversation.
_COMMON_OPENING = 0.3


@dataclass(frozen=True)
class LeastDelay(Policy):
    name = "kvmesh"
    pulls: bool = True
    deadlines: bool = True
    pauses: bool = True
    late_binding: bool = True
    migration: bool = True

    def score(self, situation: Situation) -> None:
        candidates, speeds, length = situation.candidates, situation.speeds, situation.prompt_len
        sources = _sources(situation) if self.pulls else {}
        # A reply's length is unknown, and `max_tokens` is mostly far above it.
        output = min(situation.max_tokens or UNMEASURED_REPLY, UNMEASURED_REPLY) * situation.choices
        decode_tokens = output * (1 + length / CONTEXT_PER_PREFILL_TOKEN)
        crowding = STREAM_WEIGHT * decode_tokens / speeds.prefill
        if any(2 * match.matched_len > length for match in situation.matches.values()):
            crowding += speeds.step_seconds  # spreads a warm prefix, but not one in the making

        waits = [situation.wait_seconds(candidate) for candidate in candidates]
        lightest = min(candidate.requests for candidate in candidates)
        usual_wait = min(waits) + speeds.step_seconds
        sharing = lightest + _COMPARABLE_REQUESTS
        usual_fullness = min(candidate.fullness for candidate in candidates) + _COMPARABLE_FULLNESS

        for candidate, wait in zip(candidates, waits, strict=True):
            group = situation.groups[candidate.group]
            source = sources.get(group.layout.format)
            cached, pull = _cheapest_reuse(situation, candidate, source)
            transfer = speeds.promotion_seconds(candidate.match) + pull
            prefill = (length - cached) / speeds.prefill
            candidate.first_token = wait + transfer + prefill + speeds.step_seconds

            # With no batch row free, it waits for its share of the running sequences to end.
            ahead = max(0, candidate.requests + 1 - group.max_num_seqs) / group.max_num_seqs
            ahead *= not situation.passes
            memory = max(candidate.fullness, usual_fullness) * length * _MEMORY_WEIGHT
            memory += _LACKING_WEIGHT * situation.lacking_tokens(candidate)
            candidate.cost = (
                max(wait, usual_wait)
                + ahead * output * speeds.step_seconds
                + transfer
                + 2 * prefill
                + STREAM_WEIGHT * sharing * (prefill + transfer)
                + crowding * max(candidate.requests - sharing, 0)
                + _COPY_WEIGHT * pull / (1 + situation.sharers)
                + memory / speeds.prefill
                + _ADAPTER_WEIGHT * candidate.adapter_wait
            )
            if self.deadlines and not situation.passes:
                seen = forecast(situation, candidate, length - cached, transfer, self.pauses)
                candidate.first_token, candidate.late = seen.first_token, seen.late
                candidate.cost += _MISS_WEIGHT * seen.harm
            candidate.first_token = max(candidate.first_token, candidate.adapter_wait + prefill)
        if not lightest and _is_unrelated(situation):
            _level_idle(candidates)

    def tie_break(self, candidate: Candidate) -> float:
        return candidate.requests


def _sources(situation: Situation) -> dict[CacheFormat, str]:
    """The best group to pull from, for each cache format."""

    def merit(group: str) -> tuple[float, ...]:
        match = situation.matches[group]
        running = situation.groups[group].load.running
        return match.matched_len, -situation.speeds.promotion_seconds(match), -running

    sources = {}
    holders = (group for group in situation.matches if group in situation.groups)
    for group in sorted(holders, key=merit):
        sources[situation.groups[group].layout.format] = group
    return sources


def _cheapest_reuse(
    situation: Situation, candidate: Candidate, source: str | None
) -> tuple[int, float]:
    """The tokens that a candidate need not compute, and the seconds of any pull for that."""
    speeds = situation.speeds
    remote = situation.matches[source] if source else NO_MATCH
    gain = remote.matched_len - candidate.expected
    if gain > 0:
        pull = speeds.step_seconds + gain / speeds.pull + min(gain, remote.disk) / speeds.disk
        if pull < gain / speeds.prefill:
            candidate.pull_from = source
            return remote.matched_len, pull
    return candidate.expected, 0.0


def _is_unrelated(situation: Situation) -> bool:
    best = max(situation.candidates, key=lambda candidate: candidate.expected)
    whole_blocks = best.expected % situation.groups[best.group].layout.block_size == 0
    return whole_blocks and best.expected < _COMMON_OPENING * situation.prompt_len


def _level_idle(candidates: list[Candidate]) -> None:
    """Let idle groups take turns, or the first to see a system prompt would get every request."""
    idle = [candidate for candidate in candidates if not candidate.requests]
    loads = [_ADAPTER_WEIGHT * candidate.adapter_wait for candidate in idle]
    cost = min(candidate.cost - load for candidate, load in zip(idle, loads, strict=True))
    for candidate, load in zip(idle, loads, strict=True):
        candidate.cost = cost + load
