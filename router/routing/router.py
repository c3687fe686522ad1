"""Chooses a group for each request, from the index, the groups' reports and a policy."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import replace

from kvmesh.cluster.cache.layout import CacheLayout
from kvmesh.cluster.config.serve import RoutingPolicyName
from kvmesh.cluster.index import NO_MATCH, BlockIndex, Match, Prompt
from kvmesh.cluster.protocol.messages import Load
from kvmesh.router.routing.decision import Candidate, Decision
from kvmesh.router.routing.group_load import Flight, GroupLoad
from kvmesh.router.routing.least_delay import LeastDelay
from kvmesh.router.routing.policies import create_policy
from kvmesh.router.routing.policy import Policy, Situation
from kvmesh.router.routing.speeds import Speeds
from kvmesh.router.routing.split import Fallback, Split, has_room, is_short, pays
from kvmesh.router.routing.targets import SteadyTargets, Targets, TargetSettings

_MOST_GATEWAYS = 4.0  # bounds the estimate, which is wild while this gateway has sent little


class Router:
    """One gateway's router. It has no clock and does no I/O: its owner reports what happens."""

    def __init__(
        self,
        index: BlockIndex,
        policy: RoutingPolicyName | Policy = "kvmesh",
        seed: int | None = None,
        targets: TargetSettings | None = None,
    ) -> None:
        self.policy = policy if isinstance(policy, Policy) else create_policy(policy)
        self._index = index
        self._targets = SteadyTargets(targets or TargetSettings())
        self._prefill_policy = LeastDelay(deadlines=self.policy.deadlines)
        self._random = random.Random(seed)
        self._groups: dict[str, GroupLoad] = {}
        self._turn = 0

    def add_group(
        self, group_id: str, layout: CacheLayout, pool_tokens: int, max_num_seqs: int
    ) -> None:
        """Call for each new connection to a group, since it counts `Submit`s from zero."""
        turn = -self._random.random()  # each gateway goes round in an order of its own
        self._groups[group_id] = GroupLoad(group_id, layout, pool_tokens, max_num_seqs, turn)

    def remove_group(self, group_id: str) -> None:
        self._groups.pop(group_id, None)

    def observe(self, group_id: str, load: Load, submits: int | None = None) -> None:
        """Take a group's report, which accounts for the first `submits` requests sent to it."""
        self._groups[group_id].observe(load, submits)

    def waiting(self, group_id: str) -> int:
        group = self._groups[group_id]
        return group.load.waiting + group.unreported_sequences

    def requests(self, group_id: str) -> int:
        return self._groups[group_id].load.running + self.waiting(group_id)

    def free_tokens(self, group_id: str) -> float:
        """The room that a sequence would find at once; none if others wait there."""
        group = self._groups[group_id]
        if self.waiting(group_id) or group.load.running >= group.max_num_seqs:
            return 0
        return (1 - group.fullness()) * group.pool_tokens

    def targets(self) -> Targets:
        return self._targets.at(self._speeds())

    def route(
        self,
        prompt: Prompt,
        among: Iterable[str],
        *,
        max_tokens: int = 0,
        choices: int = 1,
        reuse: bool = True,
        spare: float = 0.0,
        passes: bool = False,
    ) -> Decision:
        """Choose one of `among`. Nothing counts the request until it is `sent`.

        It is due `spare` seconds later than a request that has just come.
        """
        situation = self._situation(prompt, max_tokens, choices, reuse, spare)
        situation = replace(situation, passes=True) if passes else situation
        return self._choose(self.policy, situation, prompt, among, reuse)

    def split(
        self,
        prompt: Prompt,
        among: Iterable[str],
        prefillers: Sequence[str],
        *,
        max_tokens: int = 0,
        choices: int = 1,
        reuse: bool = True,
        decodes: bool = True,
        spare: float = 0.0,
    ) -> Split:
        """As `route`, and also choose one of `prefillers` to compute the prompt, if that pays.

        Unless the request `decodes`, the group among the others need not get it at all.
        """
        situation = self._situation(prompt, max_tokens, choices, reuse, spare)
        decode = self._choose(self.policy, situation, prompt, among, reuse)
        if is_short(situation, decode):
            return Split(decode)
        if not prefillers:
            return Split(decode, fallback=Fallback.UNAVAILABLE)
        if decodes and not has_room(situation, decode.chosen):
            return Split(decode, fallback=Fallback.NO_ROOM)
        theirs = replace(situation, max_tokens=1, candidates=[])
        prefill = self._choose(self._prefill_policy, theirs, prompt, prefillers, reuse)
        if pays(situation, decode, prefill):
            return Split(replace(decode, new_tokens=0, handed=True), prefill)
        return Split(decode, fallback=Fallback.OVERLOADED if prefill.chosen.queued_tokens else None)

    def _speeds(self) -> Speeds:
        return Speeds.pooled([group.load.rates for group in self._groups.values()])

    def _situation(
        self, prompt: Prompt, max_tokens: int, choices: int, reuse: bool, spare: float
    ) -> Situation:
        """With no candidates yet."""
        speeds = self._speeds()
        targets, matches = self._targets.at(speeds), self._index.match(prompt) if reuse else {}
        return Situation(
            prompt_len=len(prompt),
            max_tokens=max_tokens,
            choices=choices,
            candidates=[],
            groups=self._groups,
            matches=matches,
            sharers=self._sharers(prompt, matches),
            speeds=speeds,
            targets=targets,
            due=targets.for_prompt(len(prompt)) + spare,
            gateways=self._gateways(),
        )

    def _sharers(self, prompt: Prompt, matches: dict[str, Match]) -> int:
        longest = max((match.matched_len for match in matches.values()), default=0)
        holders = (self._groups[name] for name in matches if name in self._groups)
        return sum(group.sharers(prompt.hashes(group.layout).blocks, longest) for group in holders)

    def _choose(
        self,
        policy: Policy,
        situation: Situation,
        prompt: Prompt,
        among: Iterable[str],
        reuse: bool,
    ) -> Decision:
        groups, length, gateways = self._groups, len(prompt), situation.gateways
        matches, speeds, candidates = situation.matches, situation.speeds, situation.candidates
        for group_id in among:
            group, match = groups[group_id], matches.get(group_id, NO_MATCH)
            load, expected = group.load, match.matched_len
            if reuse and group.promised:
                expected = group.expected(prompt.hashes(group.layout).blocks, expected)
            waiting = load.waiting + gateways * group.unreported_sequences
            candidate = Candidate(
                group_id,
                match,
                expected,
                requests=load.running + waiting,
                queued_tokens=load.queued_tokens + gateways * group.unreported_tokens,
                fullness=group.fullness(gateways),
            )
            if prompt.key.adapter is not None:
                candidate.adapter_wait = group.adapter_wait(prompt.key.adapter, speeds)
            candidate.first_token = (
                max(situation.wait_seconds(candidate), candidate.adapter_wait)
                + speeds.promotion_seconds(match)
                + (length - expected) / speeds.prefill
                + speeds.step_seconds
            )
            candidates.append(candidate)
        if not candidates:
            raise ValueError("there is no group to choose from")
        policy.score(situation)
        targets = situation.targets
        able = [c for c in candidates if c.late <= targets.most_late] or candidates
        chosen = min(able, key=lambda c: (c.cost, policy.tie_break(c), groups[c.group].turn))
        return Decision(
            policy=policy.name,
            chosen=chosen,
            candidates=candidates,
            prompt=prompt,
            choices=situation.choices,
            new_tokens=situation.new_tokens(chosen),
            targets=targets,
            due=situation.due,
        )

    def sent(self, decision: Decision) -> Flight:
        """Call once for each `Submit` or `Expect`, in the order in which the group gets them."""
        group = self._groups[decision.group]
        self._turn += 1
        group.turn = self._turn
        flight = group.send(decision)
        self.policy.sent(flight)
        return flight

    def prefilled(self, flight: Flight) -> None:
        """The request has its first token, so from now on the index speaks for its blocks."""
        flight.group.prefilled(flight)

    def finished(self, flight: Flight) -> None:
        """The request has ended on its group, in whatever way. Calling it twice is harmless."""
        if flight.active:
            flight.group.finish(flight)
            self.policy.finished(flight)

    def _gateways(self) -> float:
        """About how many gateways are sending, judged by this one's share of the reported load.

        They see the same reports and choose alike. So each request that no report shows yet is
        counted that many times, or all of them together would overfill the lightest group.
        """
        reported = own = 0
        for group in self._groups.values():
            reported += group.load.running + group.load.waiting
            own += group.own_sequences - group.unreported_sequences
        return min(max((reported + 1) / (own + 1), 1.0), _MOST_GATEWAYS)
