"""The one way in which blocks' bytes move between groups. Each carrier is a file beside this."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from torch import Tensor

from kvmesh.worker.transfer.tiers.shard import Place
from kvmesh.worker.transfer.transport.channel import Channel
from kvmesh.worker.transfer.transport.messages import Read, Shipment, Stage
from kvmesh.worker.transfer.transport.pull import Pull, Run
from kvmesh.worker.transfer.transport.staging import Buffer

_MOST_RUN_SECONDS = 60.0

# The lender's side of a run, by a deadline. It gathers the bytes at the start of the buffer, in the
# portable form. With no buffer, it shows them where they lie in its pool.
Supply = Callable[[Read, Buffer | None, float], tuple[Shipment, list[memoryview]]]


def lenders_deadline(timeout: float) -> float:
    """However long a peer says that it will wait, it holds a buffer no longer than this."""
    return time.monotonic() + min(timeout, _MOST_RUN_SECONDS)


class Target(Protocol):
    """The puller's side: the slots that a fetch fills. It raises once they are not the fetch's."""

    def write(self, run: Run, parts: Sequence[Tensor]) -> None:
        """The parts may be overwritten once this returns."""

    def form(self, lane: int) -> str:
        """The name of the slots' own form if `in_place` can show them, and else empty."""

    def in_place(self, run: Run, place: Place) -> AbstractContextManager[list[memoryview]]:
        """That place's memory, to fill before the block is left."""


class Transport(Protocol):
    """One rank's end. It is made with its `Supply`, and any thread may call it."""

    def pull(self, pull: Pull, target: Target) -> None:
        """Bring every block by the pull's deadline. If it raises, none of them counts."""

    def answer(self, channel: Channel, request: Read | Stage) -> None:
        """Reply to a peer's transport."""

    def close(self) -> None: ...
