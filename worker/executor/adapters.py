"""A rank's part in adapters: it fills slots beside the steps, and tells rows their slots."""

import logging
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from kvmesh.cluster.errors import StartupError
from kvmesh.cluster.model_files.adapter_store import AdapterStore
from kvmesh.worker.cache.work import AdapterLoaded, Report
from kvmesh.worker.executor.batching import BatchBuilder
from kvmesh.worker.kernels.batch import Batch
from kvmesh.worker.kernels.interface import Forward
from kvmesh.worker.models.adapter_weights import AdapterWeights
from kvmesh.worker.scheduler.plan import LoadAdapter, StepPlan
from kvmesh.worker.transfer.tiers.side_stream import Mark, SideStream

log = logging.getLogger("kvmesh.group")

_LOADERS = 2  # so that one download holds up no adapter that is at hand


class AdapterRows:
    """Applies adapters to the steps that have any. The others run as if there were none."""

    def __init__(self, weights: AdapterWeights, builder: BatchBuilder) -> None:
        self._bank, self._builder = weights.bank, builder
        self._slots: dict[int, int] = {}  # by row, as the device has them
        self.in_use = False

    def begin(self, plan: StepPlan) -> None:
        if not (self._slots or plan.adapted):
            return
        started = {row: -1 for _, row in plan.started if row in self._slots} | plan.adapted
        if started:
            rows, slots = self._builder.upload([[*started], [*started.values()]])
            self._bank.row_slots[rows.long()] = slots
            self._slots = {row: n for row, n in (self._slots | started).items() if n >= 0}
        self.in_use = any(step.kv_cache.row in self._slots for step in plan.inputs)

    def forward(self, layers: Forward, accelerate: Callable[[Forward], Forward]) -> Forward:
        """Collective. Steps with adapters and steps without have recordings of their own."""

        def with_adapters(batch: Batch) -> Tensor:
            with self._bank.applied(batch.token_rows):
                return layers(batch)

        plain, adapted = accelerate(layers), accelerate(with_adapters)
        return lambda batch: (adapted if self.in_use else plain)(batch)

    def logits(
        self, head: Callable[[Tensor], Tensor], hidden: Tensor, rows: Iterable[int]
    ) -> Tensor:
        """`rows` has the row of each hidden state."""
        if not self.in_use:
            return head(hidden)
        with self._bank.applied(*self._builder.upload([[*rows]])):
            return head(hidden)


class AdapterLoader:
    def __init__(
        self, weights: AdapterWeights, store: AdapterStore, report: Callable[[Report], None]
    ) -> None:
        self._weights, self._store, self._report = weights, store, report
        self._stream = SideStream(weights.bank.row_slots.device)
        self._threads = ThreadPoolExecutor(_LOADERS, "kvmesh-adapters")

    def begin(self, plan: StepPlan) -> None:
        for load in plan.loads:
            self._threads.submit(self._load, load, self._stream.mark())

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _load(self, load: LoadAdapter, mark: Mark) -> None:
        problem = None
        try:
            folder = self._store.folder_of(load.adapter)
            with torch.inference_mode(), self._stream.after(mark):
                self._weights.load(load.slot, folder)
        except BaseException as error:  # a panic in a Rust library is no `Exception`
            problem = str(error) if isinstance(error, StartupError) else repr(error)
            log.warning("the adapter from %s cannot be loaded: %s", load.adapter.source, problem)
        self._report(Report(adapter=AdapterLoaded(load.slot, problem)))
        self._store.sweep()
