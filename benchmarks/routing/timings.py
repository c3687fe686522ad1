"""Measures what the simulator must be told of a server, with probes that are not of the load."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from statistics import fmean

from kvmesh.bench.client import Measurement, Target, drive
from kvmesh.bench.workloads import BLOCK_SIZE
from kvmesh.router.routing.speeds import Speeds
from kvmesh.router.routing.targets import TargetSettings
from kvmesh.simulate.scenario import Scenario
from kvmesh.simulate.trace import Trace, TraceRequest

_TURN, _LONG, _REPLY = 128, 1280, 16  # tokens
_ROUNDS = 6


class Probes:
    """Short turns, at a conversation's start and after a long one.

    All groups get one at a time, since groups that share a machine slow each other.
    """

    def __init__(self, target: Target, groups: int) -> None:
        self._target, self._groups, self._seeds = target, groups, count(1)
        self._short: list[Measurement] = []
        self._long: list[Measurement] = []

    def run(self) -> None:
        for _ in range(_ROUNDS):
            self._short += self._send(_TURN, next(self._seeds))
        self._send(_LONG, seed := next(self._seeds))
        for turn in range(1, _ROUNDS + 1):
            self._long += self._send(_LONG + turn * _TURN, seed)

    def _send(self, tokens: int, seed: int) -> list[Measurement]:
        """Nothing is measured if they share a group."""
        blocks = (
            range(g, tokens // BLOCK_SIZE * self._groups, self._groups) for g in range(self._groups)
        )
        trace = Trace([TraceRequest(0, tokens, _REPLY, (*ids,)) for ids in blocks], BLOCK_SIZE)
        samples = asyncio.run(drive(self._target, trace, seed, None))
        return samples if len({sample.group for sample in samples}) == self._groups else []

    def timed(self, scenario: Scenario) -> Scenario:
        (near, near_prompt, near_step), (far, far_prompt, far_step) = map(
            _means, (self._short, self._long)
        )
        attention = (far_prompt - near_prompt) / (far - near)
        context = (far_step - near_step) / (far - near)
        # Only the step's time and the prefill rate count for the targets that a server sets itself.
        targets = TargetSettings().at(Speeds(far_step, 1 / far_prompt, 0, 0, 0, 0))
        return replace(
            scenario,
            step_seconds=near_step - near * context,
            context_seconds=context,
            prefill_rate=1 / (near_prompt - near * attention),
            attention_seconds=attention,
            fair_first_token_seconds=targets.first_token,
            prompt_token_seconds=targets.prompt_token,
            token_seconds=targets.token,
        )


def _means(samples: Sequence[Measurement]) -> tuple[float, float, float]:
    """The position of a computed prompt token, its seconds, and those of a token of the reply."""
    step = fmean((s.chunks[-1] - s.chunks[0]) / (s.output_tokens - 1) for s in samples)
    computed = fmean(s.prompt_tokens - (s.cached_tokens or 0) for s in samples)
    position = fmean(s.prompt_tokens for s in samples) - computed / 2
    return position, (fmean(s.chunks[0] - s.sent for s in samples) - step) / computed, step
