"""A rank's own GPU, which is the first that its process sees."""

import torch

from kvmesh.cluster.errors import StartupError


def enter_gpu(device: torch.device) -> None:
    """Each thread that launches work must. `is_available` would hide why there is no GPU."""
    try:
        torch.cuda.init()
        torch.cuda.set_device(device)
    except (AssertionError, RuntimeError) as error:  # the first, from a build with no CUDA
        reason = " ".join(str(error).split())
        raise StartupError(
            f"torch {torch.__version__} cannot use a GPU on this rank's node: {reason}"
        ) from None
