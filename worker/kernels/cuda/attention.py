"""Paged causal attention, for keys and values and for an MLA latent: which kernels a step needs.

Grids depend on counts of tokens and sequences, never on context lengths or on what is shared, so
they can be recorded in a graph.
"""

import math

from torch import Tensor

from kvmesh.worker.kernels.batch import Batch
from kvmesh.worker.kernels.cuda.decode import attend_decodes
from kvmesh.worker.kernels.cuda.paging import Pages
from kvmesh.worker.kernels.cuda.prefill import attend_chunks
from kvmesh.worker.kernels.cuda.prefix_plan import Planner
from kvmesh.worker.kernels.cuda.prefixes import attend_shared
from kvmesh.worker.kernels.cuda.softmax import Layer
from kvmesh.worker.kernels.cuda.tiling import Card
from kvmesh.worker.kernels.interface import AttentionOp, LatentOp

_LOG2_E = math.log2(math.e)


def attend(
    queries: Tensor,
    pages: Pages,
    batch: Batch,
    op: AttentionOp | LatentOp,
    card: Card,
    planner: Planner,
) -> Tensor:
    """Contiguous [T, H, key size] -> [T, H * value size]. `pages` has this step's keys."""
    tokens, heads, _ = queries.shape
    _, block, kv_heads, key_dim = pages.memory.key.shape
    dim, scale = pages.value_dim, op.scale * _LOG2_E
    shape = kv_heads, heads // kv_heads, dim, key_dim - dim, block
    reading = pages.coding, 100 <= card.capability < 120
    if isinstance(op, AttentionOp):
        layer = Layer(*shape, op.window, *reading, op.chunked, op.soft_cap * _LOG2_E)
        sinks = op.sinks
    else:
        layer, sinks = Layer(*shape, 0, *reading), None
    out = queries.new_empty((tokens, heads * dim))
    if len(batch.rows) > batch.decodes:
        attend_chunks(queries, pages, batch, layer, scale, sinks, card, out)
    shared = None
    if batch.decodes > 1:
        shared = attend_shared(queries, pages, batch, op, layer, scale, card, planner)
    if batch.decodes:
        attend_decodes(queries, pages, batch, layer, scale, sinks, card, shared, out)
    return out
