"""The tuned path for NVIDIA GPUs: Triton kernels, cuBLAS through torch, and graphs for decode."""

import os
from importlib.util import find_spec

import torch

from kvmesh.worker.kernels.faults import in_one_line
from kvmesh.worker.kernels.interface import Kernels


class Unavailable(Exception):
    """This device cannot run the tuned kernels. The message says why."""


def load(device: torch.device, dtype: torch.dtype) -> Kernels:
    """The kernels for `device`, which every thread that uses them must make its current device."""
    if torch.version.hip:
        raise Unavailable("they are written for NVIDIA GPUs")
    if find_spec("triton") is None:
        raise Unavailable("Triton is not installed")
    properties = torch.cuda.get_device_properties(device)
    if properties.major < 8:
        raise Unavailable(f"{properties.name} is older than compute capability 8.0")

    # Fused multiply-adds are Triton's default, and 3.9 warns unless one chooses.
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
    # Only now, since the fallback must not need Triton.
    from triton.runtime import driver

    from kvmesh.worker.kernels.cuda.graphs import GraphRecorder
    from kvmesh.worker.kernels.cuda.kernels import CudaKernels
    from kvmesh.worker.kernels.cuda.tiling import Card

    try:
        # Triton builds its driver and launchers with the host's C compiler, which slim images lack.
        with torch.cuda.device(device):
            limits = driver.active.utils.get_device_properties(torch.cuda.current_device())
            capability = 10 * properties.major + properties.minor
            card = Card(properties.multi_processor_count, limits["max_shared_mem"], capability)
            kernels = CudaKernels(device, dtype, card, lambda: GraphRecorder(device))
            probe = torch.ones((1, 16), device=device)
            kernels.rms_norm(probe.to(dtype), probe[0], 1e-6)
    except Exception as error:
        raise Unavailable(f"Triton cannot launch a kernel: {in_one_line(error)}") from error
    return kernels
