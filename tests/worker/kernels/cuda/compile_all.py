"""Compiles every kernel for a GPU that is not there, at the shapes of real models.

    python -m tests.worker.kernels.cuda.compile_all [--capability 90] [--dtype bfloat16] [--all]

It calls the back end as a model would, on meta tensors, so Triton specialises as it would in
service. It prints a line of JSON for each compilation. `--all` adds more shapes. It needs a process
of its own, since it replaces Triton's driver.
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from kvmesh.worker.kernels.arena import ALIGN, Cells
from kvmesh.worker.kernels.batch import Batch, Feeds
from kvmesh.worker.kernels.cuda.kernels import CudaKernels
from kvmesh.worker.kernels.cuda.tiling import Card
from kvmesh.worker.kernels.interface import (
    Among,
    AttentionOp,
    DeltaOp,
    Expansion,
    LatentOp,
    RouteOp,
    SplitNormOp,
    Storage,
    Temperature,
)
from kvmesh.worker.kernels.kv_types import KV_TYPES
from kvmesh.worker.kernels.low_rank import Part, Selection
from kvmesh.worker.kernels.quantized import BITS, Quantized
from kvmesh.worker.sampling.fused_kernels import Samplers, Scanned, pick, scan
from tests.support.gpu import H100, rerun

CARDS = {
    80: Card(108, 163 * 1024, 80),
    89: Card(58, 99 * 1024, 89),
    90: H100,
    100: Card(148, 227 * 1024, 100),
}


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def batches():
    """Counts of 1, of 16 and of neither, with index tensors at every alignment."""
    for shift, (decodes, chunks, length) in enumerate(
        [(1, 0, 0), (0, 1, 16), (3, 2, 7), (16, 16, 512), (256, 0, 0), (1, 1, 8191)]
    ):
        tokens, sequences = decodes + chunks * length, decodes + chunks
        sizes = (tokens, tokens, tokens, sequences + 1, sequences, sequences)
        fields = [empty(shift + size, dtype=torch.int32)[shift:] for size in sizes]
        feeds = Feeds(range(sequences), [shift] * sequences, [1] * decodes + [length] * chunks)
        yield Batch(*fields, (empty(257, 512, dtype=torch.int32),), decodes, feeds)


def dense(kernels, batch, hidden, inner, activation):
    x = empty(len(batch.positions), hidden, dtype=kernels.dtype)
    kernels.rms_norm(x, empty(hidden), 1e-6, x)
    kernels.gated_linear(x, kernels.pack(empty(2 * inner, hidden)), activation)


def norms(kernels, batch):
    x = empty(len(batch.positions), 2048, dtype=kernels.dtype)[:, :1792]
    op = SplitNormOp(empty(1792), 1536, (6144, 1024), 1e-6)
    kernels.split_norm(x, op, kernels.mean_squares(x, op))
    kernels.layer_norm(x, op.weight, op.weight, 1e-5, x)


def in_an_arena(cells, size):
    memory = empty(2**24, dtype=torch.uint8).unfold(0, size, ALIGN)
    return Cells(memory, empty(cells, 9, dtype=torch.int64))


def storage(kv, arena):
    return Storage(KV_TYPES.get(kv), in_an_arena if arena else None)


def attention(
    kernels,
    batch,
    heads,
    kv_heads,
    dim,
    rotary,
    block=64,
    window=0,
    norm=False,
    kv="",
    arena=False,
    **more,
):
    norms = [empty(dim) if norm else None] * 2
    store = kernels.kv_store(2, 9, kv_heads, block, dim, storage(kv, arena))
    qkv = empty(len(batch.positions), (heads + 2 * kv_heads) * dim, dtype=kernels.dtype)
    for layer in range(2):  # their places are aligned differently
        op = AttentionOp(0, layer, heads, kv_heads, dim, 0.1, empty(8192, rotary), window, *norms)
        kernels.attention(qkv, replace(op, **more), store, batch)


def latent(kernels, batch, heads, kv="", arena=False):
    queries, fresh = (empty(len(batch.positions), n * 576, dtype=kernels.dtype) for n in (heads, 1))
    op = LatentOp(0, 0, heads, 512, 0.1, empty(8192, 64))
    store = kernels.latent_store(1, 9, 64, 576, storage(kv, arena))
    kernels.latent_attention(queries, fresh, op, store, batch)


def expanded(kernels, batch, heads, plain=128, value=128, kv=""):
    widths, dtype = (heads * (plain + 64), 576), kernels.dtype
    queries, fresh = (empty(len(batch.positions), width, dtype=dtype) for width in widths)
    op = LatentOp(0, 0, heads, 512, 0.1, empty(8192, 64))
    weights = empty(heads, 512, plain, dtype=dtype), empty(heads, value, 512, dtype=dtype)
    store = kernels.latent_store(1, 9, 64, 576, storage(kv, False))
    kernels.expanded_attention(queries, fresh, op, Expansion(*weights), store, batch)


def coded(code, group=2**16, scale=torch.bfloat16, zeros=False, act_order=False, narrow=False):
    def matrix(*shape):
        *rows, inputs = shape
        scales = empty(*rows, -(-inputs // group), dtype=scale)
        return Quantized(
            code,
            inputs,
            group,
            empty(*rows, inputs * BITS[code] // 8, dtype=torch.uint8),
            scales,
            empty(*scales.shape, dtype=torch.uint8) if zeros else None,
            columns=empty(*rows[:-1], inputs, dtype=torch.int32) if act_order else None,
            narrow_inputs=narrow,
        )

    return matrix


def product(kernels, batch, matrix, outputs=4096, inputs=14336):
    x = empty(len(batch.positions), inputs, dtype=kernels.dtype)
    kernels.linear(x, kernels.pack(matrix(outputs, inputs)))


@cache
def stacks(kernels, count, hidden, inner, matrix, biased):
    gate, down = matrix(count, inner, hidden), matrix(count, hidden, inner)
    biases = (empty(count, 2 * inner), empty(count, hidden)) if biased else ()
    return kernels.pack_experts(gate, gate, down, *biases)


def experts(kernels, batch, count, hidden, inner, op, matrix=empty, activation="silu"):
    tokens, dtype = len(batch.positions), kernels.dtype
    weight = stacks(kernels, count, hidden, inner, matrix, activation == "swiglu_oai")
    logits = empty(tokens, count, dtype=torch.float32 if op is DEEPSEEK_ROUTE else dtype)
    routes = kernels.route(logits, op)
    kernels.experts(empty(tokens, hidden, dtype=dtype), weight, *routes, activation)
    some = Among(count, 2 * count)
    kernels.experts(empty(tokens, hidden, dtype=dtype), weight, *routes, activation, some)
    kernels.count_choices(routes[0], empty(count, dtype=torch.int64), batch)


def low_rank(kernels, batch, rank=16, inputs=4096, outputs=(4096, 1024, 1024)):
    parts = [Part(0, sum(outputs[:place]), count) for place, count in enumerate(outputs)]
    x, out = (empty(len(batch.positions), n, dtype=kernels.dtype) for n in (inputs, sum(outputs)))
    selection = Selection(batch.token_rows, empty(257, dtype=torch.int32))
    kernels.add_low_rank(out, x, kernels.low_rank_store(8, rank, inputs, parts), selection)


def delta(kernels, batch):
    op = DeltaOp(0, 0, 16, 32, 128, 128, empty(8192, 4), empty(32), empty(32))
    store = kernels.recurrent_store(1, 9, 16, (512, 3), (2, 128, 128))
    inputs = empty(len(batch.positions), 8256, dtype=kernels.dtype).split([8192, 32, 32], 1)
    kernels.gated_delta(*inputs, op, store, batch)


def sampling(kernels, batch, vocab=128256):
    count, ints = len(batch.rows), partial(empty, 256, dtype=torch.int64)
    held = ints().int(), ints(), ints(8), empty(256, 1), empty(256, 3, dtype=torch.float64)
    samplers, rows = Samplers(*held, empty(vocab, dtype=torch.int32)), ints()[:count]
    for dtype, ranks in ((kernels.dtype, 1), (torch.float32, 1), (kernels.dtype, 4)):
        logits = empty(count, vocab // ranks, dtype=dtype)
        own = scan(logits, 0, vocab // ranks, rows, samplers)
        for moves in (True, False, empty(count, dtype=torch.bool)):
            pick(
                logits,
                rows,
                samplers,
                Scanned(torch.stack([own.stretches] * ranks), own.peaks),
                moves,
            )


DEEPSEEK_ROUTE = RouteOp(8, "sigmoid", True, 2.5, empty(256), 8, 4, 2)
LLAMA = partial(attention, heads=32, kv_heads=8, dim=128, rotary=128)
GEMMA = partial(attention, heads=8, kv_heads=4, dim=256, rotary=256, norm=True, arena=True)
HEAT = Temperature(0.1, 8192, 1)
EVERY_OPTION = {"chunked": True, "soft_cap": 50.0, "sinks": empty(6), "temperature": HEAT}
FP8_BLOCKS = coded("fp8", 128, torch.float32, narrow=True)
MXFP4 = coded("fp4", 32, torch.float8_e8m0fnu)
GPT_OSS = partial(experts, count=32, hidden=2880, inner=2880, op=RouteOp(4, normalize=True))
LAYERS = {
    "llama-8b mlp": lambda *step: dense(*step, 4096, 14336, "silu"),
    "llama-8b attention": LLAMA,
    "llama-8b attention, fp8, arena": partial(LLAMA, kv="fp8", arena=True),
    "odd attention": lambda *step: attention(*step, 6, 2, 80, 40, 16, 1024, True, **EVERY_OPTION),
    "other norms": norms,
    "deepseek-v3 latent, int8": partial(latent, heads=16, kv="int8"),
    "deepseek-v3 expanded, int8": partial(expanded, heads=16, kv="int8"),
    "deepseek-v3 experts": lambda *step: experts(*step, 256, 7168, 256, DEEPSEEK_ROUTE),
    "qwen3.5 delta": delta,
    "llama-8b adapters": low_rank,
    "sampling": sampling,
    "weights of int4, act-order": partial(
        product, matrix=coded("int4", 128, zeros=True, act_order=True)
    ),
    "weights of fp8 in blocks": partial(product, matrix=FP8_BLOCKS),
}
MORE_LAYERS = {
    "llama-8b attention, arena": partial(LLAMA, arena=True),
    "llama-8b attention, int8": partial(LLAMA, kv="int8"),
    "llama-8b attention, block 16": partial(LLAMA, block=16),
    "llama-8b attention, block 16, int8": partial(LLAMA, block=16, kv="int8"),
    "gemma-3 mlp": lambda *step: dense(*step, 5376, 21504, "gelu_tanh"),
    "gemma-3 attention": partial(GEMMA, window=1024),
    "gemma-3 attention, int8": partial(GEMMA, window=1024, kv="int8"),
    "gemma-2 attention": partial(GEMMA, norm=False, window=4096, soft_cap=50.0),
    "gpt-oss attention": lambda *step: attention(*step, 64, 8, 64, 64, sinks=empty(64)),
    "llama-4 attention, chunks": partial(LLAMA, heads=40, window=8192, chunked=True),
    "llama-4 attention, no rope": partial(LLAMA, heads=40, rotary=0, temperature=HEAT),
    "qwen3.5 attention": lambda *step: attention(*step, 16, 2, 256, 64, 256, 0, True, arena=True),
    "qwen3.5 attention, fp8": lambda *step: attention(*step, 16, 2, 256, 64, kv="fp8", arena=True),
    "llama-8b adapters, rank 256": partial(low_rank, rank=256),
    "odd adapters": partial(low_rank, rank=5, inputs=100, outputs=(7, 33)),
    "smollm2 attention": lambda *step: attention(*step, 9, 3, 64, 64),
    "smollm2 attention, int8": lambda *step: attention(*step, 9, 3, 64, 64, kv="int8"),
    "deepseek-v3 latent, 16 bits": partial(latent, heads=16),
    "deepseek-v3 latent, one rank, fp8": partial(latent, heads=128, kv="fp8"),
    "glm-4.7-flash expanded": partial(expanded, heads=20, plain=192, value=256),
    "qwen3 experts": lambda *step: experts(*step, 128, 2048, 768, RouteOp(8, normalize=True)),
    "odd experts": lambda *step: experts(*step, 6, 72, 11, RouteOp(2)),
    "gpt-oss experts, 16 bits": partial(GPT_OSS, activation="swiglu_oai"),
    "weights of mxfp4, gpt-oss": partial(GPT_OSS, matrix=MXFP4, activation="swiglu_oai"),
    "weights of fp8, deepseek-v3": lambda *step: experts(
        *step, 256, 7168, 256, DEEPSEEK_ROUTE, FP8_BLOCKS
    ),
    "weights of fp8 by channel": partial(product, matrix=coded("fp8", narrow=True)),
    "weights of int8 by channel": partial(product, matrix=coded("int8", narrow=True)),
    "weights of int8 in groups": partial(product, matrix=coded("int8", 32, zeros=True)),
    "weights of int4": partial(product, matrix=coded("int4", 128)),
    "weights of nvfp4": partial(product, matrix=coded("fp4", 16, torch.float8_e4m3fn)),
}


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    ptx = kernel.asm["ptx"]
    copies = re.findall(r"cp\.async\.c[ag]\.shared\.global .*\], (\w+)", ptx)
    buffers = re.findall(r"alloc : \(\) -> !ttg\.memdesc<(\d+)x\d+x\d+x", kernel.asm["ttgir"])
    return {
        "kernel": kernel.name,
        "shared": kernel.metadata.shared,
        "tensor_memory": kernel.metadata.tmem_size or 0,
        "registers": registers,
        "spilled": spilled,
        "products": sorted(set(re.findall(r"\b(wgmma|mma|tcgen05)\.(?:mma_async|sync|mma)", ptx))),
        # Of the loads that are pipelined: how many move so many bytes for each thread, and the
        # buffers that each tile of keys or values has.
        "copies": Counter(int(size, 0) for size in copies),
        "buffers": [*map(int, buffers)],
        # Tiles that were computed, and then go through shared memory on their way to a product.
        "staged": len(re.findall(r"local_alloc %", kernel.asm["ttgir"])),
        "converts_e4m3": "e4m3x2" in ptx,
    }


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--capability", type=int, choices=CARDS, default=90)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--brief", action="store_true", help="only two of the batches")
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the layers' names")
    parser.add_argument("--kernels", nargs="+", default=[""], help="parts of the kernels' names")
    options = parser.parse_args()

    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # as `cuda.load` does
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", options.capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    run, compiled = JITFunction.run, {}

    def compile_only(function, *args, grid, warmup, **kwargs):
        assert min(grid) > 0 and max(grid[1:], default=1) < 2**16, grid
        if any(part in function.__name__ for part in options.kernels):
            kernel = run(function, *args, grid=grid, warmup=True, **kwargs)
            compiled[kernel.hash] = kernel

    JITFunction.run = compile_only
    dtype = getattr(torch, options.dtype)
    kernels = CudaKernels(torch.device("meta"), dtype, CARDS[options.capability], lambda: rerun)
    for name, layer in (LAYERS | MORE_LAYERS if options.all else LAYERS).items():
        if not any(part in name for part in options.only):
            continue
        compiled.clear()
        for batch in [*batches()][3:5] if options.brief else batches():
            layer(kernels, batch)
        for kernel in compiled.values():
            print(json.dumps({"layer": name, **describe(kernel)}), flush=True)


if __name__ == "__main__":
    main()
