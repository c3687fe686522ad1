"""The gateway's part in prefilling a request on one group, and decoding it on another.

The decoding group is told to `Expect` the prompt, and then how much of it is `Sealed`, as the index
learns that. The dispatcher runs the request on the prefill group, and after its first token resumes
it on the decoding group. `Cancel` ends either group's part, and frees what it leases.
"""

from dataclasses import dataclass, field, replace

from kvmesh.cluster.config.roles import Role
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.index import Prompt
from kvmesh.cluster.protocol.messages import Cancel, Expect, GroupState, Sealed
from kvmesh.cluster.protocol.request import GenerateRequest, Task
from kvmesh.router.fleet.group_registry import GroupRegistry, Member
from kvmesh.router.fleet.request_metrics import RequestMetrics
from kvmesh.router.routing import Decision, Fallback, Flight, Split


@dataclass(eq=False, slots=True)
class Handover:
    wire_id: str  # on both groups
    prefiller: Member
    decoder: Member
    decision: Decision  # for the decoder
    flight: Flight | None  # of the `Expect`, until the request follows it or is given up
    blocks: list[bytes]  # the hashes of the prompt's whole blocks
    sealed: int  # how many of them the prefiller has
    cached_tokens: int  # that it was expected to find
    prefilled: set[int] = field(default_factory=set)  # choices that have their first token


def decodes(request: GenerateRequest) -> bool:
    """Whether there is anything to do after the prompt and its first token."""
    return request.task is Task.GENERATE and request.sampling.max_tokens > 1


class Handovers:
    def __init__(
        self, config: ServeConfig, registry: GroupRegistry, metrics: RequestMetrics
    ) -> None:
        self._config = config
        self._registry = registry
        self._router = registry.router
        self._metrics = metrics
        self._expected: dict[Handover, None] = {}
        self._missed = False

    def take_missed(self) -> bool:
        """Whether a long prompt has found no prefill group, since this was last asked."""
        missed, self._missed = self._missed, False
        return missed

    def plan(
        self, request: GenerateRequest, prompt: Prompt, decoders: list[Member], spare: float
    ) -> Split | None:
        """For a request that has no output yet. None where there are no prefill groups."""
        prefillers = self._registry.ready(decoders[0].listing.version, Role.PREFILL)
        if not (prefillers or self._config.has_prefill_groups):
            return None
        if len(prompt) + 1 >= min(member.info.max_model_len for member in decoders):
            return None  # the context ends the reply, which only its own group would know
        formats = {member.info.layout.format for member in decoders}
        able = [
            member
            for member in prefillers
            if not member.quiet
            and member.takes(request.adapter)
            and formats == {member.info.layout.format}
            and len(prompt) < member.info.max_model_len
        ]
        bound = self._config.max_waiting
        split = self._router.split(
            prompt,
            [member.id for member in decoders],
            [m.id for m in able if self._router.requests(m.id) < m.info.max_num_seqs + bound],
            max_tokens=request.sampling.max_tokens,
            choices=request.n,
            reuse=request.reads_from != 0,
            decodes=decodes(request),
            spare=spare,
        )
        if split.fallback is Fallback.UNAVAILABLE and able:
            split = replace(split, fallback=Fallback.OVERLOADED)
        if split.fallback is not None:
            self._metrics.fell_back(split.fallback)
            self._missed |= not prefillers
        return split

    def begin(
        self, wire_id: str, request: GenerateRequest, decode: Decision, prefill: Decision
    ) -> Handover:
        members = self._registry.members
        prefiller, decoder = members[prefill.group], members[decode.group]
        size = prefiller.info.layout.block_size
        sealed = prefill.chosen.match.matched_len // size
        asked = wire_id, request.prompt, request.cache_key, request.n
        decoder.send(Expect(*asked, prefiller.id, sealed * size, adapter=request.adapter))
        handover = Handover(
            wire_id,
            prefiller,
            decoder,
            decode,
            self._router.sent(decode),
            prefill.prompt.hashes(prefiller.info.layout).blocks,
            sealed,
            prefill.prompt_len - prefill.new_tokens,
        )
        self._expected[handover] = None
        return handover

    def note_events(self, member: Member) -> None:
        """The index has had news from a group. Pass on how far it has got with each prompt."""
        holders = self._registry.index.holders
        for handover in self._expected:
            if handover.prefiller is not member:
                continue
            blocks, before = handover.blocks, handover.sealed
            while handover.sealed < len(blocks) and member.id in holders(blocks[handover.sealed]):
                handover.sealed += 1
            if handover.sealed > before:
                tokens = handover.sealed * member.info.layout.block_size
                handover.decoder.send(Sealed(handover.wire_id, tokens))

    def complete(self, handover: Handover) -> bool:
        """The prompt is done. False if its decoder has gone meanwhile, so another must be found."""
        decoder = handover.decoder
        # One that drains still takes it, if it is its version's last.
        last = not self._registry.ready(decoder.listing.version)
        stays = (decoder.state is GroupState.READY or last) and not decoder.quiet
        self._stop_expecting(handover, cancel=not stays)
        self._metrics.handed_over()
        return stays

    def end(self, handover: Handover) -> None:
        """Neither group need keep anything more for it."""
        self._stop_expecting(handover, cancel=True)
        handover.prefiller.send(Cancel(handover.wire_id))

    def _stop_expecting(self, handover: Handover, cancel: bool) -> None:
        if handover.flight is not None:
            del self._expected[handover]
            self._router.finished(handover.flight)
            handover.flight = None
            if cancel:
                handover.decoder.send(Cancel(handover.wire_id))
