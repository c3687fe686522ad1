"""Numbers the tiles of a step's chunks with no prefix sum, at the cost of a spare tile for each.

A token has GROUP rows, and a tile ROWS of one sequence.
"""

import triton
import triton.language as tl

from kvmesh.worker.kernels.batch import Batch


def most_tiles(batch: Batch, group: int, rows: int) -> int:
    return (len(batch.positions) - batch.decodes) * group // rows + len(batch.rows) - batch.decodes


@triton.jit
def first_tile(
    query_starts: tl.tensor,
    sequence: tl.tensor,
    decodes: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    return (tl.load(query_starts + sequence) - decodes) * GROUP // ROWS + sequence - decodes


@triton.jit
def find_chunk(
    query_starts: tl.tensor,
    decodes: tl.tensor,
    sequences: tl.tensor,
    tile: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's sequence, and its first row in that chunk, which a spare tile has past the end."""
    sequence, beyond = decodes, sequences
    while beyond - sequence > 1:
        middle = (sequence + beyond) // 2
        reached = first_tile(query_starts, middle, decodes, GROUP, ROWS) <= tile
        sequence = tl.where(reached, middle, sequence)
        beyond = tl.where(reached, beyond, middle)
    return sequence, (tile - first_tile(query_starts, sequence, decodes, GROUP, ROWS)) * ROWS
