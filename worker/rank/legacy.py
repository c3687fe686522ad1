"""What a rank leaves to the next one in its process, which loads other weights or wakes up."""

from contextlib import ExitStack
from dataclasses import dataclass, field

from kvmesh.cluster.model_files.watched import ModelFiles
from kvmesh.worker.cache.meter import WarmUp
from kvmesh.worker.distributed.axes import Axes
from kvmesh.worker.models.replacement import Shapes
from kvmesh.worker.rank.self_check import Faults


@dataclass
class Legacy:
    # NCCL's communicators are slow to make, and cannot be closed while a graph holds their calls.
    axes: Axes | None = None
    ties: ExitStack = field(default_factory=ExitStack)  # closes them
    warm_up: WarmUp | None = None
    faults: Faults | None = None  # of the kernels, once they have been checked
    files: ModelFiles | None = None  # that were last loaded
    shapes: Shapes = field(default_factory=dict)  # of their tensors

    def untie(self) -> None:
        """After a failed start, when other ranks may be waiting in a collective."""
        self.axes = None
        self.ties.close()
