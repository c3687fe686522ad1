"""The fetches that a rank has under way. Each ends once, by its deadline at the latest.

Its slots may be another's as soon as it is reported. So a read that comes back later than that, as
from a disk that hung, finds the way to the device shut.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from kvmesh.cluster.logs import Seldom
from kvmesh.worker.cache.work import Fetch, Report
from kvmesh.worker.transfer.storage import RankStorage
from kvmesh.worker.transfer.tiers.shard import Place
from kvmesh.worker.transfer.tiers.side_stream import Mark

log = logging.getLogger("kvmesh.cache")

# How long a fetch from this group's own tiers may go without a block arriving.
STALL_SECONDS = 60.0
_WATCH_SECONDS = 0.5


class Arrival:
    """This rank's part of one fetch, as a transport's `Target`. An index in it names a block."""

    def __init__(
        self, fetch: Fetch, mark: Mark, storage: RankStorage, report: Callable[[Report], None]
    ) -> None:
        self.fetch, self.mark = fetch, mark
        self.deadline = time.monotonic() + (fetch.lender.timeout if fetch.lender else STALL_SECONDS)
        self.ended = False
        self._storage, self._report = storage, report
        self._missing = {n for n, b in enumerate(fetch.blocks) if storage.shard.moves(b.lane)}
        self._lock = threading.Lock()

    def write(self, run: Sequence[int], parts: Sequence[Tensor]) -> None:
        """Blocks of one lane. They count only once they are confirmed."""
        with self._slots(run) as (lane, slots), self._storage.side.after(self.mark):
            self._storage.device.write(lane, slots, parts)
        if self.fetch.lender is None:
            self.deadline = time.monotonic() + STALL_SECONDS

    def form(self, lane: int) -> str:
        return self._storage.device.form if self._storage.device.has_views(lane) else ""

    @contextmanager
    def in_place(self, run: Sequence[int], place: Place) -> Iterator[list[memoryview]]:
        """The fetch cannot end while this is open, so leave it by the deadline."""
        with self._slots(run) as (lane, slots):
            yield self._storage.device.views(lane, slots, place)

    def confirm(self, indexes: Iterable[int]) -> None:
        with self._lock:
            self._missing.difference_update(indexes)

    def end(self) -> None:
        with self._lock:
            ended, self.ended, failed = self.ended, True, sorted(self._missing)
        if not ended:
            self._report(Report(job=self.fetch.job, failed=failed))

    @contextmanager
    def _slots(self, run: Sequence[int]) -> Iterator[tuple[int, list[int]]]:
        with self._lock:
            if self.ended:
                raise TimeoutError("its blocks came too late")
            yield self.fetch.blocks[run[0]].lane, [self.fetch.targets[index] for index in run]


class Arrivals:
    """Ends those that are overdue, whatever their readers are stuck in."""

    def __init__(self) -> None:
        self._open: set[Arrival] = set()
        self._log = Seldom(log)
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="kvmesh-arrivals", daemon=True).start()

    def add(self, arrival: Arrival) -> None:
        self._open.add(arrival)

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        while not self._closed.wait(_WATCH_SECONDS):
            for arrival in self._open.copy():
                if not arrival.ended and arrival.deadline < time.monotonic():
                    self._log.warning("a fetch of blocks took too long, and is given up")
                    arrival.end()
                if arrival.ended:
                    self._open.discard(arrival)
