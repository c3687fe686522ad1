"""Decode steps without Python between the kernels.

The first decode-only step of each size runs as usual, while the extension records its kernel calls.
Later steps of that size write their batch to the same addresses, and replay the calls in C++.
"""

import logging

import torch
from torch import Tensor

from kvmesh.worker.kernels.batch import Batch
from kvmesh.worker.kernels.cpu import _native
from kvmesh.worker.kernels.cpu.addresses import rows_of
from kvmesh.worker.kernels.interface import Forward
from kvmesh.worker.torch_internals import OperationWatch

logger = logging.getLogger(__name__)


class Replayer:
    """A `Forward`. The result of a decode step is overwritten by the next one."""

    def __init__(self, runner: _native.Runner, forward: Forward, max_seqs: int) -> None:
        self._runner = runner
        self._forward = forward
        self._max_seqs = max_seqs
        self._inputs = torch.zeros((4, max_seqs), dtype=torch.int32)
        self._writable = self._inputs.numpy()
        self._starts = torch.arange(max_seqs + 1, dtype=torch.int32)
        self._output: Tensor | None = None
        self._recordings: dict[int, tuple[_native.Recording, Tensor]] = {}
        self.replays = 0

    def __call__(self, batch: Batch) -> Tensor:
        size = batch.decodes
        if not batch.replayable or size > self._max_seqs:
            return self._forward(batch)
        for row, field in enumerate(batch.decode_columns):
            self._writable[row, :size] = field.numpy()
        if size not in self._recordings:
            return self._record(batch)
        recording, result = self._recordings[size]
        self._runner.replay(recording)
        self.replays += 1
        return result

    def _record(self, batch: Batch) -> Tensor:
        size = batch.decodes
        fixed = Batch.of_decodes(self._inputs[:, :size], self._starts, batch.tables)
        self._runner.begin_recording()
        try:
            with OperationWatch() as watch:  # a replay would leave torch's work out
                hidden = self._forward(fixed)
            # One output for all sizes, so that all recordings can share their other buffers.
            if self._output is None:
                self._output = hidden.new_empty((self._max_seqs, hidden.shape[1]))
            result = self._output[:size]
            self._runner.copy(rows_of(hidden), rows_of(result, *hidden.shape))
        finally:
            recording = self._runner.end_recording()
        if watch.seen:
            logger.info("Decode steps are not replayed: the model calls %s", sorted(watch.seen))
            self._max_seqs = 0
        else:
            self._recordings[size] = recording, result
        return result
