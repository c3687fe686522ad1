"""Virtual time, and what is to happen in it."""

import heapq
from collections.abc import Callable
from itertools import count

from kvmesh.cluster.clock import VirtualClock


class Timeline(VirtualClock):
    def __init__(self) -> None:
        super().__init__()
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()

    def at(self, moment: float, event: Callable[[], None]) -> None:
        """Events of one moment happen in the order in which they were given."""
        heapq.heappush(self._events, (moment, next(self._order), event))

    def run_until(self, moment: float) -> None:
        events = self._events
        while events and events[0][0] <= moment:
            self.now, _, event = heapq.heappop(events)
            event()

    def clear(self) -> None:
        self._events.clear()
