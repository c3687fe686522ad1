"""The CUDA back end for tests: on the GPU if there is one, else in Triton's interpreter."""

import threading
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from kvmesh.worker.kernels import cuda
from kvmesh.worker.kernels.cuda.kernels import CudaKernels
from kvmesh.worker.kernels.cuda.tiling import Card
from tests.worker.kernels.cuda import bfloat16, ptx

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
H100 = Card(multiprocessors=132, shared_bytes=227 * 1024, capability=90)
# So small that tiny batches fill it, and the interpreter has few programs to run.
TINY_CARD = replace(H100, multiprocessors=2)


def rerun(step):
    """A graph's stand-in: it runs when recorded, and later only sees the same buffers."""
    result = step()
    return lambda: result.copy_(step())


class _Tape(TorchDispatchMode):
    """Of the torch operations and Triton launches that one thread makes."""

    current = ContextVar("tape", default=None)

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, result = kwargs or {}, func(*args, **kwargs or {})
        if self.current.get() is not self:
            return result
        results = [*result] if isinstance(result, tuple | list) else [result]
        assert all(map(torch.is_tensor, results)), f"{func} reads the device in a recording"
        given = {each.untyped_storage().data_ptr() for each in args if torch.is_tensor(each)}

        def again():
            for old, new in zip(results, tree_leaves(func(*args, **kwargs)), strict=True):
                if old.untyped_storage().data_ptr() not in given:
                    old.copy_(new)

        self.steps.append(again)
        return result


def taped(step):
    """A closer stand-in for a graph of one rank: a replay runs none of the step's Python."""
    with _Tape() as tape:
        token = tape.current.set(tape)
        try:
            result = step()
        finally:
            tape.current.reset(token)

    @torch.inference_mode()
    def replay():
        for each in tape.steps:
            each()
        return result

    return replay


@contextmanager
def interpreted():
    """Interpret kernels within this block only.

    TRITON_INTERPRET would have to be set before Triton is imported, and would then hold for every
    other test and their child processes.
    """
    functions, lock = {}, threading.Lock()

    def twin(kernel):
        if kernel.fn not in functions:
            functions[kernel.fn] = interpreter.InterpretedFunction(kernel.fn)
        return functions[kernel.fn]

    def launch(kernel, *args, **kwargs):
        if (tape := _Tape.current.get()) is not None:
            tape.steps.append(lambda: launch(kernel, *args, **kwargs))
        token = _Tape.current.set(None)
        try:
            # The interpreter's state is global. A GPU makes infinities and NaNs without a warning.
            with lock, np.errstate(all="ignore"):
                return twin(kernel).run(*args, **kwargs)
        finally:
            _Tape.current.reset(token)

    def call(function, *args, **kwargs):
        return twin(function).rewrite()(*args, **kwargs)

    # Outside its debug mode the interpreter checks each integer sum for overflow, and ignores the
    # result. That is much of its time.
    builder = interpreter.interpreter_builder
    options = replace(builder.options, sanitize_overflow=False)
    with ExitStack() as stack:
        stack.enter_context(patch.object(builder, "options", options))
        stack.enter_context(patch.object(tl, "inline_asm_elementwise", ptx.elementwise))
        stack.enter_context(patch.multiple(builder, create=True, **bfloat16.operations(builder)))
        stack.enter_context(patch.object(JITFunction, "run", launch))
        stack.enter_context(patch.object(JITFunction, "__call__", call))
        # A launch patches only `tl`, but tl.sum and its like are written against `tl.core`.
        stack.callback(interpreter._patch_lang(tl.standard.sum.fn).restore)
        yield


@contextmanager
def cuda_kernels(dtype, multiprocessors=None):
    """With few `multiprocessors`, even a real card finds short prefixes worth sharing."""
    if DEVICE.type == "cuda":
        kernels = cuda.load(DEVICE, dtype)
        if multiprocessors:
            kernels.card = replace(kernels.card, multiprocessors=multiprocessors)
        yield kernels
    else:
        with interpreted():
            card = replace(TINY_CARD, multiprocessors=multiprocessors or TINY_CARD.multiprocessors)
            yield CudaKernels(DEVICE, dtype, card, lambda: taped)


def assert_close(actual, expected, dtype=None):
    """Within rounding of `dtype`, which tf32 products would miss in float32. NaN never passes."""
    limit = {torch.float32: 3e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}[dtype or actual.dtype]
    assert actual.is_contiguous()
    scale = expected.abs().max().item()
    torch.testing.assert_close(actual, expected, rtol=0, atol=limit * scale)
