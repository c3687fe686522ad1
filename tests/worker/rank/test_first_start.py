"""What a first start on GPUs says when it cannot work, and what it does not wait for."""

import mmap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from kvmesh.cluster.errors import StartupError
from kvmesh.worker.distributed import axes
from kvmesh.worker.distributed.collectives import TorchCollectives
from kvmesh.worker.distributed.placement import RankPlacement
from kvmesh.worker.kernels.select import select_kernels
from kvmesh.worker.transfer.storage import RankStorage
from kvmesh.worker.transfer.tiers import host_pages
from tests.support.engine import tiny_config, tokens
from tests.support.groups import running_group
from tests.support.models import CPU
from tests.support.server import wait_until

CUDA = torch.device("cuda", 0)


def try_axes(size, stages):
    """NCCL's first use, over gloo."""
    store, done = dist.HashStore(), threading.Barrier(size)

    def rank(number):
        placement = RankPlacement("g", number, size, "node", "127.0.0.1", "cpu", 1)
        with ExitStack() as stack:
            own = axes.connect(store, placement, stages, CPU, 60, stack, print)
            try:
                axes._use_in_time(own, CPU)
            except StartupError as error:
                return str(error)
            finally:
                done.wait()

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(rank, range(size)))


@pytest.mark.parametrize(("size", "stages"), [(2, 1), (3, 3), (4, 2)])
def test_sound_links_pass_their_first_use(size, stages):
    assert try_axes(size, stages) == [None] * size


def refuse(*_):
    raise RuntimeError("NCCL error: unhandled system error\nLast error: no space in /dev/shm")


@pytest.mark.parametrize(
    ("broadcast", "words"),
    [
        (lambda *_: None, "it delivers wrong numbers"),
        (refuse, "unhandled system error Last error: no space in /dev/shm"),
        (lambda *_: time.sleep(3) or refuse(), "it has not connected them in 1 s"),
    ],
)
def test_links_that_fail_end_the_start_with_the_reason(monkeypatch, broadcast, words):
    monkeypatch.setattr(TorchCollectives, "broadcast", broadcast)
    monkeypatch.setattr(axes, "NCCL_SECONDS", 1.0 if "1 s" in words else 60.0)
    for reason in try_axes(2, 1):
        assert words in reason and "NCCL_DEBUG=INFO" in reason


@pytest.mark.parametrize(
    ("major", "words"), [(7, "A GPU is older than"), (9, "Triton cannot launch")]
)
def test_a_card_that_triton_cannot_drive_gets_plain_torch_and_the_reason(monkeypatch, major, words):
    pytest.importorskip("triton")
    card = SimpleNamespace(name="A GPU", major=major, minor=0, multi_processor_count=1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(torch.cuda, "device", refuse)
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "1")
    kernels = select_kernels(CUDA, torch.bfloat16, 1, "auto")
    assert kernels.description.startswith("plain torch") and words in kernels.description
    assert "\n" not in kernels.description


@pytest.mark.parametrize("refused_from", [None, 2])
def test_a_group_serves_from_its_host_tier_while_that_is_pinned(monkeypatch, refused_from):
    pinned, going_on = {}, threading.Semaphore(0)

    def register(address, size, flags):
        if len(pinned) == refused_from:
            return 2
        going_on.acquire(timeout=0.05)
        pinned[address] = size
        return 0

    runtime = SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=pinned.pop)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(host_pages, "SLAB_BYTES", 50_000)
    begin = RankStorage.pin_in_background
    monkeypatch.setattr(
        RankStorage, "pin_in_background", lambda own: setattr(own, "pinned", True) or begin(own)
    )
    prompts, size = [tokens(seed, 200) for seed in range(3)], 2**25
    with running_group(tiny_config(kv_cache_tokens=256, block_size=16, host_cache=size)) as group:
        first = [group.run(prompt, 3).tokens for prompt in prompts]
        assert [group.run(prompt, 3).tokens for prompt in prompts] == first
        assert sum(pinned.values()) < size / 2
        with group.client() as client:
            client.until(lambda: True)
            assert client.load.counters.host_hit_tokens > 0
        going_on.release(10_000)
        wait_until(lambda: len(pinned) == refused_from or sum(pinned.values()) >= 0.95 * size)
        ranges = sorted(pinned.copy().items())
        assert all(
            address % mmap.PAGESIZE == length % mmap.PAGESIZE == 0 for address, length in ranges
        )
        assert all(sum(one) <= other[0] for one, other in pairwise(ranges))
    assert not pinned
