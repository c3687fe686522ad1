"""Replays steps from recordings, one for each of a few batch sizes.

A recording reads fixed addresses, so a step is copied into standing buffers and padded to the next
recorded size. Padding is sequences of one token at position 0 that use the tables' scratch row.
Only `GraphRecorder` touches CUDA.
"""

import gc
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from kvmesh.worker.kernels.batch import Batch
from kvmesh.worker.kernels.graph_sizes import recorded_sizes
from kvmesh.worker.kernels.interface import Forward, Sized

Step = Callable[[], Tensor]
Recorder = Callable[[Step], Step]  # the result repeats the step's device work, into one tensor


class GraphRecorder:
    """Records CUDA graphs that share one memory pool, so only one result is valid at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, step: Step) -> Step:
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        # torch's own context would leave this stream current after a recording that failed.
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            step()  # a recording cannot load a kernel, connect NCCL or set up cuBLAS for its stream
            graph = torch.cuda.CUDAGraph()
            # In the default mode a CUDA call by any other thread would spoil the recording, be it
            # a transfer or NCCL's watchdog.
            recording = torch.cuda.graph(
                graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"
            )
            with _uncollected(), recording:
                result = step()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


@contextmanager
def _uncollected() -> Iterator[None]:
    """To free an older graph in the middle of a recording would spoil it."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Recordings:
    """A `Sized`. Every rank must build it at once, and then ask it for the same sizes."""

    def __init__(self, step: Sized, most: int, record: Recorder) -> None:
        self._step, self._sizes = step, recorded_sizes(most)
        self.largest = self._sizes[-1]
        # Largest first: the others then fit in the memory that it has freed.
        self._replays = {size: record(partial(step, size)) for size in reversed(self._sizes)}

    def __call__(self, count: int) -> Tensor:
        if count > self.largest:
            return self._step(count)
        return self._replays[self._sizes[bisect_left(self._sizes, count)]]()[:count]


class ReplayedForward:
    """A `Forward` whose decode-only steps are `Recordings`."""

    def __init__(
        self, forward: Forward, tables: tuple[Tensor, ...], max_seqs: int, record: Recorder
    ) -> None:
        self._forward, device = forward, tables[0].device
        # Token ids, positions, context lengths and rows.
        padding = [[0], [0], [1], [len(tables[0]) - 1]]
        self._padding = torch.tensor(padding, dtype=torch.int32).to(device)
        self._inputs = inputs = self._padding.repeat(1, max_seqs)
        starts = torch.arange(max_seqs + 1, dtype=torch.int32, device=device)
        self._filled = 0  # columns of the inputs that are not padding
        self._recordings = Recordings(
            lambda size: forward(Batch.of_decodes(inputs[:, :size], starts, tables)),
            max_seqs,
            record,
        )
        self.replayed_steps = 0

    def __call__(self, batch: Batch) -> Tensor:
        count = batch.decodes
        if not batch.replayable or count > self._recordings.largest:
            return self._forward(batch)
        self._inputs[:, :count] = torch.stack(batch.decode_columns)
        if count < self._filled:  # or sequences that have left would write to their old blocks
            self._inputs[:, count : self._filled] = self._padding
        self._filled = count
        self.replayed_steps += 1
        return self._recordings(count)
