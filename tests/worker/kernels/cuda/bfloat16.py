"""Arithmetic in bfloat16 for Triton's interpreter, which would compute on its bits as integers."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle


def _wide(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _rounded(handle):
    return TensorHandle(
        torch.tensor(handle.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16
    )


def operations(builder):
    """Replacements for methods of the interpreter's `builder`."""
    binary_op, cast_impl, create_dot = builder.binary_op, builder.cast_impl, builder.create_dot

    def binary(left, right, op):
        result = binary_op(_wide(left), _wide(right), op)
        narrow = left.dtype.scalar == tl.bfloat16 and result.data.dtype == np.float32
        return _rounded(result) if narrow else result

    def cast(source, target):
        if target.scalar == tl.bfloat16:
            return _rounded(cast_impl(_wide(source), tl.float32))
        return cast_impl(_wide(source), target)

    def dot(left, right, *rest):
        return create_dot(_wide(left), _wide(right), *rest)

    def constant(value):
        return _rounded(builder.get_fp32(value))

    return {"binary_op": binary, "cast_impl": cast, "create_dot": dot, "get_bf16": constant}
