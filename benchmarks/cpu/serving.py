"""Starts a real `kvmesh serve`, and times streamed completions against it."""

import asyncio
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import aiohttp
import psutil

import kvmesh
from benchmarks.cpu.loads import Prompts
from benchmarks.plain import NO_DRAFTS


class Server:
    def __init__(self, cluster: kvmesh.LocalCluster) -> None:
        self._cluster = cluster

    def generate(self, prompts: Prompts, output: int) -> tuple[float, int]:
        """Send all at once: the seconds until the last ends, and the prompt tokens found cached."""
        return asyncio.run(self._generate(prompts, output))

    async def _generate(self, prompts: Prompts, output: int) -> tuple[float, int]:
        options = {"max_tokens": output, "temperature": 0, "ignore_eos": True, "stream": True}
        options |= {"stream_options": {"include_usage": True}}
        patience = aiohttp.ClientTimeout(total=3600)
        async with aiohttp.ClientSession(self._cluster.url, timeout=patience) as session:

            async def complete(prompt: list[int]) -> bytes:
                body = {"prompt": prompt, **options}
                async with session.post("/v1/completions", json=body) as response:
                    return await response.read()

            start = time.perf_counter()
            streams = await asyncio.gather(*map(complete, prompts))
            seconds = time.perf_counter() - start
        usages = [_usage(stream, output) for stream in streams]
        return seconds, sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)

    def resident_bytes(self) -> int:
        """Of all its processes, Ray's included, with each shared page counted once."""
        root = psutil.Process(self._cluster.process.pid)
        return sum(p.memory_full_info().pss for p in [root, *root.children(recursive=True)])


def _usage(stream: bytes, output: int) -> dict[str, Any]:
    events = [line[6:] for line in stream.splitlines() if line.startswith(b"data: {")]
    usage = json.loads(events[-1]).get("usage") if events else None
    if not usage or usage["completion_tokens"] != output:
        raise RuntimeError(f"a stream did not end with {output} tokens: {stream[-500:]!r}")
    return usage


@contextmanager
def serving(
    model: str, ranks: int = 1, quantization: str = "auto", stages: int = 1
) -> Iterator[Server]:
    """A server with default settings, whose ranks divide the cores, and which makes no drafts."""
    with kvmesh.local_cluster(
        model,
        dtype="bfloat16",
        tensor_parallel_size=ranks,
        pipeline_parallel_size=stages,
        quantization=quantization,
        speculative_config=NO_DRAFTS,
    ) as cluster:
        yield Server(cluster)
