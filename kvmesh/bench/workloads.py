"""The named workloads, as traces, and the text that stands for a trace's blocks."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice, takewhile
from typing import Literal

from kvmesh.simulate.trace import Trace, TraceLine, TraceRequest

WorkloadName = Literal["chat", "documents", "unrelated"]

BLOCK_SIZE = 16  # so lengths are multiples of this, and a shared prefix ends where a block does
_CHAT_TURNS = 4

# With a space before it, each of these is one token in the common vocabularies.
_WORDS = """
the of and to in is was for on that with as it by at from his her an be are this had not but have
they one all were we when there can more if out so up what about into than them only other new some
time these two may then first any now such like our over man even most made after also did many
before must through back years where much your way well down should because each just those people
how too little state good very make world still own see men work long get here between both life
being under never day same another know while last might great old year off come since against
""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Workload:
    name: WorkloadName
    requests: int
    prefixes: int  # documents, or chat sessions that are open at once
    prefix_len: int  # a document, or the system prompt of all chats
    input_len: int  # what is new in each request
    output_len: int
    rate: float  # requests a second, at random moments; infinite for all at once

    def trace(self) -> Trace:
        rng = random.Random(0)  # runs differ in their words only, so that they can be compared
        prompts = {"chat": self._chat, "documents": self._documents, "unrelated": self._unrelated}
        lines, now = [], 0.0
        for ids in islice(prompts[self.name](rng, count()), self.requests):
            lines.append(TraceLine(1000 * now, len(ids) * BLOCK_SIZE, self.output_len, ids))
            now += rng.expovariate(self.rate)
        return Trace.of(lines, BLOCK_SIZE)

    def _chat(self, rng: random.Random, ids: Iterator[int]) -> Iterator[list[int]]:
        """Sessions take turns. A history holds made-up replies, so every run sends the same."""
        system = _fresh(ids, self.prefix_len)
        while True:
            sessions = [list(system) for _ in range(self.prefixes)]
            for _ in range(_CHAT_TURNS):
                for history in sessions:
                    history += _fresh(ids, self.input_len)
                    yield list(history)
                    history += _fresh(ids, self.output_len)

    def _documents(self, rng: random.Random, ids: Iterator[int]) -> Iterator[list[int]]:
        documents = [_fresh(ids, self.prefix_len) for _ in range(self.prefixes)]
        while True:
            yield rng.choice(documents) + _fresh(ids, self.input_len)

    def _unrelated(self, rng: random.Random, ids: Iterator[int]) -> Iterator[list[int]]:
        while True:
            yield _fresh(ids, self.prefix_len + self.input_len)


def _fresh(ids: Iterator[int], tokens: int) -> list[int]:
    return list(islice(ids, math.ceil(tokens / BLOCK_SIZE)))


def scaled(trace: Trace, requests: int | None, speed: float, length: float) -> Trace:
    """A trace's first requests, sooner and shorter. What they share stays in proportion."""
    size = max(1, round(trace.block_size * length))
    return Trace(
        [
            TraceRequest(
                request.arrival / speed,
                math.ceil(request.input_length * size / trace.block_size),
                math.ceil(request.output_length * length),
                request.blocks,
            )
            for request in trace.requests[:requests]
        ],
        size,
    )


def conversations(trace: Trace) -> Iterator[int]:
    """A number for each request. It is the same for those that share more than all of them do."""
    prompts = [request.blocks for request in trace.requests]
    common = sum(1 for _ in takewhile(lambda each: len({*each}) == 1, zip(*prompts, strict=False)))
    numbers: dict[tuple[int, ...], int] = {}
    return (numbers.setdefault(blocks[: common + 1], len(numbers)) for blocks in prompts)


def prompt_text(request: TraceRequest, block_size: int, seed: int) -> str:
    """One word for each token. Equal blocks get equal words, and another seed gets others."""
    words: list[str] = []
    for block in request.blocks:
        words += random.Random(f"{seed} {block}").choices(_WORDS, k=block_size)
    return " ".join(words[: request.input_length])
