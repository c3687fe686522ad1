"""kvmesh: an LLM serving cluster on Ray Serve, with one prefix cache for all its workers.

The names below are the whole public Python API. Each is imported on first use, so importing this
package is quick and starts nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cluster.config import ServeConfig
    from cluster.errors import StartupError
    from cluster.identity import CacheBlockId, CacheRankIdentity, CacheRepresentation
    from kvmesh.app import build_app
    from kvmesh.local import LocalCluster, local_cluster
    from worker.cache.match import PrefixMatch
    from worker.plan import DecodeInput
    from worker.sampling.interface import LogitsReturnPolicy
    from worker.sequence import BatchSeq

__version__ = "0.1.0"
__all__ = [
    "BatchSeq",
    "CacheBlockId",
    "CacheRankIdentity",
    "CacheRepresentation",
    "DecodeInput",
    "LocalCluster",
    "LogitsReturnPolicy",
    "PrefixMatch",
    "ServeConfig",
    "StartupError",
    "build_app",
    "local_cluster",
]

_HOMES = {
    "BatchSeq": "worker.sequence",
    "CacheBlockId": "cluster.identity",
    "CacheRankIdentity": "cluster.identity",
    "CacheRepresentation": "cluster.identity",
    "DecodeInput": "worker.plan",
    "LocalCluster": "kvmesh.local",
    "LogitsReturnPolicy": "worker.sampling.interface",
    "PrefixMatch": "worker.cache.match",
    "ServeConfig": "cluster.config",
    "StartupError": "cluster.errors",
    "build_app": "kvmesh.app",
    "local_cluster": "kvmesh.local",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'kvmesh' has no attribute {name!r}")
    from kvmesh.shadowing import refuse_shadows

    refuse_shadows()
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
