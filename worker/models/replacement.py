"""Whether other weights can take the place of those being served, found without reading them."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import torch

from kvmesh.cluster.config.group import GroupSettings
from kvmesh.cluster.errors import StartupError
from kvmesh.worker.distributed.topology import Topology
from kvmesh.worker.kernels.reference import TorchKernels
from kvmesh.worker.models.loader import ModelSpec, build_model, inspect_model
from kvmesh.worker.models.speculation import inspect_speculation
from kvmesh.worker.models.weight_files import WeightFiles
from kvmesh.worker.models.weight_sources import unwrapped
from kvmesh.worker.quant.checkpoint import FLOATS
from kvmesh.worker.quant.stored import Headers

Shapes = dict[str, tuple[str, tuple[int, ...]]]  # each tensor's type and shape, by its name


def shapes_of(files: Sequence[Path]) -> Shapes:
    with closing(WeightFiles(files)) as stored:
        return {entry.name: (entry.dtype, entry.shape) for entry in stored.entries()}


def check_same_model(config: GroupSettings, other: GroupSettings) -> None:
    """Only the weights are taken from `other`, so its config.json must mean the same."""

    def meaning(spec: ModelSpec) -> dict[str, object]:
        family = spec.family
        return {
            "layers": [*family.layers(), family.final_norm(), family.logit_cap()],
            "vocab_size": family.vocab_size,
            "tie_word_embeddings": family.tie_word_embeddings,
            "quantization_config": spec.weight_format,
        }

    ours, theirs = meaning(inspect_model(config)), meaning(inspect_model(other))
    if differing := [name for name in ours if ours[name] != theirs[name]]:
        raise StartupError(
            f"the config.json of {other.model!r} describes another model than the one being "
            f"served: they differ in {' and '.join(differing)}"
        )


def check_fit(config: GroupSettings, device: str, offered: Shapes, served: Shapes) -> None:
    """Raises what loading them would. Tensors like those `served` need no trial."""
    if served and _alike(offered) == _alike(served):
        return
    spec = inspect_model(config)
    asked = inspect_speculation(config, spec, device)
    kernels = TorchKernels(torch.device("meta"), spec.dtype)
    whole, head = Topology(spec.family.num_hidden_layers), asked.head if asked else None
    plain = config.model_copy(update={"quantization": "auto"})
    build_model(plain, spec, Headers(offered), kernels, whole, lambda _: None, head)


def _alike(shapes: Shapes) -> list[tuple[str, str, tuple[int, ...]]]:
    kinds = (
        (name, "" if kind in FLOATS else kind, shape) for name, (kind, shape) in shapes.items()
    )
    return sorted((unwrapped(name), kind, shape) for name, kind, shape in kinds)
