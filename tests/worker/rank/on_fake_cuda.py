"""Runs whole groups on a fake GPU. It reads their settings, and prints a line of JSON for each."""

import gc
import json
import logging
import sys
import traceback
from contextlib import nullcontext
from unittest.mock import patch

from msgspec.structs import replace

from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.protocol.request import Finish, Pooling, PoolingMode, Task
from kvmesh.worker.kernels.cuda import rowwise
from kvmesh.worker.models.weight_slicer import WeightSlicer
from tests.support import fake_cuda
from tests.support.adapters import under, version_of
from tests.support.groups import request, running_group
from tests.support.models import random_tokens
from tests.support.server import wait_until

EDITS = {"repetition_penalty": 1.2, "presence_penalty": 0.5, "logit_bias": ((5, 1.0),)}
EDITS |= {"min_tokens": 2, "stop_token_ids": (2,), "allowed_token_ids": (0, 5, 7)}


def plant(kind, name, after):
    real = getattr(kind, name)
    return patch.object(kind, name, lambda *args: after(real(*args)))


PLANTED = {
    None: nullcontext(),
    "a read": plant(rowwise, "gate", lambda out: out * out.sum().item()),
    "a wait": plant(rowwise, "gate", lambda out: out[[*range(len(out))]]),
    "a host tensor": plant(WeightSlicer, "rope", lambda table: table.cpu()),
    "a narrow table": plant(WeightSlicer, "rope", lambda table: table.bfloat16()),
}


def traffic(config):
    """Waves of requests: chunks, replayed decodes, hits, every sampler, and evictions."""
    long, short = random_tokens(75), [7, 0, 0, 0, 0, 0]
    yield [request(long, 4), request(short, 5, temperature=0.7, top_p=0.9, top_k=20, n=2)]
    scored = request(
        [*long[:50], 3], 2, temperature=1, min_p=0.1, logprobs=2, processed=True, **EDITS
    )
    embedded = replace(request(long[:9], 0), task=Task.EMBED, pooling=Pooling(PoolingMode.WEIGHTED))
    yield [request(long, 2), scored, request(short, 0, prompt_logprobs=1), embedded]
    if config.lora_modules:
        yield [under(version_of(config.lora_modules[0].path), request(long, 3)), request(short, 3)]
    if config.host_cache:
        yield from ([request(random_tokens(150, seed), 1)] for seed in (1, 2, 3))
        yield [request(long, 1)]


def run(gpu, settings):
    config = ServeConfig(device="cuda", **settings)
    with running_group(config) as group:
        started, tried = gpu.counts.copy(), gpu.variants.copy()
        for wave in traffic(config):
            for result in (each for choices in group.generate(wave) for each in choices):
                assert result.finish in (Finish.LENGTH, Finish.STOP), result.error
        wait_until(lambda: not gpu.unmatched(), timeout=20, interval=0.01)
        with group.client() as client:
            client.until(lambda: True)
        for rank in group.ranks:
            rank.expect_end()
        return {
            "kernels": group.info.kernels,
            "replays": gpu.counts.pop("replays", 0) - started["replays"],
            "launched": gpu.counts - started,
            "untried": sorted(map(str, gpu.variants - tried)),
            "collectives": sum(map(len, gpu.calls.values())),
            "pinned": sum(gpu.registered.values()),
            "host_hits": client.load.counters.host_hit_tokens,
            "drafts": client.load.counters.draft_tokens,
            "pool_bytes": group.info.pool_bytes,
            "peak": gpu.peak,
        }


def main():
    gpu = fake_cuda.install()
    warnings = logging.Handler(logging.WARNING)
    warnings.emit = lambda record: gpu.problems.add(warnings.format(record))
    logging.getLogger("kvmesh").addHandler(warnings)
    gc.freeze()
    for name, settings in json.load(sys.stdin).items():
        gpu.forget()
        try:
            with PLANTED[settings.pop("plant", None)]:
                outcome = run(gpu, settings)
        except Exception:
            outcome = {}
            gpu.problems.add(traceback.format_exc())
        gc.collect()
        left = {"left": gpu.held, "left_pinned": len(gpu.registered)}
        print(json.dumps([name, outcome | left | {"problems": sorted(gpu.problems)}]), flush=True)


if __name__ == "__main__":
    main()
