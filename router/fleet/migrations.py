"""The gateway's part in moving a stream to another group while it goes on decoding.

The target is told to `Expect` the text so far, and pulls its blocks. Only when the index shows them
there is the stream recalled, and resumed on the target. So it stands still for about a step.
"""

from dataclasses import dataclass, replace

from kvmesh.cluster.protocol.messages import Cancel, Expect, GroupState, Recall
from kvmesh.router.fleet.attempts import Attempt
from kvmesh.router.fleet.group_registry import GroupRegistry, Member
from kvmesh.router.routing import Decision, Flight

# A copy is given up after this many times its predicted time, and so many seconds more.
_PATIENCE = 3.0
_PATIENCE_SECONDS = 2.0


@dataclass(slots=True)
class _Migration:
    target: Member
    flight: Flight  # of the `Expect`
    last_block: bytes
    give_up_at: float
    recalled: bool = False


class Migrations:
    def __init__(self, registry: GroupRegistry) -> None:
        self._registry = registry
        self._under_way: dict[Attempt, _Migration] = {}

    def begin(self, attempt: Attempt, decision: Decision, now: float) -> None:
        source, target = attempt.member, self._registry.members[decision.group]
        layout, holders = source.info.layout, self._registry.index.holders
        blocks = decision.prompt.hashes(layout).blocks
        sealed = min(len(blocks), (decision.prompt_len - 1) // layout.block_size)
        while sealed and source.id not in holders(blocks[sealed - 1]):
            sealed -= 1
        if not sealed:
            return
        generation, tokens = attempt.active.generation, sealed * layout.block_size
        asked = attempt.wire_id, generation.known_tokens(), generation.request.cache_key, 1
        adapter = generation.request.adapter
        target.send(Expect(*asked, source.id, tokens, migrating=True, adapter=adapter))
        flight = self._registry.router.sent(replace(decision, new_tokens=0, handed=True))
        give_up_at = now + _PATIENCE * decision.chosen.first_token + _PATIENCE_SECONDS
        self._under_way[attempt] = _Migration(target, flight, blocks[sealed - 1], give_up_at)
        attempt.migrating = True

    def review(self, now: float) -> None:
        """Recall the streams whose blocks have arrived."""
        for attempt, migration in list(self._under_way.items()):
            if migration.recalled:
                continue
            if migration.target.state is not GroupState.READY or now > migration.give_up_at:
                self.end(attempt)
            elif migration.target.id in self._registry.index.holders(migration.last_block):
                attempt.member.send(Recall(attempt.wire_id))
                migration.recalled = True

    def end(self, attempt: Attempt) -> Member | None:
        """Returns the target, if the attempt was migrating. Its copies stay cached there."""
        if (migration := self._under_way.pop(attempt, None)) is None:
            return None
        attempt.migrating = False
        migration.target.send(Cancel(attempt.wire_id))
        self._registry.router.finished(migration.flight)
        return migration.target
