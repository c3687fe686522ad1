"""Whether a request's prompt is computed by a prefill group, or by the group that will decode it.

Each way has a cost in seconds. Staying costs the request's wait, and a stall of every stream there
for as long as its prefill takes. Going costs the wait on the prefill group, and a pause after the
first token for the blocks that have not arrived by then.
"""

from dataclasses import dataclass
from enum import StrEnum

from kvmesh.router.routing.decision import Candidate, Decision
from kvmesh.router.routing.least_delay import STREAM_WEIGHT
from kvmesh.router.routing.policy import Situation

# A prompt is short if it has fewer new tokens than these, or if they take no more than those steps.
_SHORT_TOKENS = 128
_SHORT_STEPS = 2
# A mostly cached prompt may have this many times as many, since its prefix would travel too.
_MOSTLY_CACHED = 4
# From the first token until the decoding group has the last blocks.
_HANDOVER_STEPS = 4
# Stalled streams that count. This bounds the wait for a prefill group, in prefills of the prompt.
_MOST_STREAMS = 16


class Fallback(StrEnum):
    """Why a long prompt is not handed over from a prefill group."""

    UNAVAILABLE = "unavailable"
    OVERLOADED = "overloaded"
    NO_ROOM = "no_room"  # on the decoding group, which would lose the blocks while they waited
    LOST = "lost"
    RETIRED = "retired"


@dataclass(frozen=True, slots=True)
class Split:
    decode: Decision
    prefill: Decision | None = None
    fallback: Fallback | None = None  # with no `prefill`: None if the prompt is better off staying


def is_short(situation: Situation, decode: Decision) -> bool:
    rates = situation.groups[decode.group].load.rates
    step = rates.step_seconds or situation.speeds.step_seconds
    most = max(_SHORT_TOKENS, _SHORT_STEPS * step * _prefill_rate(situation, decode.chosen))
    if 2 * decode.new_tokens < situation.prompt_len:
        most *= _MOSTLY_CACHED
    return decode.new_tokens < most


def has_room(situation: Situation, decoder: Candidate) -> bool:
    rows = situation.groups[decoder.group].max_num_seqs
    return decoder.requests < rows and not situation.lacking_tokens(decoder)


def pays(situation: Situation, decode: Decision, prefill: Decision) -> bool:
    speeds, decoder = situation.speeds, decode.chosen
    here = _prefill_rate(situation, decoder)
    # Never taken for slower: after one bad measurement it would get no work, and so no other.
    there = max(here, _prefill_rate(situation, prefill.chosen))
    streams = min(max(decoder.requests, 1), _MOST_STREAMS)  # on an idle group, the next to come
    stay = _wait(situation, decode) + (1 + streams) * decode.new_tokens / here
    computing = prefill.new_tokens / there
    sending = (situation.prompt_len - decoder.match.matched_len) / speeds.pull
    pause = max(0.0, sending - computing) + _HANDOVER_STEPS * speeds.step_seconds
    return _wait(situation, prefill) + computing + STREAM_WEIGHT * pause < stay


def _prefill_rate(situation: Situation, candidate: Candidate) -> float:
    return situation.groups[candidate.group].load.rates.prefill or situation.speeds.prefill


def _wait(situation: Situation, decision: Decision) -> float:
    """For the prefill that is queued there, and for the cached blocks to reach its device."""
    candidate, speeds = decision.chosen, situation.speeds
    pulled = situation.prompt_len - decision.new_tokens - candidate.expected
    fetching = speeds.promotion_seconds(candidate.match) + pulled / speeds.pull
    return max(situation.wait_seconds(candidate) + fetching, candidate.adapter_wait)
