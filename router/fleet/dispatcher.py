"""Sends each admitted request to a group, and moves it on when that group retires or dies."""

import logging

from kvmesh.cluster.clock import Clock
from kvmesh.cluster.config.roles import Role
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.model_files.adapter import Adapter
from kvmesh.cluster.model_files.served_model import ServedModel
from kvmesh.cluster.protocol.messages import Cancel, GroupState, Parting, Update
from kvmesh.cluster.protocol.request import Delta, Finish, GenerateRequest
from kvmesh.router.backend import ModelLimits, Superseded
from kvmesh.router.fleet.attempts import Active, Attempt
from kvmesh.router.fleet.clear_tracker import ClearTracker
from kvmesh.router.fleet.fair_admission import FairAdmission
from kvmesh.router.fleet.generation import LiveGeneration
from kvmesh.router.fleet.group_registry import GroupRegistry, Member
from kvmesh.router.fleet.handovers import Handovers
from kvmesh.router.fleet.journal import EventKind, Journal
from kvmesh.router.fleet.placement import Placement
from kvmesh.router.fleet.rebalancing import Rebalancing
from kvmesh.router.fleet.request_metrics import RequestMetrics
from kvmesh.router.fleet.wait_queue import STOPPING, WAIT_SECONDS, WaitQueue, too_late
from kvmesh.router.http.trail import trail
from kvmesh.router.routing import Decision, Fallback, Split

log = logging.getLogger(__name__)


_KNOWN_VERSIONS = 64  # a trainer makes one after another


