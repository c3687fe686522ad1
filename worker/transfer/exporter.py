"""Copies blocks down: from the device to the host tier, and from either to the disk.

The step loop only copies them within the device, behind the steps that it has launched. So their
slots are free at once for whatever it launches next.
"""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import cast

from torch import Tensor

from kvmesh.cluster.cache.identity import Tier
from kvmesh.worker.cache.work import BlockRef, Demote, Report, Save
from kvmesh.worker.transfer.disk_queue import DiskQueue
from kvmesh.worker.transfer.faults import attempt
from kvmesh.worker.transfer.storage import CPU, RankStorage

_STAGED_RUNS = 16  # copies on their way off the device, before the step loop waits for one


class Exporter:
    def __init__(
        self, storage: RankStorage, disk: DiskQueue, report: Callable[[Report], None]
    ) -> None:
        self._storage = storage
        self._disk = disk
        self._report = report
        self._staging = threading.Semaphore(_STAGED_RUNS)

    def export(self, exports: Sequence[Demote | Save]) -> None:
        for lane, group in groupby(exports, lambda op: op.lane if isinstance(op, Demote) else None):
            if lane is None:
                for save in group:
                    self._save(cast(Save, save).block)
            elif self._storage.shard.moves(lane):
                demotes = cast(list[Demote], list(group))
                for run in self._storage.device.runs(lane, len(demotes)):
                    self._demote(lane, demotes[run])

    def _demote(self, lane: int, demotes: list[Demote]) -> None:
        host, slots = self._storage.host, [demote.device_slot for demote in demotes]
        self._stage(lane, slots, partial(host.write, demotes), partial(host.spoil, demotes))

    def _save(self, block: BlockRef) -> None:
        skip = partial(self._report, Report(saves=1))

        def queue(parts: list[Tensor]) -> None:
            self._disk.save(block, [part[0].cpu() for part in parts])

        def queue_from_host() -> None:
            queue(self._storage.host.read([block], CPU))

        shard = self._storage.shard
        if shard.rank == 0 and not shard.moves(block.lane):
            self._storage.in_turn(partial(self._disk.save, block, []))  # as a receipt
        elif not shard.moves(block.lane):
            skip()
        elif block.tier is Tier.DEVICE:
            self._stage(block.lane, [block.slot], queue, skip)
        else:
            what = "a read of the host cache"
            self._storage.in_turn(lambda: attempt(what, queue_from_host) or skip())

    def _stage(
        self,
        lane: int,
        slots: list[int],
        use: Callable[[list[Tensor]], None],
        lost: Callable[[], None],
    ) -> None:
        """Copy slots now, and `use` the copy in turn. If either fails, `lost` is called."""
        storage = self._storage
        self._staging.acquire()
        parts: list[Tensor] = []
        copied = attempt("a copy of blocks", lambda: parts.extend(storage.device.read(lane, slots)))
        mark = storage.side.mark()

        def deliver() -> None:
            with storage.side.after(mark):
                use(parts)

        def finish() -> None:
            if not (copied and attempt("a copy off the device", deliver)):
                lost()
            self._staging.release()

        storage.in_turn(finish)
