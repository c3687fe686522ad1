"""What a rank's process wrote past kvmesh's log: the words of NCCL, CUDA and the compilers.

Ray files it on the rank's node, where it outlasts a crash.
"""

import asyncio
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kvmesh.cluster.logs import LOG_LINE, one_line
from kvmesh.worker.serve.actor import Site

CRASHED = "Fatal Python error"  # Ray has Python's fault handler say so
_READ_BYTES = 2**20
_FIRST_LINES, _LAST_LINES, _LINE_LENGTH = 15, 25, 400
_NOT_NEWS = re.compile(rf"{LOG_LINE}|^:\w+:|^\s*$|^Extension modules:")  # Ray marks its files so
_FETCH_SECONDS = 5.0


def lines_of(files: Sequence[Path]) -> list[str]:
    lines = []
    for path in files:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - _READ_BYTES))
            text = file.read().decode(errors="replace")
        news = (line for line in text.splitlines() if not _NOT_NEWS.match(line))
        lines += [one_line(line[:_LINE_LENGTH]) for line in news]
    # A cause comes first, and may be followed by pages of a compiler's code or of a stack.
    middle = lines[_FIRST_LINES:-_LAST_LINES]
    if middle:
        crash = [line for line in middle if line.startswith(CRASHED)][:1]
        lines[_FIRST_LINES:-_LAST_LINES] = [*crash, f"[{len(middle) - len(crash)} more lines]"]
    return lines


async def output_of(sites: Sequence[Site]) -> list[str]:
    """Each line after its rank. Ranks that wrote what an earlier one did are left out."""
    outputs = await asyncio.gather(*map(_fetch, sites))
    return [
        f"rank {rank} wrote: {line}"
        for rank, lines in enumerate(outputs)
        if outputs.index(lines) == rank
        for line in lines
    ]


async def _fetch(site: Site) -> list[str]:
    try:
        if site.node == ray.get_runtime_context().get_node_id():
            return await asyncio.to_thread(lines_of, site.output)
        there = NodeAffinitySchedulingStrategy(site.node, soft=False)
        read: Any = ray.remote(lines_of).options(
            num_cpus=0, max_retries=0, scheduling_strategy=there
        )
        async with asyncio.timeout(_FETCH_SECONDS):
            return await read.remote(site.output)  # type: ignore[no-any-return]
    except (RayError, OSError):  # its node has gone, or Ray has cleaned up
        return []
