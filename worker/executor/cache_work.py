"""What a rank does to its cache and its block tables round each step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from kvmesh.worker.cache.work import milestone
from kvmesh.worker.executor.batching import BatchBuilder
from kvmesh.worker.scheduler.plan import StepPlan
from kvmesh.worker.transfer.mover import Mover
from kvmesh.worker.transfer.tiers.device import DeviceStores


class CacheWorker:
    def __init__(
        self,
        stores: DeviceStores,
        mover: Mover,
        builder: BatchBuilder,
        preparations: Sequence[Callable[[StepPlan], None]] = (),
    ) -> None:
        """`preparations` get each plan before its forward pass."""
        self._preparations = preparations
        self._stores, self._mover, self._builder = stores, mover, builder

    @contextmanager
    def step(self, plan: StepPlan) -> Iterator[None]:
        """Launch the plan's forward pass inside this."""
        if work := plan.work:
            self._stores.spread(work.spreads)
            self._mover.export(work.exports)
            self._stores.copy(work.copies)
            self._mover.begin(work.fetches, work.sweeps)
        self._mover.reached(milestone(plan.number, computed=False))
        self._builder.write(plan.table_writes, plan.inputs)
        for prepare in self._preparations:
            prepare(plan)
        yield
        self._mover.reached(milestone(plan.number, computed=True))
