"""What a cluster at rest still holds, and the memory of its processes."""

import contextlib
from collections.abc import Iterable

import psutil

from tests.support.nodes import Nodes
from tests.support.server import Server, pids_of

LONG_LIVED = ("Gateway", "ProxyActor", "ServeController", "gcs_server")


def memory(nodes: Nodes) -> dict[str, int]:
    """Of the processes that no fault ends."""
    found = {}
    for process in nodes.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            title = " ".join(process.cmdline()[:1])
            found |= {name: process.memory_info().rss for name in LONG_LIVED if name in title}
    return found


def leaks(nodes: Nodes, server: Server) -> dict[str, int]:
    groups = server.groups()
    listed = {pid for group in groups for pid in pids_of(group)}
    mapped = _shared_memory(process.pid for process in nodes.processes())
    actors = nodes.pids_named("RankActor") | nodes.pids_named("Group")
    return {
        "blocks": sum(group["blocks"]["leased"] for group in groups),
        "sequences": sum(group["running"] + group["waiting"] for group in groups),
        "processes": len(actors - listed),
        "placement groups": nodes.placement_groups() - len(groups),
        "shared memory segments": len(mapped - _shared_memory(listed)),
    }


def _shared_memory(pids: Iterable[int]) -> set[str]:
    """The ranks' segments that those processes map. With no file, nothing else keeps one."""
    segments = set()
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            maps = psutil.Process(pid).memory_maps()
            segments |= {each.path for each in maps if "memfd:kvmesh" in each.path}
    return segments
