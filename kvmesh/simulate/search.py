"""Finds the highest rung of a ladder that passes, with several tries under way at once."""

import asyncio
from collections.abc import Callable, Coroutine
from itertools import pairwise
from typing import Any


async def highest_passing(
    passes: Callable[[int], Coroutine[Any, Any, bool]], rungs: range, guess: int, width: int
) -> int | None:
    """A rung that passed, below one that failed or at the top. None if the lowest fails.

    It strides away from `guess` until it knows a pass and a failure, and then divides the gap. A
    try is cancelled once another has answered its question.
    """
    passed, failed = rungs.start - 1, rungs.stop
    guess = min(max(guess, passed + 1), failed - 1)
    tries: dict[int, asyncio.Task[bool]] = {}
    async with asyncio.TaskGroup() as tasks:
        while failed - passed > 1:
            while len(tries) < min(width, failed - passed - 1):
                rung = _next([passed, *sorted(tries), failed], rungs, guess)
                tries[rung] = tasks.create_task(passes(rung))
            await asyncio.wait(tries.values(), return_when=asyncio.FIRST_COMPLETED)
            for rung, task in sorted(tries.items()):
                if task.done() and passed < rung < failed:
                    passed, failed = (rung, failed) if task.result() else (passed, rung)
            for rung in [rung for rung in tries if not passed < rung < failed]:
                tries.pop(rung).cancel()
    return passed if passed in rungs else None


def _next(known: list[int], rungs: range, guess: int) -> int:
    """The middle of the gap that most likely has the answer. `known` has the tries under way."""
    if known == [rungs.start - 1, rungs.stop]:
        return guess
    gaps = []
    for low, high in pairwise(known):
        if high - low > 1:
            # An open end counts as a little further out than the search has come so far.
            if low not in rungs:
                low = max(low, high - 2 * (abs(guess - high) + 2))
            if high not in rungs:
                high = min(high, low + 2 * (abs(guess - low) + 2))
            gaps.append((high - low, -low, (low + high) // 2))
    return max(gaps)[-1]
