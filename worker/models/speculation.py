"""What `--speculative-config` asks for: which method, whether it can work, and its weights."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from kvmesh.cluster.config.group import GroupSettings
from kvmesh.cluster.config.speculative import Method, SpeculativeConfig
from kvmesh.cluster.errors import StartupError
from kvmesh.cluster.model_files.checkpoint import fetch_metadata, fetch_tokenizer, read_json
from kvmesh.cluster.model_files.draft_files import (
    draft_settings,
    first_difference,
    naming_draft,
    token_names,
)
from kvmesh.cluster.model_files.fingerprint import with_drafter
from kvmesh.cluster.model_files.headers import tensor_names
from kvmesh.worker.distributed.collectives import SingleRank
from kvmesh.worker.distributed.topology import Topology
from kvmesh.worker.kernels.interface import Kernels
from kvmesh.worker.models.decoder import Decoder
from kvmesh.worker.models.drafted import Drafted
from kvmesh.worker.models.interface import Model
from kvmesh.worker.models.layers.head import Head
from kvmesh.worker.models.loader import ModelSpec, inspect_model, load_model
from kvmesh.worker.models.stages import cuts_of, weights_of
from kvmesh.worker.models.weight_sources import unwrapped

# Without the flag, by type of device. None is off.
DEFAULT_METHODS: Mapping[str, Method | None] = {"cpu": "ngram", "cuda": None}

_HEAD_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
# Drafters that are no whole decoders, by their architectures or by the keys of their configs.
_ATTACHED = re.compile(r"eagle|medusa|speculator|dflash|nextn|mtp|assistant", re.IGNORECASE)
_ATTACHED_KEYS = ("speculators_model_type", "medusa_num_heads", "eagle_config", "draft_vocab_size")


class Draft(NamedTuple):
    """A draft model, as if it were served alone."""

    config: GroupSettings
    spec: ModelSpec


@dataclass(frozen=True)
class SpeculationSpec:
    method: Method
    most_tokens: int
    draft: Draft | None = None
    head: Head | None = None


def inspect_speculation(
    config: GroupSettings, spec: ModelSpec, device: str
) -> SpeculationSpec | None:
    """None if it is off. Raises StartupError if it cannot work, and downloads no weights."""
    asked = config.speculative_config
    if asked is None and (usual := DEFAULT_METHODS[device]):
        asked = SpeculativeConfig(method=usual)
    if asked is None or asked.num_speculative_tokens == 0:
        return None
    method = asked.method or _recognised(config, spec)
    found = SpeculationSpec(method, asked.most_tokens(method))
    if method == "draft_model":
        return replace(found, draft=_draft(config, spec))
    if method != "mtp":
        return found
    if asked.model is not None and not _is_served(config, spec):
        raise StartupError(
            f"mtp drafts with the head in the served checkpoint, not with {asked.model!r}: "
            "leave the model out of --speculative-config"
        )
    if fault := _why_no_head(config, spec):
        raise StartupError(
            f"the model {config.model!r} has no MTP head: {fault}. "
            "Give --speculative-config another method: ngram, suffix or draft_model"
        )
    return replace(found, head=spec.family.head())


def cuts_with_drafter(
    config: GroupSettings, spec: ModelSpec, speculation: SpeculationSpec | None
) -> tuple[int, ...]:
    """Where the pipeline is cut. A drafter adds to the last stage."""
    stages, drafter = config.pipeline_parallel_size, 0
    if stages > 1 and speculation and speculation.head:
        drafter = sum(weights_of(spec.family, [speculation.head.blocks]))
    elif stages > 1 and speculation and speculation.draft:
        family = speculation.draft.spec.family
        drafter = sum(weights_of(family, family.layers())) + family.vocab_size * family.hidden_size
    return cuts_of(spec.family, stages, drafter)


def load_drafted(
    config: GroupSettings,
    spec: ModelSpec,
    speculation: SpeculationSpec | None,
    kernels: Kernels,
    topology: Topology,
    progress: Callable[[str], None],
) -> tuple[Model, str]:
    """As `load_model`. If the method has weights, the model is `Drafted`, and they count."""
    head, draft = (speculation.head, speculation.draft) if speculation else (None, None)
    model, fingerprint = load_model(config, spec, kernels, topology, progress, head=head)
    if draft is None:
        return model, with_drafter(fingerprint, "mtp") if head else fingerprint
    assert isinstance(model, Decoder)
    # It is whole in the last stage, and its experts are sliced.
    layers, cuts = draft.spec.family.num_hidden_layers, (0,) * len(topology.cuts)
    topology = replace(topology, model_layers=layers, cuts=cuts, expert=SingleRank())
    with naming_draft():
        model, own = load_model(*draft, kernels, topology, progress, target=model)
    assert isinstance(model, Drafted)
    return model, with_drafter(fingerprint, own)


def _recognised(config: GroupSettings, spec: ModelSpec) -> Method:
    if config.speculative_config is None or config.speculative_config.model is None:
        return "ngram"
    return "mtp" if _is_served(config, spec) and not _why_no_head(config, spec) else "draft_model"


def _is_served(config: GroupSettings, spec: ModelSpec) -> bool:
    draft = draft_settings(config)
    if draft.model == config.model and draft.revision is None:
        return True
    with naming_draft():
        return fetch_metadata(draft) == spec.folder


def _why_no_head(config: GroupSettings, spec: ModelSpec) -> str | None:
    """The files decide, since Qwen3-Next's config does not tell, and others tell wrongly."""
    if (head := spec.family.head()) is None:
        return "only those of DeepSeek V3, GLM-4.5 to 4.7, Qwen3-Next and Qwen3.5 can be read"
    counts = {key: spec.text_fields[key] for key in _HEAD_COUNTS if key in spec.text_fields}
    announced = next((key for key, count in counts.items() if count), None)
    if config.load_format == "dummy":
        return f"its {next(iter(counts))} is 0" if counts and not announced else None
    names = map(unwrapped, tensor_names(config, spec.folder))
    if any(name.startswith(f"{head.projection}.") for name in names):
        return None
    lack = f"its files have no tensor {head.projection}.weight"
    return f"its config.json has {announced}, but {lack}" if announced else lack


