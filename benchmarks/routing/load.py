"""An agent-like load: long conversations that grow by a tool's output and a reply at each turn."""

import random
from collections.abc import Iterator
from itertools import count, islice

from kvmesh.bench.workloads import BLOCK_SIZE
from kvmesh.simulate.trace import Trace, TraceLine

AGENTS = 12  # at work at one time; one that ends its task takes the next
_SYSTEM_BLOCKS = 16  # of 16 tokens, as are the next three
_TASK_BLOCKS = 8, 24
_TOOL_BLOCKS = 2, 16
_LAST_BLOCKS = 96, 160  # a task ends when its context is this long
_REPLY_TOKENS = 4, 28
_THINKING = 0.25, 1.75  # between an agent's turns, as a multiple of the mean


def agents(requests: int, seed: int) -> Trace:
    """About one request a second. The agents begin one after another, each with a new task."""
    rng, ids = random.Random(seed), count()
    system = _fresh(ids, _SYSTEM_BLOCKS)

    def turns(now: float) -> Iterator[TraceLine]:
        while True:
            history = system + _fresh(ids, rng.randint(*_TASK_BLOCKS))
            last = rng.randint(*_LAST_BLOCKS)
            while len(history) < last:
                reply = rng.randint(*_REPLY_TOKENS)
                yield TraceLine(1000 * now, len(history) * BLOCK_SIZE, reply, history)
                history = history + _fresh(ids, rng.randint(*_TOOL_BLOCKS))
                now += AGENTS * rng.uniform(*_THINKING)

    starts = range(0, 3 * AGENTS, 3)
    lines = [line for start in starts for line in islice(turns(start), requests)]
    return Trace.of(sorted(lines, key=lambda line: line.timestamp)[:requests], BLOCK_SIZE)


def _fresh(ids: Iterator[int], blocks: int) -> list[int]:
    return list(islice(ids, blocks))
