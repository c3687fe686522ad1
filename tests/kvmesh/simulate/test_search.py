"""The search finds the edge from any guess, however its tries overlap."""

import asyncio
import random

import pytest

from kvmesh.simulate.search import highest_passing


@pytest.mark.parametrize("width", [1, 2, 8])
def test_it_finds_the_edge_in_few_tries_and_leaves_none_running(width):
    rng = random.Random(width)

    async def search(edge, guess):
        tried, running = [], set()

        async def passes(rung):
            tried.append(rung)
            running.add(rung)
            try:
                for _ in range(rng.randrange(5)):
                    assert len(running) <= 2 * width  # with those that are being cancelled
                    await asyncio.sleep(0)
            finally:
                running.remove(rung)
            return rung <= edge

        found = await highest_passing(passes, range(-100, 100), guess, width)
        assert found == (min(edge, 99) if edge >= -100 else None)
        assert not running and len(tried) == len(set(tried))
        return len(tried)

    for _ in range(100):
        assert asyncio.run(search(rng.randint(-110, 110), rng.randint(-110, 110))) <= 16 * width
    assert asyncio.run(search(7, 7)) <= 3 * width
