"""Times decode's attention alone, in a graph: on each type of cache, and on one shared prefix."""

import torch
from torch import Tensor

from benchmarks.gpu.plan import Findings, Plan, require
from benchmarks.gpu.timing import rates
from kvmesh.worker.kernels.batch import Batch
from kvmesh.worker.kernels.interface import AttentionOp, Kernels, Storage
from kvmesh.worker.kernels.kv_types import KV_TYPES
from tests.support.gpu import DEVICE, cuda_kernels
from tests.support.models import make_batch

_BLOCK = 64
_MOST_LAYERS = 8  # enough that not even a shared prefix stays in the card's own cache


@torch.inference_mode()
def _rates(plan: Plan, kernels: Kernels, kv: str, shared: bool) -> list[float]:
    """Layers a second, with the rotation, the store and each layer's share of the planning."""
    shape, users, blocks = plan.shape, plan.long_users, -(-plan.long_context // _BLOCK)
    heads, kv_heads, dim = shape.num_attention_heads, shape.num_key_value_heads, shape.head_dim
    layers, storage = min(shape.num_hidden_layers, _MOST_LAYERS), Storage(KV_TYPES.get(kv))
    store = kernels.kv_store(layers, users * blocks + 1, kv_heads, _BLOCK, dim, storage)
    slots = torch.randperm(users * blocks).view(users, blocks) + 1
    for first in range(0, users * blocks + 1, blocks):
        some = torch.arange(first, min(first + blocks, users * blocks + 1), device=DEVICE)
        store.write(some, [torch.rand_like(p.float()).to(p.dtype) for p in store.read(some)])
    if shared:
        slots[1:, :-1] = slots[0, :-1]
    tables = (torch.cat([slots, slots[:1] * 0]).to(DEVICE, torch.int32),)
    rope = torch.rand(plan.long_context, dim, device=DEVICE)
    ops = [AttentionOp(0, layer, heads, kv_heads, dim, dim**-0.5, rope) for layer in range(layers)]
    qkv = torch.randn(users, (heads + 2 * kv_heads) * dim, device=DEVICE).to(kernels.dtype)

    def forward(batch: Batch) -> Tensor:
        return [kernels.attention(qkv[: batch.decodes], op, store, batch) for op in ops][-1]

    step = kernels.accelerate(forward, tables, users)
    batch = make_batch([(row, plan.long_context - 1, 1) for row in range(users)], tables)
    require(bool(step(batch).isfinite().all()), f"attention to a cache of {kv} is not finite")
    return rates(plan, lambda: step(batch), layers)


def decode(plan: Plan) -> Findings:
    with cuda_kernels(getattr(torch, plan.dtype)) as kernels:
        for kv in ("auto", *KV_TYPES):
            yield f"attention {kv}", _rates(plan, kernels, kv, shared=False)
        yield "attention shared", _rates(plan, kernels, "auto", shared=True)
