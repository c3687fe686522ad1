"""Which path is chosen, what is said about it, and how its threads behave."""

import platform
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from kvmesh.worker.kernels import cpu
from kvmesh.worker.kernels.cpu import choice
from kvmesh.worker.kernels.select import select_kernels
from tests.support.cpu import DTYPES, ISAS, RUNNABLE, CpuKernels, randn


def description():
    return select_kernels(torch.device("cpu"), torch.bfloat16, 2, "auto").description


def test_the_widest_real_instruction_set_is_chosen():
    with open("/proc/cpuinfo") as cpuinfo:
        flags = cpuinfo.read()
    names = {"amx_bf16": "AMX-BF16"} if not choice._native.amx_refusal() else {}
    names |= {"avx512_bf16": "AVX512-BF16", "avx512_vnni": "AVX512-VNNI", "avx2": "AVX2"}
    name = next(name for flag, name in names.items() if flag in flags)
    assert description().partition(" (")[0] == f"C++ kernels, {name}, 2 threads"
    assert "self-check" not in description()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("isa", RUNNABLE)
def test_every_path_passes_the_self_check(isa, dtype):
    assert choice.agrees_with_baseline(CpuKernels(dtype, 1, isa))


@pytest.mark.skipif(len(ISAS) == 1, reason="this build has only one path")
def test_a_path_that_fails_the_self_check_gives_way_to_avx2(monkeypatch):
    wide = next(isa for isa in ISAS if isa != "avx2")
    monkeypatch.setattr(choice._native, "runnable_isas", lambda: [wide, "avx2"])
    assert description() == f"C++ kernels, {wide.upper()}, 2 threads"

    attention = CpuKernels.attention
    monkeypatch.setattr(
        CpuKernels,
        "attention",
        lambda self, *args: attention(self, *args) * (1 if "AVX2" in self.description else 1.1),
    )
    assert description().startswith(f"C++ kernels, AVX2, 2 threads (the {wide.upper()}")


needs_amx = pytest.mark.skipif("amx-bf16" not in ISAS, reason="AMX cannot run here")


@needs_amx
def test_amx_that_fails_the_self_check_gives_way_to_avx512(monkeypatch):
    linear = CpuKernels.linear
    monkeypatch.setattr(
        CpuKernels,
        "linear",
        lambda self, *args: linear(self, *args) * (1.1 if "AMX" in self.description else 1),
    )
    assert description() == (
        "C++ kernels, AVX512-BF16, 2 threads (the AMX-BF16 kernels failed their self-check)"
    )


SMALL_SIGNAL_STACK = """
import ctypes
memory = ctypes.create_string_buffer(8192)
stack = (ctypes.c_size_t * 3)(ctypes.addressof(memory), 0, len(memory))
assert ctypes.CDLL(None).sigaltstack(stack, None) == 0

import torch
from kvmesh.worker.kernels import cpu
print(cpu.load(torch.bfloat16, 1).description)
"""


@needs_amx
def test_a_process_that_linux_refuses_amx_runs_avx512_and_says_why():
    said = subprocess.check_output([sys.executable, "-c", SMALL_SIGNAL_STACK], text=True)
    assert said.startswith("C++ kernels, AVX512-BF16, 1 thread (Linux refused AMX: a thread's")


@needs_amx
def test_torch_may_use_the_tile_registers_between_two_products():
    kernels = CpuKernels(torch.bfloat16, 1, "amx-bf16")
    x, weight, square = randn(5, 64), kernels.pack(randn(32, 64)), randn(100, 100).bfloat16()
    ours, theirs = kernels.linear(x, weight), square @ square
    assert torch.equal(kernels.linear(x, weight), ours)
    assert torch.equal(square @ square, theirs)


@pytest.mark.parametrize(
    ("break_it", "reason"),
    [
        (lambda patch: patch.setattr(platform, "machine", lambda: "aarch64"), "on aarch64"),
        (lambda patch: patch.setattr(cpu, "REQUIRED_FLAGS", {"avx9"}), "lacks AVX9"),
        (
            lambda patch: patch.setitem(sys.modules, "kvmesh.worker.kernels.cpu._native", None),
            "installed without its C++ extension",
        ),
    ],
)
def test_plain_torch_runs_and_says_why(monkeypatch, break_it, reason):
    break_it(monkeypatch)
    assert description().startswith("plain torch")
    assert reason in description()


def test_many_more_threads_than_cores_still_agree():
    x, weight = randn(20, 64), randn(200, 64)

    def work(threads):
        kernels = CpuKernels(torch.bfloat16, threads, ISAS[0])
        packed = kernels.pack(weight)
        return torch.stack([kernels.linear(x, packed) for _ in range(200)])

    with ThreadPoolExecutor(4) as pool:
        alone, *crowded = pool.map(work, [1, 2, 7, 16])
    assert all(torch.equal(alone, results) for results in crowded)


def test_threads_sleep_when_idle_and_end_with_their_kernels():
    def thread_ids():
        return {thread.id for thread in psutil.Process().threads()}

    x, weight, before = randn(20, 64), randn(200, 64), thread_ids()
    kernels = CpuKernels(torch.float32, 3, "avx2")
    helpers = thread_ids() - before
    assert len(helpers) == 2
    kernels.linear(x, kernels.pack(weight))

    def wait_until(condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    wait_until(lambda: all(psutil.Process(i).status() == psutil.STATUS_SLEEPING for i in helpers))
    del kernels
    wait_until(lambda: not helpers & thread_ids())
