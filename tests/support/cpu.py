"""What the tests of the tuned CPU kernels share: the paths to run, batches, and a comparison."""

import platform
import shutil
import sys
from itertools import accumulate

import pytest
import torch

from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.worker.distributed.topology import Topology
from kvmesh.worker.kernels.batch import Batch
from kvmesh.worker.kernels.reference import TorchKernels
from kvmesh.worker.models import inspect_model, load_model

# Where the extension could have been built, its absence is a failure and not a reason to skip.
if (sys.platform, platform.machine()) != ("linux", "x86_64") or not shutil.which("c++"):
    pytest.skip("the C++ extension cannot be built here", allow_module_level=True)

from kvmesh.worker.kernels.cpu import _native
from kvmesh.worker.kernels.cpu.kernels import CpuKernels

RUNNABLE = _native.runnable_isas()
# The stand-ins are slow, and prove nothing more where the CPU has the real instructions.
ISAS = [isa for isa in RUNNABLE if "emulated" not in isa or "avx512-bf16" not in RUNNABLE]
REAL_ISAS = [isa for isa in RUNNABLE if "emulated" not in isa]
DTYPES = [torch.bfloat16, torch.float16, torch.float32]

every_path = pytest.mark.parametrize(
    ("isa", "dtype"), [(isa, dtype) for isa in ISAS for dtype in DTYPES], ids=str
)


def back_ends(isa, dtype, threads=3):
    """The tuned kernels, and the reference in float32."""
    return CpuKernels(dtype, threads, isa), TorchKernels(torch.device("cpu"), torch.float32)


def randn(*shape, dtype=torch.float32, scale=1.0):
    """Float32 values that `dtype` holds exactly."""
    return (torch.randn(shape) * scale).to(dtype).float()


def strided(x):
    """The same matrix as a slice of a wider one, with NaN on both sides."""
    return torch.nn.functional.pad(x, (3, 2), value=torch.nan)[:, 3:-2]


def product_tolerance(isa, dtype):
    """Only the BF16 path rounds a product's other operand, and only to bfloat16."""
    return 2e-2 if dtype == torch.bfloat16 and "bf16" in isa else 2e-5


def assert_close(actual, expected, tolerance=2e-5):
    assert actual.is_contiguous()
    scale = float(expected.square().mean().sqrt()) if expected.numel() else 0.0
    torch.testing.assert_close(actual, expected, atol=tolerance * scale, rtol=tolerance)


def ints(values):
    return torch.tensor(list(values), dtype=torch.int32)


def batch_of(table, spans):
    """`spans` has (row, first position, count) for each sequence."""
    spans = sorted(spans, key=lambda span: span[2] > 1)
    counts = [count for _, _, count in spans]
    positions = ints(p for _, first, count in spans for p in range(first, first + count))
    return Batch(
        token_ids=positions * 0,
        positions=positions,
        token_rows=ints(row for row, _, count in spans for _ in range(count)),
        query_starts=ints(accumulate(counts, initial=0)),
        context_lens=ints(first + count for _, first, count in spans),
        rows=ints(row for row, _, _ in spans),
        tables=(table,),
        decodes=counts.count(1),
    )


def run_of(row, first, count):
    """The spans of a token and its drafts."""
    return [(row, first + i, 1) for i in range(count)]


def load_on(kernels, folder, collectives, **options):
    dtype = str(kernels.dtype).removeprefix("torch.")
    config = ServeConfig(
        model=str(folder), dtype=dtype, tensor_parallel_size=collectives.size, **options
    )
    spec = inspect_model(config)
    topology = Topology(spec.family.num_hidden_layers, collectives)
    return load_model(config, spec, kernels, topology, lambda _: None)[0]
