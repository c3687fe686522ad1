"""What the dispatcher keeps of each request, and of each of its stays on a group."""

from collections.abc import Set
from dataclasses import dataclass, field

from kvmesh.cluster.cache.key import CacheScope, covers
from kvmesh.cluster.index import Prompt
from kvmesh.cluster.model_files.served_model import ServedModel
from kvmesh.cluster.protocol.request import Deadline, Stay
from kvmesh.router.fleet.generation import LiveGeneration
from kvmesh.router.fleet.group_registry import Member
from kvmesh.router.fleet.handovers import Handover
from kvmesh.router.fleet.health import RequestHealth
from kvmesh.router.fleet.journal import Routing
from kvmesh.router.http.trail import Trail
from kvmesh.router.routing import Decision, Flight
from kvmesh.router.routing.targets import LAST_RESORT


@dataclass(eq=False, slots=True)
class Active:
    """A request, from its admission until no group need work on it any more."""

    generation: LiveGeneration
    model: ServedModel  # that began it
    clears: Set[CacheScope]  # since its request came
    began: float  # from when its first token's target counts
    trail: Trail
    health: RequestHealth = field(default_factory=RequestHealth)
    attempts: int = 0
    attempt: "Attempt | None" = None
    displaced_at: float = 0.0
    handover: Handover | None = None  # until a group that decodes it has been heard from
    failed_over: bool = False
    rebinds: int = 0  # how often it has moved before its first token

    @property
    def cleared(self) -> bool:
        return any(covers(scope, self.generation.request.cache_key) for scope in self.clears)

    @property
    def may_split(self) -> bool:
        """Whether a prefill group may take it. A cleared request leaves no blocks to hand over."""
        return self.generation.fresh and not (self.cleared or self.health.suspect)

    def deadline(self, decision: Decision, now: float, pauses: bool) -> Deadline:
        """Moving to another group gives it no more time."""
        generation, targets = self.generation, decision.targets
        prompt, pauses = len(generation.request.prompt), pauses and not self.failed_over
        if generation.first_token_at is None:
            target, waited = targets.for_prompt(prompt), now - self.began
            last_resort, early = LAST_RESORT * target - waited, decision.early
            return Deadline(target - waited, targets.token, last_resort, pauses, early)
        due = generation.first_token_at + (generation.known - prompt) * targets.token - now
        return Deadline(max(due, 0.0), targets.token, LAST_RESORT * targets.first_token, pauses)


@dataclass(eq=False, slots=True)
class Attempt:
    """A request's stay on one group. Each has its own id, so a former one's deltas are ignored."""

    active: Active
    wire_id: str
    member: Member
    flight: Flight
    routing: Routing
    sent_at: float
    prompt: Prompt  # with any output that it came with
    heard_at: float | None = None
    migrating: bool = False
    reviewed_at: float = 0.0  # when another group was last sought for it

    @property
    def heard(self) -> bool:
        return self.heard_at is not None

    def hear(self, stay: Stay | None, now: float) -> None:
        """Its first delta has come."""
        trail, group, self.heard_at = self.active.trail, self.member.id, now
        started = max(self.sent_at, now - stay.prefill) if stay else now
        trail.phase("queue", self.sent_at, started, group)
        if stay is None:
            return
        if stay.pull is not None:
            trail.phase("pull", max(self.sent_at, now - stay.pull), started, group)
        trail.phase("prefill", started, now, group)
        if trail.first_token_at is None:
            trail.first_token_at = now
            trail.queued = started - self.active.generation.arrived

    def leave(self, now: float) -> None:
        name, began = (
            ("queue", self.sent_at) if self.heard_at is None else ("decode", self.heard_at)
        )
        self.active.trail.phase(name, began, now, self.member.id)
