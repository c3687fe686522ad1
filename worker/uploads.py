"""Host numbers on their way to a device, without a wait for the work that is queued there."""

from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor


def upload(data: Any, dtype: DTypeLike, device: torch.device) -> Tensor:
    """torch keeps a pinned buffer from other uses until its copy has run."""
    host = torch.from_numpy(np.asarray(data, dtype))
    if device.type == "cuda":  # a copy from pageable memory may wait for the stream
        host = host.pin_memory()
    return host.to(device, non_blocking=True)
