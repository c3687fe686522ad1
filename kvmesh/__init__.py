"""kvmesh: an LLM serving cluster on Ray Serve, with one prefix cache for all its workers.

The names below are the whole public Python API. Each is imported on first use, so importing this
package is quick and starts nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kvmesh.cluster.version import VERSION

if TYPE_CHECKING:
    from kvmesh.client.errors import ServerError
    from kvmesh.client.weight_sender import WeightSender
    from kvmesh.cluster.cache.identity import CacheBlockId, CacheRankIdentity, CacheRepresentation
    from kvmesh.cluster.config.serve import ServeConfig
    from kvmesh.cluster.errors import RequestError, StartupError
    from kvmesh.cluster.index import BlockIndex
    from kvmesh.local.child import LocalCluster, local_cluster
    from kvmesh.router.api.openai.chat import ChatChunk, ChatCompletion, ChatRequest
    from kvmesh.router.api.openai.completions import Completion, CompletionChunk, CompletionRequest
    from kvmesh.serve.app import build_app, build_model
    from kvmesh.worker.cache.match import PrefixMatch
    from kvmesh.worker.sampling.interface import LogitsReturnPolicy
    from kvmesh.worker.scheduler.plan import DecodeInput
    from kvmesh.worker.scheduler.sequence import BatchSeq

__version__ = VERSION
__all__ = [
    "BatchSeq",
    "BlockIndex",
    "CacheBlockId",
    "CacheRankIdentity",
    "CacheRepresentation",
    "ChatChunk",
    "ChatCompletion",
    "ChatRequest",
    "Completion",
    "CompletionChunk",
    "CompletionRequest",
    "DecodeInput",
    "LocalCluster",
    "LogitsReturnPolicy",
    "PrefixMatch",
    "RequestError",
    "ServeConfig",
    "ServerError",
    "StartupError",
    "WeightSender",
    "build_app",
    "build_model",
    "local_cluster",
]

_HOMES = {
    "BatchSeq": "kvmesh.worker.scheduler.sequence",
    "BlockIndex": "kvmesh.cluster.index",
    "CacheBlockId": "kvmesh.cluster.cache.identity",
    "CacheRankIdentity": "kvmesh.cluster.cache.identity",
    "CacheRepresentation": "kvmesh.cluster.cache.identity",
    "ChatChunk": "kvmesh.router.api.openai.chat",
    "ChatCompletion": "kvmesh.router.api.openai.chat",
    "ChatRequest": "kvmesh.router.api.openai.chat",
    "Completion": "kvmesh.router.api.openai.completions",
    "CompletionChunk": "kvmesh.router.api.openai.completions",
    "CompletionRequest": "kvmesh.router.api.openai.completions",
    "DecodeInput": "kvmesh.worker.scheduler.plan",
    "LocalCluster": "kvmesh.local.child",
    "LogitsReturnPolicy": "kvmesh.worker.sampling.interface",
    "PrefixMatch": "kvmesh.worker.cache.match",
    "RequestError": "kvmesh.cluster.errors",
    "ServeConfig": "kvmesh.cluster.config.serve",
    "ServerError": "kvmesh.client.errors",
    "StartupError": "kvmesh.cluster.errors",
    "WeightSender": "kvmesh.client.weight_sender",
    "build_app": "kvmesh.serve.app",
    "build_model": "kvmesh.serve.app",
    "local_cluster": "kvmesh.local.child",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'kvmesh' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
