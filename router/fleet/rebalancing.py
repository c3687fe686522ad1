"""Finds the requests that would be better off on another group, by what the groups report.

A request that still waits goes to a group that has become free: that is late binding. If no group
has room for it, a smaller stream that is in its way migrates instead. That makes a second copy of
its blocks, which costs more than a pause, so it is only for room that pauses cannot make.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from kvmesh.cluster.config.roles import Role
from kvmesh.cluster.index import Prompt
from kvmesh.cluster.protocol.messages import GroupState, Waiter
from kvmesh.router.fleet.attempts import Attempt
from kvmesh.router.fleet.group_registry import GroupRegistry, Member
from kvmesh.router.routing import Decision

_REVIEW_SECONDS = 0.05  # between two looks at the groups
_RETRY_SECONDS = 0.25  # between two at one request, since that hashes its text
_SETTLING_SECONDS = 2.0  # before a stream that has just come to a group may leave it
_MOST_REBINDS = 2
_LEAST_GAIN = 0.2  # seconds
_WASTE_WEIGHT = 4.0  # of prefill that only the other group would have to do


class Move(NamedTuple):
    attempt: Attempt
    decision: Decision
    waiting: bool  # else it is decoding


class Rebalancing:
    def __init__(
        self, registry: GroupRegistry, attempts: Mapping[Member, Mapping[str, Attempt]]
    ) -> None:
        self._registry = registry
        self._router = registry.router
        self._attempts = attempts
        self._reviewed_at = 0.0

    def moves(self, now: float) -> Iterator[Move]:
        """Carry out each before taking the next. A gateway moves only its own requests."""
        policy = self._router.policy
        if now - self._reviewed_at < _REVIEW_SECONDS or not policy.deadlines:
            return
        members = self._registry.members.values()
        for member in [member for member in members if member.load.backlog.waiters]:
            if member.listing.role is not Role.BOTH or member.state is not GroupState.READY:
                continue
            if not (free := self._free(member)):
                continue
            self._reviewed_at, waiters = now, member.load.backlog.waiters
            moves = (self._rebind(member, waiter, free, now) for waiter in waiters)
            move = next(filter(None, moves), None) if policy.late_binding else None
            lacking, by_pauses = waiters[0].lacking, policy.pauses * member.load.pause_tokens
            if move is None and policy.migration and lacking > by_pauses:
                move = self._migrate(member, lacking, free, now)
            if move is not None:
                yield move

    def _free(self, source: Member) -> dict[str, float]:
        """The other groups on which a sequence could start at once, with their room in tokens."""
        return {
            member.id: room
            for member in self._registry.ready(source.listing.version)
            if (room := self._router.free_tokens(member.id)) > 0
            if member.info.layout.format == source.info.layout.format and not member.quiet
        }

    def _rebind(
        self, member: Member, waiter: Waiter, free: dict[str, float], now: float
    ) -> Move | None:
        attempt = self._attempts.get(member, {}).get(waiter.request_id)
        if attempt is None or waiter.seconds <= _LEAST_GAIN or not _may_move(attempt, now):
            return None
        generation = attempt.active.generation
        if generation.fresh and attempt.active.rebinds >= _MOST_REBINDS:
            return None
        if not generation.fresh and len(generation.unfinished) > 1:
            return None  # its other choices may be running
        if (decision := self._route(attempt, free, now)) is None:
            return None
        wasted = max(0, decision.new_tokens - attempt.flight.new_tokens * (not attempt.heard))
        waste = _WASTE_WEIGHT * wasted / (member.load.rates.prefill or 1.0)
        sooner = decision.chosen.first_token + waste + _LEAST_GAIN < waiter.seconds
        return Move(attempt, decision, True) if sooner else None

    def _migrate(
        self, member: Member, lacking: int, free: dict[str, float], now: float
    ) -> Move | None:
        """The smallest stream that makes enough room, or else the largest that fits elsewhere."""
        attempts, most = self._attempts.get(member, {}).values(), max(free.values())
        if any(attempt.migrating for attempt in attempts):
            return None
        waiting = {waiter.request_id for waiter in member.load.backlog.waiters}
        sizes = {
            attempt: attempt.active.generation.known
            for attempt in attempts
            if attempt.heard and attempt.wire_id not in waiting and _may_move(attempt, now)
            if len(attempt.active.generation.unfinished) == 1
            if now - attempt.sent_at > _SETTLING_SECONDS
        }
        fitting = sorted((each for each in sizes if sizes[each] < most), key=sizes.__getitem__)
        if not fitting:
            return None
        attempt = next((each for each in fitting if sizes[each] >= lacking), fitting[-1])
        decision = self._route(attempt, free, now)
        return Move(attempt, decision, False) if decision else None

    def _route(self, attempt: Attempt, free: dict[str, float], now: float) -> Decision | None:
        generation, members = attempt.active.generation, self._registry.members
        request, known = generation.request, generation.known
        longest = attempt.member.info.max_model_len  # a shorter context would end its reply sooner
        among = [
            group
            for group, room in free.items()
            if room > known and members[group].info.max_model_len >= longest
            if members[group].takes(request.adapter)
        ]
        if not among:
            return None
        attempt.reviewed_at, prompt = now, attempt.prompt
        if len(prompt) != known:
            prompt = Prompt(generation.known_tokens(), request.cache_key)
        return self._router.route(
            prompt,
            among,
            max_tokens=request.sampling.max_tokens - (known - len(request.prompt)),
            choices=len(generation.unfinished),
            reuse=generation.reuses,
        )


def _may_move(attempt: Attempt, now: float) -> bool:
    """A cleared request leaves no blocks to follow it, and a suspect must stay by itself."""
    active = attempt.active
    tied = active.handover or active.cleared or active.health.strikes or attempt.migrating
    return not tied and now - attempt.reviewed_at >= _RETRY_SECONDS
