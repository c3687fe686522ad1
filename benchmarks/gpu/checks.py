"""Correctness on the device: logits, graphs, two groups on one card, and ranks on two cards."""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from benchmarks.gpu.loads import random_prompts
from benchmarks.gpu.plan import Findings, Plan, require
from kvmesh.worker.distributed.topology import Topology
from kvmesh.worker.kernels.interface import Kernels, Storage
from kvmesh.worker.kernels.kv_types import KV_TYPES
from kvmesh.worker.kernels.reference import TorchKernels
from kvmesh.worker.models import inspect_model, load_model
from tests.support.gpu import DEVICE, cuda_kernels
from tests.support.models import make_batch
from tests.support.server import running_server

_BLOCK = 64
_SEQUENCES = 6
_FORKS = 4, 5  # these go on from the whole blocks of sequence 3
# The tuned path may be this many times as far from float32 as plain torch is in the same type.
_ERROR_ALLOWED = 1.5


@torch.inference_mode()
def _run_steps(
    plan: Plan, kernels: Kernels, replay: bool, kv: str = "auto"
) -> tuple[Tensor, Tensor]:
    """The logits of two prefill steps, and of three decode steps with a shared prefix,
    of which two need padding."""
    config = plan.config(model=str(plan.short_model), max_model_len=2 * plan.checked_prompt + 8)
    spec = inspect_model(config)
    model, _ = load_model(
        config, spec, kernels, Topology(spec.family.num_hidden_layers), lambda _: None
    )
    generator = torch.Generator().manual_seed(0)
    long, blocks = plan.checked_prompt, 2 * plan.checked_prompt // _BLOCK + 2
    slots = torch.randperm(_SEQUENCES * blocks, generator=generator).view(_SEQUENCES, blocks) + 1
    shared = 2 * long // _BLOCK
    slots[_FORKS, :shared] = slots[3, :shared].clone()
    tables = (torch.cat([slots, slots[:1] * 0]).to(DEVICE, torch.int32),)
    store = model.new_store(0, slots.numel() + 1, _BLOCK, Storage(KV_TYPES.get(kv)))
    forward = partial(model.forward, stores=[store])
    run = kernels.accelerate(forward, tables, _SEQUENCES) if replay else forward
    lengths = [shared * _BLOCK if row in _FORKS else 0 for row in range(_SEQUENCES)]
    logits = []
    for step in (
        {0: 1, 1: 7, 2: long // 3, 3: long},
        {0: 1, 1: 1, 3: long},
        {3: 1, 5: 1, 0: 1, 4: 1, 2: 1},
        {0: 1, 1: 1, 2: 1, 3: 1, 4: 1, 5: 1},
        {1: 1, 4: 1, 3: 1},
    ):
        ids = torch.randint(model.vocab_size, (sum(step.values()),), generator=generator)
        batch = make_batch([(row, lengths[row], n) for row, n in step.items()], tables, ids)
        logits.append(model.logits(run(batch)[:: 1 + len(ids) // 64]).float())
        for row, count in step.items():
            lengths[row] += count
    return torch.cat(logits[:2]), torch.cat(logits[2:])


def _error(actual: Tensor, expected: Tensor) -> float:
    """Of the worst row, so that one wrong token cannot hide among the rest."""
    return ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max().item()


def logits(plan: Plan, kv: str = "auto") -> Findings:
    dtype = getattr(torch, plan.dtype)
    exact = torch.cat(_run_steps(plan, TorchKernels(DEVICE, torch.float32), replay=False))
    plain = _error(torch.cat(_run_steps(plan, TorchKernels(DEVICE, dtype), False, kv)), exact)
    with cuda_kernels(dtype) as kernels:
        eager = _run_steps(plan, kernels, replay=False, kv=kv)
        replayed = _run_steps(plan, kernels, replay=True, kv=kv)

    tuned = _error(torch.cat(eager), exact)
    words = f"relative error {tuned:.1e} from float32; plain torch has {plain:.1e}"
    require(tuned <= _ERROR_ALLOWED * plain, words)
    cache = "" if kv == "auto" else f", {kv} cache"
    yield f"logits against the reference{cache}", words

    # Not always zero: cuBLAS may add in another order for a padded batch.
    difference = _error(replayed[1], eager[1])
    words = f"relative difference {difference:.1e}"
    require(difference <= _ERROR_ALLOWED * plain, words)
    yield f"graphs against eager steps{cache}", words


int8_logits = partial(logits, kv="int8")
fp8_logits = partial(logits, kv="fp8")


def _small_server(plan: Plan, **settings: object) -> list[str]:
    return plan.flags(model=str(plan.short_model), kv_cache_tokens=16 * plan.context, **settings)


def two_groups(plan: Plan) -> Findings:
    prompts = random_prompts(plan, 8, plan.context, seed=1)
    with running_server(*_small_server(plan, replicas=2, gpus_per_rank=0.4)) as server:
        server.wait_for_groups(2)
        require(plan.device == "cpu" or "Triton kernels" in server.output(), server.output())
        with ThreadPoolExecutor(len(prompts)) as pool:
            cold = list(pool.map(partial(server.complete, max_tokens=plan.output), prompts))
        require(len({reply.group for reply in cold}) == 2, "cold requests all went to one group")
        for prompt, first in zip(prompts, cold, strict=True):
            again = server.complete(prompt, temperature=0.8, top_p=0.9, presence_penalty=0.5)
            require(again.group == first.group, "a follow-up missed the group with its prefix")
            require(again.cached_tokens == len(prompt), f"{again.cached_tokens} tokens were cached")
    yield "two groups on one card", "cold requests spread, and follow-ups find their prefixes"


def two_ranks(plan: Plan) -> Findings:
    name = "two ranks against one"
    if plan.device == "cuda" and torch.cuda.device_count() < 2:
        yield name, "NOT RUN: NCCL needs a second GPU"
        return
    (prompt,) = random_prompts(plan, 1, plan.context, seed=2)
    scores = []
    for ranks in (1, 2):
        flags = _small_server(plan, tensor_parallel_size=ranks, dtype="float32", gpus_per_rank=0.6)
        with running_server(*flags) as server:
            reply = server.post(
                "/v1/completions", prompt=prompt, temperature=0, logprobs=1, ignore_eos=True
            )
        scores.append(reply["choices"][0]["logprobs"]["token_logprobs"])
    gaps = [abs(one - two) for one, two in zip(*scores, strict=True)]
    words = f"float32 logprobs of {len(gaps)} tokens differ by at most {max(gaps):.1e}"
    require(math.isfinite(sum(gaps)) and max(gaps) < 1e-3, words)
    yield name, words


def sleep(plan: Plan) -> Findings:
    """Waking loads the weights and records the graphs again, as an update does."""

    def free() -> int:
        return torch.cuda.mem_get_info()[0] if plan.device == "cuda" else 0

    (prompt,), before = random_prompts(plan, 1, plan.context, seed=5), free()
    with running_server(*plan.flags(kv_cache_tokens=16 * plan.context)) as server:
        text = server.complete(prompt).text
        server.http.post("/sleep").raise_for_status()
        kept, began = (before - free()) / 2**30, time.perf_counter()
        server.http.post("/wake_up").raise_for_status()
        seconds = time.perf_counter() - began
        require(server.complete(prompt).text == text, "the text changed with a sleep")
    words = f"{kept:.1f} GiB stay in use, and waking takes {seconds:.1f} s"
    require(kept < 2, words)
    yield "sleep", words
