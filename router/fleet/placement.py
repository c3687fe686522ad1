"""Chooses a group for a request, puts it there, and takes it off again."""

from collections import defaultdict

from msgspec.structs import replace

from kvmesh.cluster.clock import Clock
from kvmesh.cluster.index import Prompt
from kvmesh.cluster.protocol.messages import Cancel, Submit
from kvmesh.cluster.protocol.request import Task
from kvmesh.router.fleet.attempts import Active, Attempt
from kvmesh.router.fleet.group_registry import GroupRegistry, Member
from kvmesh.router.fleet.handovers import Handovers, decodes
from kvmesh.router.fleet.journal import Journal, Routing
from kvmesh.router.fleet.migrations import Migrations
from kvmesh.router.routing import Decision, Split


class Placement:
    def __init__(
        self, registry: GroupRegistry, journal: Journal, handovers: Handovers, clock: Clock
    ) -> None:
        self.attempts: defaultdict[Member, dict[str, Attempt]] = defaultdict(dict)
        self.suspects: dict[Member, Active] = {}  # the one suspect that each group may run
        self.migrations = Migrations(registry)
        self._registry, self._router = registry, registry.router
        self._journal, self._handovers, self._clock = journal, handovers, clock

    def route(self, active: Active, among: list[Member], passes: bool = False) -> Split:
        """If it `passes`, the groups will serve it ahead of what waits there."""
        began = self._clock.monotonic()
        split = self._choose(active, among, passes)
        active.trail.phase("routing", began, self._clock.monotonic(), split.decode.group)
        return split

    def _choose(self, active: Active, among: list[Member], passes: bool) -> Split:
        generation = active.generation
        request, tokens = generation.request, generation.known_tokens()
        prompt, spare = Prompt(tokens, request.cache_key), max(request.shift, 0.0)
        among = [member for member in among if member.takes(request.adapter)] or among
        among = [member for member in among if not member.quiet] or among
        if (
            active.may_split
            and not passes
            and (split := self._handovers.plan(request, prompt, among, spare))
        ):
            return split
        decision = self._router.route(
            prompt,
            [member.id for member in among],
            max_tokens=request.sampling.max_tokens - (len(tokens) - len(request.prompt)),
            choices=len(generation.unfinished),
            reuse=generation.reuses,
            spare=spare,
            passes=passes,
        )
        return Split(decision)

    def send(self, active: Active, split: Split) -> None:
        generation, decision = active.generation, split.prefill or split.decode
        request, prompt = generation.request, decision.prompt
        wire_id = (
            f"{request.request_id}.{active.attempts}" if active.attempts else request.request_id
        )
        submit = generation.submit(wire_id)
        member = self._registry.members[decision.group]
        hashes = prompt.hashes(member.info.layout)
        routing = self._journal.routed(request.request_id, decision, hashes, active.attempts > 0)
        generation.group = member.id
        if split.prefill and decodes(request):
            active.handover = self._handovers.begin(wire_id, request, split.decode, split.prefill)
            submit.request = replace(submit.request, task=Task.PREFILL)
            generation.group = routing.decode_group = split.decode.group
            generation.prefill_group = member.id
        submit.pull_from = decision.pull_from
        self.attach(active, submit, decision, routing)

    def attach(self, active: Active, submit: Submit, decision: Decision, routing: Routing) -> None:
        member, wire_id = self._registry.members[decision.group], submit.request.request_id
        submit.cleared, policy, now = active.cleared, self._router.policy, self._clock.monotonic()
        if policy.deadlines:
            submit.deadline = active.deadline(decision, now, policy.pauses)
        member.send(submit)
        flight = self._router.sent(decision)
        active.attempt = Attempt(active, wire_id, member, flight, routing, now, decision.prompt)
        active.attempts += 1
        self.attempts[member][wire_id] = active.attempt
        if active.health.suspect:
            self.suspects[member] = active

    def detach(self, active: Active, outcome: str) -> None:
        attempt, active.attempt = active.attempt, None
        if attempt is not None:
            del self.attempts[attempt.member][attempt.wire_id]
            attempt.leave(self._clock.monotonic())
            self.migrations.end(attempt)
            self._router.finished(attempt.flight)
            attempt.routing.outcome = outcome

    def withdraw(self, active: Active, outcome: str) -> None:
        if active.attempt is not None:
            active.attempt.member.send(Cancel(active.attempt.wire_id))
        self.detach(active, outcome)
