"""Finds the tuned kernels that do not work on this card, with this driver and this Triton.

A trial step runs on plain torch, and each distinct call of a tuned kernel is noted. Then each gets
random work beside torch's. Only the trial is collective, so no fault can leave a rank waiting.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

from torch import Tensor

from kvmesh.worker.kernels.batch import Batch
from kvmesh.worker.kernels.cuda.probes import Probe, Probes
from kvmesh.worker.kernels.faults import disagreement, fault_of
from kvmesh.worker.kernels.interface import Kernels, RecurrentStore
from kvmesh.worker.kernels.low_rank import DenseLowRank, Selection
from kvmesh.worker.kernels.reference.attention import PagedStore
from kvmesh.worker.kernels.reference.products import Affine

TUNED = tuple(name for name in vars(Probes) if not name.startswith("_"))
_LIBRARY = ("linear", "embed")  # which are torch's own for plain weights
_NO_SHAPE = ("lane", "layer")

Call = tuple[str, tuple[Any, ...]]


def noted_calls(tuned: Kernels, plain: Kernels, trial: Callable[[], None]) -> list[Call]:
    calls: dict[Hashable, Call] = {}

    def note(name: str, *arguments: Any) -> Any:
        if not (name in _LIBRARY and isinstance(arguments[1], Affine)):
            rowless = (each[:0] if isinstance(each, Tensor) else each for each in arguments)
            calls.setdefault((name, *map(_form, rowless)), (name, arguments))
        return getattr(plain, name)(*arguments)

    stand_ins: dict[str, Any] = {name: partial(note, name) for name in TUNED}
    stand_ins["expands"] = lambda op, expansion, batch: not batch.decodes
    vars(tuned).update(stand_ins)
    try:
        trial()
    finally:
        for name in stand_ins:
            delattr(tuned, name)
    return [*calls.values()]


def faults_of(
    tuned: Kernels, plain: Kernels, calls: list[Call], probes: Probes, tell: Callable[[str], None]
) -> Iterator[tuple[str, str]]:
    """A fault for each kernel that has one. A kernel comes before those that call it."""
    for name in TUNED:
        for arguments in (arguments for called, arguments in calls if called == name):
            tell(name)
            probe = getattr(probes, name)(*arguments)
            compare = partial(_compare, probe, tuned, probe.run(plain))
            if fault := fault_of(name, tuned.device, compare):
                yield name, fault
                break


def _compare(probe: Probe, tuned: Kernels, expected: list[Tensor]) -> str | None:
    pairs = zip(probe.run(tuned), expected, strict=True)
    return next(filter(None, (disagreement(*pair, *probe[1:]) for pair in pairs)), None)


def _form(value: Any) -> Hashable:
    """Equal for the arguments of calls that differ only in their numbers, and in their layers."""
    if isinstance(value, Tensor):
        return value.dtype, value.shape, value.stride(), int(value.storage_offset()) % 16
    if isinstance(value, Batch | RecurrentStore | Selection):
        return None
    if isinstance(value, tuple):
        return tuple(map(_form, value))
    if isinstance(value, PagedStore):
        return value.cells.in_order, value.parts[0].dtype
    if isinstance(value, DenseLowRank):
        return value.parts, value.down.shape
    if is_dataclass(value):
        return tuple(
            _form(getattr(value, f.name)) for f in fields(value) if f.name not in _NO_SHAPE
        )
    return value  # type: ignore[no-any-return]