class Dispatcher:
    """Implements `Backend` for any `version`; with none, for the one that new requests go to."""

    def __init__(
        self,
        config: ServeConfig,
        registry: GroupRegistry,
        journal: Journal,
        metrics: RequestMetrics,
        clears: ClearTracker,
        clock: Clock,
    ) -> None:
        self.handovers = Handovers(config, registry, metrics)
        self._wait_queue = WaitQueue(config, registry, metrics, clock)
        self._registry = registry
        self._router = registry.router
        self._fair = FairAdmission(config, registry.router)
        self._journal = journal
        self._metrics = metrics
        self._clears = clears
        self._clock = clock
        self._limits: dict[str | None, ModelLimits] = {}  # by version
        self._active: dict[LiveGeneration, Active] = {}
        self._placement = placement = Placement(registry, journal, self.handovers, clock)
        self._attempts, self._suspects = placement.attempts, placement.suspects
        self._displaced: list[Active] = []
        self._rebalancing = Rebalancing(registry, self._attempts)
        self._migrations = placement.migrations

    @property
    def waiting(self) -> int:
        return self._wait_queue.waiting + len(self._displaced)

    @property
    def in_flight(self) -> int:
        return len(self._active)

    def adapters(self) -> set[Adapter]:
        """Those that requests under way use."""
        return {each.request.adapter for each in self._active if each.request.adapter}

    def known_limits(self, version: str | None = None) -> ModelLimits | None:
        return self._limits.get(version)

    async def limits(self, version: str | None = None) -> ModelLimits:
        if ready := self._registry.ready(version or self._registry.serving()):
            self._admit(trail().tenant.cache_name, ready, self._wait_queue.refusal(ready))
        while version not in self._limits:
            await self._wait_queue.wait_for_group()
        return self._limits[version]

    async def wait_for_group(self) -> None:
        await self._wait_queue.wait_for_group()

    async def generate(
        self, request: GenerateRequest, admitted: bool = False, version: str | None = None
    ) -> LiveGeneration:
        if self._ready_for(version):
            return self.start(request, admitted, version)
        while not self._ready_for(version):
            await self._wait_queue.wait_for_group()
        # It is admitted already. Its deadline counts from now, or all would be refused after it.
        return self.start(request, True, version)

    def start(
        self, request: GenerateRequest, admitted: bool = False, version: str | None = None
    ) -> LiveGeneration:
        """As `generate`, when some group is ready."""
        ready, tenant = self._ready_for(version), request.cache_key.tenant
        passes = not admitted and self._admit(tenant, ready, self._wait_queue.refusal(ready))
        among = ready if passes else self._wait_queue.with_room(ready) or ready
        model, now = among[0].info.model, self._clock.monotonic()
        arrived = now - trail().waited
        generation = LiveGeneration(request, model.version, arrived, self._cancelled, self._closed)
        active = Active(generation, model, self._clears.current(), now, trail())
        split = self._placement.route(active, among, passes)
        if not admitted and (split.prefill or split.decode).too_late and split.decode.too_late:
            self._admit(tenant, ready, too_late(min(each.late for each in split.decode.candidates)))
            split = self._placement.route(active, ready, passes=True)
        self._placement.send(active, split)
        self._fair.admitted(active, (split.prefill or split.decode).new_tokens)
        self._active[generation] = active
        return generation

    def stop(self) -> None:
        """End every request with an error, since nothing will serve it."""
        self._wait_queue.close()
        self._suspects.clear()
        for active in list(self._active.values()):
            self._fail(active, STOPPING)

    def _admit(
        self, tenant: str | None, ready: list[Member], refusal: tuple[str, float] | None
    ) -> bool:
        """Whether it passes a `refusal`, as its tenant is within its share. Else raises it."""
        if refusal and not self._fair.within_share(tenant, ready, self._clock.monotonic()):
            raise self._wait_queue.overloaded(*refusal)
        return refusal is not None

    def _ready_for(self, version: str | None) -> list[Member]:
        members = self._registry.ready(version or self._registry.serving())
        if not members and self._registry.ready():
            raise Superseded
        return members

    def _hand_over_if_prefilled(self, active: Active) -> None:
        """Once every choice that goes on has its first token, they leave the prefill group."""
        attempt, handover = active.attempt, active.handover
        if not (attempt and handover and attempt.member is handover.prefiller):
            return
        if not handover.prefilled.issuperset(active.generation.unfinished):
            return
        if self.handovers.complete(handover):
            self._placement.detach(active, "running")
            submit = active.generation.submit(handover.wire_id)
            submit.pull_from = handover.prefiller.id
            self._placement.attach(active, submit, handover.decision, attempt.routing)
        else:
            self._placement.detach(active, "moved")
            self._displace(active)
            self.review()

    def _end_handover(self, active: Active) -> None:
        if active.handover is not None:
            self.handovers.end(active.handover)
            active.handover = None

    def uses(self, member: Member) -> bool:
        return bool(self._attempts.get(member))

    def hear(self, member: Member, update: Update) -> None:
        now = self._clock.monotonic()
        self._registry.apply(member, update)
        if update.deltas:
            self._received(member, update.deltas, now)
        if update.events and member.listing.role is Role.PREFILL:
            self.handovers.note_events(member)
        for attempt, decision, waiting in self._rebalancing.moves(now):
            if waiting:
                self._rebind(attempt.active, decision)
            else:
                self._migrations.begin(attempt, decision, now)
        self._migrations.review(now)
        if member.retiring and not self.uses(member):
            member.send(Parting())

    def _rebind(self, active: Active, decision: Decision) -> None:
        self._placement.withdraw(active, "moved")
        active.rebinds += active.generation.fresh
        self._metrics.moved("waiting")
        self._placement.send(active, Split(decision))

    def _resume_migrated(self, attempt: Attempt) -> None:
        target, active = self._migrations.end(attempt), attempt.active
        self._placement.detach(active, "moved")
        if target is not None and target.state is GroupState.READY:
            self._metrics.moved("decoding")
            self._placement.send(active, self._placement.route(active, [target]))
        else:
            self._displace(active)
            self.review()

    def _received(self, member: Member, deltas: list[Delta], now: float) -> None:
        attempts = self._attempts[member]
        suspect = self._suspects.get(member)
        moved: dict[Active, None] = {}
        for delta in deltas:
            attempt = attempts.get(delta.request_id)
            if attempt is None:
                continue  # it crossed our Cancel
            active, recalled = attempt.active, delta.finish is Finish.RECALLED
            if delta.finish is Finish.MOVED:
                moved[active] = None
            if not attempt.heard and (delta.tokens or delta.finish is not Finish.MOVED):
                self._first_delta(attempt, delta, now)
            if active.health.strikes:
                active.health.progress(len(delta.tokens), len(active.generation.unfinished))
            if active.handover and delta.finish is Finish.PREFILLED:
                active.handover.prefilled.add(delta.choice)
            active.generation.accept(delta, now)
            if not active.generation.unfinished:
                self._finish(active, active.generation.outcome)
            elif recalled:
                self._resume_migrated(attempt)
            elif active.handover:
                self._hand_over_if_prefilled(active)
        if moved:
            self._move(member, [active for active in moved if active.attempt is not None])
        if suspect is not None and not (suspect.attempt and suspect.health.suspect):
            self._release_suspect(member, suspect)

    def _first_delta(self, attempt: Attempt, delta: Delta, now: float) -> None:
        attempt.hear(delta.stay, now)
        self._fair.started(attempt.active)
        self._router.prefilled(attempt.flight)
        if attempt.member.listing.role is Role.BOTH:
            self._end_handover(attempt.active)
        if delta.cached_tokens is None or attempt.routing.cached_tokens is not None:
            return  # an error before any work, or the prefill group's figures stand
        attempt.routing.cached_tokens = delta.cached_tokens
        attempt.routing.first_token = now - attempt.sent_at
        generation = attempt.active.generation
        if generation.first_token_at is None:
            attempt.routing.first_token = now - generation.arrived
            self._metrics.first_token(now - generation.arrived)
            self._journal.first_token(now - generation.arrived)

    def _move(self, member: Member, moving: list[Active]) -> None:
        """A retiring group has given back a choice of each request. Their other choices go too."""
        self._registry.retire(member)
        for active in moving:
            self._placement.withdraw(active, "moved")
            self._displace(active)
        self._continue(member, moving, "retired")

    def lost(self, member: Member) -> None:
        moving = [attempt.active for attempt in self._attempts.get(member, {}).values()]
        self._suspects.pop(member, None)
        for active in moving:
            self._placement.detach(active, "group lost")
            active.health.strike()
            if active.health.poison:
                losses = active.health.losses
                self._fail(
                    active, f"{losses} groups failed while running this request; it is given up"
                )
            else:
                self._displace(active)
        self._attempts.pop(member, None)
        self._continue(
            member, [active for active in moving if active.generation.unfinished], "lost"
        )

    def _displace(self, active: Active) -> None:
        active.displaced_at = self._clock.monotonic()
        self._displaced.append(active)

    def _continue(self, member: Member, moving: list[Active], cause: str) -> None:
        for active in moving if member.listing.role is Role.PREFILL else ():
            self._metrics.fell_back(Fallback(cause))
            if active.handover is not None:
                active.generation.forget_prefill(active.handover.cached_tokens)
            self._end_handover(active)
        if moving:
            self._metrics.failed_over(cause, len(moving))
            count = "1 request" if len(moving) == 1 else f"{len(moving)} requests"
            self._journal.note(EventKind.FAILOVER, f"moving {count} off {cause} group {member.id}")
        for active in moving:
            active.failed_over = True
            extra = {"request_id": active.generation.request.request_id}
            log.info("leaves %s group %s", cause, member.id, extra=extra)
        self.review()

    def _release_suspect(self, member: Member, active: Active) -> None:
        if self._suspects.get(member) is active:
            del self._suspects[member]
            self.review()

    def review(self) -> None:
        """Give whatever waits a group, or give up on it."""
        ready, now = self._registry.ready(), self._clock.monotonic()
        for version in {member.info.model.version for member in ready}:
            infos = [member.info for member in self._registry.ready(version)]
            self._limits.pop(version, None)
            self._limits[version] = ModelLimits(
                vocab_size=min(info.vocab_size for info in infos),
                max_model_len=min(info.max_model_len for info in infos),
                speculates=any(info.speculation for info in infos),
                generates=all(info.generates for info in infos),
            )
        for old in [*filter(None, self._limits)][:-_KNOWN_VERSIONS]:
            del self._limits[old]
        if ready:
            self._limits[None] = self._limits[self._registry.serving()]
        displaced, self._displaced = self._displaced, []
        displaced.sort(
            key=lambda active: (active.generation.request.priority, active.generation.arrived)
        )
        for active in displaced:
            among = [member for member in ready if self._may_continue(active, member)]
            if among:
                active.trail.phase("failover", active.displaced_at, now)
                self._placement.send(active, self._placement.route(active, among))
            elif ready and not self._expects(active.model):
                self._fail(active, "the version of the model that began this reply is gone")
            elif self._registry.removed and not ready:
                self._fail(active, "the model was removed")
            elif now - active.displaced_at > WAIT_SECONDS:
                self._fail(active, f"no group took the request over within {WAIT_SECONDS:g} s")
            else:
                self._displaced.append(active)
        self._wait_queue.review()

    def _may_continue(self, active: Active, member: Member) -> bool:
        if active.health.suspect and member in self._suspects:
            return False
        return member.info.model.can_continue(active.model)

    def _expects(self, model: ServedModel) -> bool:
        """Whether some group has these weights and this tokenizer, or may turn out to."""
        return any(
            member.state is GroupState.STARTING
            if member.listing.info is None
            else not member.retiring and member.info.model.can_continue(model)
            for member in self._registry.members.values()
            if member.listing.role is Role.BOTH
        )

    def _finish(self, active: Active, outcome: str) -> None:
        self._placement.detach(active, outcome)
        self._end_handover(active)
        self._fair.started(active)
        del self._active[active.generation]

    def _fail(self, active: Active, message: str) -> None:
        active.generation.fail(message, self._clock.monotonic())
        self._drop(active, "error")

    def _drop(self, active: Active, outcome: str) -> None:
        """End a request on the gateway's initiative, wherever it is."""
        attempt = active.attempt
        self._placement.withdraw(active, outcome)
        self._end_handover(active)
        self._fair.started(active)
        del self._active[active.generation]
        if attempt is not None:
            self._release_suspect(attempt.member, active)
        elif active in self._displaced:
            self._displaced.remove(active)

    def _cancelled(self, generation: LiveGeneration, choice: int) -> None:
        active = self._active[generation]
        if not generation.unfinished:
            self._drop(active, "done")
        elif active.attempt is not None:
            active.attempt.member.send(Cancel(active.attempt.wire_id, choice))
            self._hand_over_if_prefilled(active)

    def _closed(self, generation: LiveGeneration) -> None:
        if active := self._active.get(generation):
            self._drop(active, "cancelled")
        self._metrics.ended(generation, self._clock.monotonic())
