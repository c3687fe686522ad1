"""Turns tensors into the bare addresses that the extension takes, once their shapes are checked."""

import torch
from torch import Tensor

from kvmesh.worker.kernels.batch import Batch
from kvmesh.worker.kernels.cpu import _native

Rows = tuple[int, int, int, int]  # address, rows, columns, and the stride of the rows
NO_ROWS: Rows = (0, 0, 0, 0)


def rows_of(x: Tensor, rows: int | None = None, cols: int | None = None) -> Rows:
    """A float32 matrix whose rows are contiguous, and whose size is the given one."""
    (height, width), (stride, step) = x.shape, x.stride()
    if x.dtype != torch.float32 or (step != 1 and width > 1):
        raise ValueError(f"expected contiguous float32 rows, not {x.dtype} with steps of {step}")
    if rows not in (None, height) or cols not in (None, width):
        raise ValueError(f"expected a matrix of [{rows}, {cols}], not [{height}, {width}]")
    return x.data_ptr(), height, width, stride


def address_of(x: Tensor | None, count: int, dtype: torch.dtype = torch.float32) -> int:
    """`count` contiguous values, or null for None."""
    if x is None:
        return 0
    if x.dtype != dtype or x.numel() != count or not x.is_contiguous():
        raise ValueError(f"expected {count} contiguous {dtype}, not {list(x.shape)} of {x.dtype}")
    return x.data_ptr()


def native_batch(batch: Batch, lane: int) -> _native.Batch:
    sequences, table = len(batch.rows), batch.tables[lane]
    if table.dtype != torch.int32 or (table.stride(1) != 1 and table.shape[1] > 1):
        raise ValueError("a block table must have contiguous int32 rows")
    return _native.Batch(
        address_of(batch.positions, len(batch.token_ids), torch.int32),
        address_of(batch.query_starts, sequences + 1, torch.int32),
        address_of(batch.context_lens, sequences, torch.int32),
        address_of(batch.rows, sequences, torch.int32),
        sequences,
        table.data_ptr(),
        *table.shape,
        table.stride(0),
    )
