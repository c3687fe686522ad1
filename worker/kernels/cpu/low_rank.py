"""LoRA factors in the panels that the extension multiplies by; csrc/types.h has the layout.

They are float16 beside any 16-bit model, since every instruction set multiplies that by float32
without first converting the activations. NumPy packs them: the extension's threads are the step's.
"""

from collections.abc import Sequence

import numpy as np
import torch

from kvmesh.worker.kernels.cpu import _native
from kvmesh.worker.kernels.cpu.coding import PANEL, native_dtype
from kvmesh.worker.kernels.cpu.pages import Slabs
from kvmesh.worker.kernels.low_rank import Pair, Part


def _padded(count: int, unit: int) -> int:
    return count + -count % unit


class PanelLowRank:
    """Implements `LowRankStore`."""

    def __init__(
        self,
        slots: int,
        rank: int,
        inputs: int,
        parts: Sequence[Part],
        dtype: torch.dtype,
        slabs: Slabs,
    ) -> None:
        dtype = dtype if dtype == torch.float32 else torch.float16
        self.inputs = max(part.first_input for part in parts) + inputs
        self.outputs = max(part.first_output + part.outputs for part in parts)
        # All parts' A and then all their B, which is the order in which they are read.
        sizes = [_padded(rank, PANEL) * _padded(inputs, 2)] * len(parts)
        sizes += [_padded(part.outputs, PANEL) * _padded(rank, 2) for part in parts]
        *starts, size = np.cumsum([0, *sizes]).tolist()
        self._starts = np.reshape(starts, (2, -1)).T
        self._places = np.hstack([parts, self._starts * dtype.itemsize]).astype(np.int64, order="C")
        memory = slabs.take(slots * size * dtype.itemsize)[: slots * size * dtype.itemsize]
        self._values = memory.view(dtype).view(slots, size).numpy()
        self._ranks = np.zeros((slots, len(parts)), np.int32)
        self._scales = np.zeros((slots, len(parts)), np.float32)
        self._dtype = dtype
        self.native = _native.LowRank(
            memory.data_ptr(),
            native_dtype(dtype),
            *(slots, size * dtype.itemsize, len(parts), inputs, rank),
            *(each.ctypes.data for each in (self._places, self._ranks, self._scales)),
        )

    def write(self, slot: int, pairs: Sequence[Pair | None]) -> None:
        for pair, starts in zip(pairs, self._starts, strict=True):
            for matrix, start in zip(pair[:2], starts, strict=True) if pair else ():
                _pack(matrix.to(self._dtype).numpy(), self._values[slot, start:])
        self._ranks[slot] = [_padded(len(pair.down), 2) if pair else 0 for pair in pairs]
        self._scales[slot] = [pair.scale if pair else 0.0 for pair in pairs]


def _pack(matrix: np.ndarray, into: np.ndarray) -> None:
    outputs, depth = matrix.shape
    if outputs % PANEL or depth % 2:
        matrix = np.pad(matrix, ((0, -outputs % PANEL), (0, depth % 2)))
    panels = matrix.reshape(len(matrix) // PANEL, PANEL, matrix.shape[1]).transpose(0, 2, 1)
    into[: panels.size].reshape(panels.shape)[...] = panels