def _draft(config: GroupSettings, target: ModelSpec) -> Draft:
    dtype = str(target.dtype).removeprefix("torch.")
    own = draft_settings(config).model_copy(update={"dtype": dtype, "quantization": "auto"})
    with naming_draft():
        _check_whole(own.model, read_json(fetch_metadata(own) / "config.json"))
        spec = inspect_model(own)
        _check_vocabulary(config, target, own.model, spec)
    rounded = spec.weight_format is None or config.load_format == "dummy"
    changes = {
        "quantization": config.quantization if rounded else "auto",
        "max_model_len": min(config.max_model_len or target.max_positions, spec.max_positions),
    }
    return Draft(own.model_copy(update=changes), spec)


def _check_whole(name: str, fields: Mapping[str, Any]) -> None:
    kinds = f"{fields.get('architectures')} {fields.get('model_type')}"
    signs = [*_ATTACHED.findall(kinds), *(key for key in _ATTACHED_KEYS if key in fields)]
    # The first two versions of EAGLE call themselves a Llama of one layer.
    if fields.get("num_hidden_layers") == 1 and "eagle" in Path(name).name.lower():
        signs.append("num_hidden_layers 1")
    if signs:
        raise StartupError(
            f"{name!r} drafts from the inner states of another model, as EAGLE and Medusa do (its "
            f"config.json says {signs[0]}), which is not supported. Name a small whole model with "
            "the same vocabulary, or use the method mtp, ngram or suffix"
        )


def _check_vocabulary(config: GroupSettings, target: ModelSpec, name: str, spec: ModelSpec) -> None:
    theirs, ours = token_names(fetch_tokenizer(config)), token_names(spec.folder)
    sizes = spec.family.vocab_size, target.family.vocab_size
    if ours is not None and theirs is not None:
        fault = first_difference(ours, theirs)
    elif sizes[0] != sizes[1]:
        fault = f"it has {sizes[0]} tokens, not {sizes[1]}"
    else:
        fault = None
    # A draft is split as its target is, and each rank needs some of it.
    if not fault and sizes[0] <= sizes[1] - sizes[1] // config.tensor_parallel_size:
        fault = f"it has only {sizes[0]} of {sizes[1]} logits"
    if fault:
        raise StartupError(f"{name!r} has another vocabulary than {config.model!r}: {fault}")
