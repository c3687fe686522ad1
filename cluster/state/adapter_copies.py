"""Gets an adapter's files from whichever node of the Ray cluster has a copy."""

import logging
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kvmesh.cluster.model_files.adapter_store import AdapterStore
from kvmesh.cluster.ray_internals import HEAD_RESOURCE
from kvmesh.cluster.state.app_state import scratch_folder

log = logging.getLogger(__name__)

_ANSWER_SECONDS = 120.0


def find_copy(digest: str) -> dict[str, bytes] | None:
    """A `FindCopy`. The head is asked first, since a lone gateway is there."""
    here, task = ray.get_runtime_context().get_node_id(), ray.remote(num_cpus=0)(_read)
    nodes = [node for node in ray.nodes() if node["Alive"] and node["NodeID"] != here]
    for node in sorted(nodes, key=lambda node: HEAD_RESOURCE not in node["Resources"]):
        there: Any = task.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        )
        try:
            if files := ray.get(there.remote(digest), timeout=_ANSWER_SECONDS):
                return dict(files)
        except RayError as error:
            log.warning("node %s did not look for an adapter: %r", node["NodeID"][-8:], error)
    return None


def _read(digest: str) -> dict[str, bytes] | None:
    return AdapterStore(scratch_folder()).read(digest)
