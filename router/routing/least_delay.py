"""The `kvmesh` policy: send a request where it waits least and delays the others least.

A candidate's cost, in seconds, is the sum of
- the prefill that is queued there, and any wait for memory or a batch row;
- the time to bring cached blocks to the device, from a lower tier or from a peer;
- the request's own prefill, once for itself and once for each sequence that it stalls;
- the time that it and the sequences there add to each other's decode steps.
"""

from dataclasses import dataclass

from cluster.index import NO_MATCH
from router.routing.decision import Candidate
from router.routing.policy import Policy, Situation

# Loads this close to the lightest count as equal, so that even a short match decides among them.
_COMPARABLE_REQUESTS = 2
# A reply's length is unknown; `max_tokens` is mostly far above it.
_TYPICAL_OUTPUT = 128
# Decoding a token costs one token's prefill, and as much again for each this many of context.
_CONTEXT_PER_PREFILL_TOKEN = 600
# Whole blocks that make up less of a prompt than this are a common opening, not a conversation.
_COMMON_OPENING = 0.3


@dataclass(frozen=True)
class LeastDelay(Policy):
    name = "kvmesh"
    pulls: bool = True

    def score(self, situation: Situation) -> None:
        candidates, speeds, length = situation.candidates, situation.speeds, situation.prompt_len
        sources = _sources(situation) if self.pulls else {}
        lightest = min(candidate.requests for candidate in candidates)
        comparable = lightest + _COMPARABLE_REQUESTS
        waits = [situation.wait_seconds(candidate) for candidate in candidates]
        comparable_wait = min(waits) + speeds.step_seconds
        output = min(situation.max_tokens or _TYPICAL_OUTPUT, _TYPICAL_OUTPUT)
        decode = output * (1 + length / _CONTEXT_PER_PREFILL_TOKEN) / speeds.prefill

        for candidate, wait in zip(candidates, waits, strict=True):
            layout = situation.groups[candidate.group].layout
            source = sources.get((layout.fingerprint, layout.block_size))
            cached, transfer = _cheapest_reuse(situation, candidate, source)
            prefill = (length - cached) / speeds.prefill
            sharing = max(candidate.requests, comparable)
            candidate.first_token = wait + transfer + prefill + speeds.step_seconds
            candidate.cost = (
                max(wait, comparable_wait)
                + transfer
                + prefill * (1 + sharing)
                + 2 * decode * (sharing - comparable)
            )
        if not lightest and _is_stranger(situation):
            _level_idle(candidates)

    def tie_break(self, candidate: Candidate) -> float:
        return candidate.requests


def _sources(situation: Situation) -> dict[tuple[str, int], str]:
    """The best group to pull from, for each kind of group that can exchange blocks."""

    def merit(group: str) -> tuple[float, ...]:
        match = situation.matches[group]
        running = situation.groups[group].load.running
        return match.matched_len, -situation.speeds.promotion_seconds(match), -running

    sources = {}
    for group in sorted(situation.matches.keys() & situation.groups.keys(), key=merit):
        layout = situation.groups[group].layout
        sources[layout.fingerprint, layout.block_size] = group
    return sources


def _cheapest_reuse(
    situation: Situation, candidate: Candidate, source: str | None
) -> tuple[int, float]:
    """The tokens that a candidate need not compute, and the seconds to bring them to its device."""
    speeds = situation.speeds
    promotion = speeds.promotion_seconds(candidate.match)
    remote = situation.matches[source] if source else NO_MATCH
    gain = remote.matched_len - candidate.expected
    if gain > 0:
        pull = speeds.step_seconds + gain / speeds.pull + min(gain, remote.disk) / speeds.disk
        if pull < gain / speeds.prefill:
            candidate.pull_from = source
            return remote.matched_len, promotion + pull
    return candidate.expected, promotion


def _is_stranger(situation: Situation) -> bool:
    best = max(situation.candidates, key=lambda candidate: candidate.expected)
    whole_blocks = best.expected % situation.groups[best.group].layout.block_size == 0
    return whole_blocks and best.expected < _COMMON_OPENING * situation.prompt_len


def _level_idle(candidates: list[Candidate]) -> None:
    """Let idle groups take turns, or the first to see a system prompt would get every stranger."""
    idle = [candidate for candidate in candidates if not candidate.requests]
    cost = min(candidate.cost for candidate in idle)
    for candidate in idle:
        candidate.cost = cost
