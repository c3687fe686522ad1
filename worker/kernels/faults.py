"""Words for what is wrong with a kernel, as the checks at start-up find it."""

from collections.abc import Callable

import torch
from torch import Tensor

from kvmesh.cluster.errors import StartupError

_LONGEST = 200  # characters of an error


def disagreement(
    actual: Tensor, expected: Tensor, tolerance: float, outliers: int = 0
) -> str | None:
    """Row by row, so that one wrong token cannot hide. A short row counts as a typical one."""
    if actual.shape != expected.shape:
        return f"its result has the shape {[*actual.shape]}, not {[*expected.shape]}"
    lengths = expected.float().norm(dim=1)
    lengths = lengths.maximum(lengths.square().mean().sqrt()).clamp(min=1e-30)
    errors = ((actual.float() - expected.float()).norm(dim=1) / lengths).nan_to_num(torch.inf)
    (worst,) = errors.topk(1 + outliers).values[-1:].cpu().tolist()
    if worst <= tolerance:
        return None
    return f"it differs from torch's by {worst:.2g}" if worst < 1e30 else "it gives NaN or infinity"


def fault_of(name: str, device: torch.device, check: Callable[[], str | None]) -> str | None:
    """What `check` returns or raises. Some faults leave a GPU unfit for anything more."""
    try:
        return check()
    except Exception as error:
        reason = in_one_line(error)
    try:
        torch.zeros(1, device=device).cpu()
    except RuntimeError:
        raise StartupError(
            f"the tuned kernel {name} broke the GPU's context ({reason}); pass --kernels torch"
        ) from None
    return f"it fails with {reason}"


def in_one_line(error: BaseException) -> str:
    """Triton's compiler quotes the source first, and puts the cause in a chained error."""
    while error.__cause__ is not None:
        error = error.__cause__
    text = getattr(error, "error_message", None) or str(error)
    first = text.strip().partition("\n")[0]
    return f"{type(error).__name__}: {first}".removesuffix(": ")[:_LONGEST]
