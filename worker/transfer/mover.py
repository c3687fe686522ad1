"""One rank's part of every transfer, as the executor sees it. The work runs beside the steps.

Call `export`, `begin` and `reached` in plan order, on the thread and the stream that launch the
steps. Earlier steps may still be in flight, so each call's work waits for a mark on that stream.
"""

from collections.abc import Callable, Sequence
from functools import partial

from kvmesh.worker.cache.work import Demote, Fetch, Report, Save, Sweep
from kvmesh.worker.transfer.disk_queue import DiskQueue
from kvmesh.worker.transfer.exporter import Exporter
from kvmesh.worker.transfer.importer import Importer
from kvmesh.worker.transfer.milestones import Milestones
from kvmesh.worker.transfer.storage import RankStorage
from kvmesh.worker.transfer.supplier import Supplier
from kvmesh.worker.transfer.transport.channel import Channel
from kvmesh.worker.transfer.transport.interface import Supply, Transport
from kvmesh.worker.transfer.transport.links import PeerLinks
from kvmesh.worker.transfer.transport.messages import Read, Stage


class Mover:
    def __init__(
        self,
        storage: RankStorage,
        links: PeerLinks,
        open_transport: Callable[[Supply], Transport],
        report: Callable[[Report], None],
    ) -> None:
        self._storage = storage
        self._milestones = Milestones()
        self._transport = open_transport(Supplier(storage, self._milestones).supply)
        self._disk = DiskQueue(storage.disk, report)
        self._exporter = Exporter(storage, self._disk, report)
        self._importer = Importer(storage, links, self._transport, report)

    def pin_in_background(self) -> None:
        self._storage.pin_in_background()

    def export(self, exports: Sequence[Demote | Save]) -> None:
        self._exporter.export(exports)

    def begin(self, fetches: Sequence[Fetch], sweeps: Sequence[Sweep]) -> None:
        self._importer.begin(fetches)
        for sweep in sweeps:  # in turn, so that a clear follows the saves that were planned first
            self._storage.in_turn(partial(self._disk.sweep, sweep))

    def reached(self, milestone: int) -> None:
        """All the work up to it has been launched. It need not have run."""
        self._milestones.reached(milestone, self._storage.side.mark())

    def lend(self, channel: Channel, request: Read | Stage) -> None:
        """Answer a peer's rank, on any thread."""
        self._transport.answer(channel, request)

    def close(self) -> None:
        self._transport.close()
        self._storage.close()
        self._importer.close()
        self._disk.close()
