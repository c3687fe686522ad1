"""From a name to a model: check the config first, and only then fetch and load the weights."""

import difflib
import re
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from kvmesh.cluster.config.group import GroupSettings
from kvmesh.cluster.errors import StartupError
from kvmesh.cluster.model_files.checkpoint import (
    fetch_metadata,
    fetch_weights,
    is_folder,
    read_json,
)
from kvmesh.cluster.model_files.fingerprint import DUMMY_WEIGHTS, file_hashes, fingerprint
from kvmesh.cluster.model_files.headers import tensor_names
from kvmesh.cluster.model_files.model_config import overridden
from kvmesh.cluster.model_files.sentence_files import read_sentence_model
from kvmesh.worker.distributed.topology import Topology
from kvmesh.worker.heap import trim_heap
from kvmesh.worker.kernels.interface import Kernels
from kvmesh.worker.models.adapter_bank import AdapterBank
from kvmesh.worker.models.adapter_weights import AdapterWeights
from kvmesh.worker.models.decoder import Decoder
from kvmesh.worker.models.draft_head import DraftHead
from kvmesh.worker.models.drafted import Drafted
from kvmesh.worker.models.families import FAMILIES, WRAPPERS, family_of
from kvmesh.worker.models.family import Family
from kvmesh.worker.models.interface import Model
from kvmesh.worker.models.kv_scales import calibrated_for
from kvmesh.worker.models.layers import Experts
from kvmesh.worker.models.layers.head import Head
from kvmesh.worker.models.quantization import MODELOPT_FILE, quantization_config, weight_format
from kvmesh.worker.models.revision import revision
from kvmesh.worker.models.stages import bodies_of, check_layout
from kvmesh.worker.models.weight_files import READERS, WeightFiles
from kvmesh.worker.models.weight_slicer import WeightSlicer
from kvmesh.worker.models.weight_sources import CheckpointWeights, DummyWeights
from kvmesh.worker.quant.checkpoint import FLOATS
from kvmesh.worker.quant.on_load import QuantizedOnLoad
from kvmesh.worker.quant.request import Format
from kvmesh.worker.quant.source import WeightSource
from kvmesh.worker.quant.stored import StoredTensors

_BARE = re.compile(r"\w+(?<!LMHead)Model")  # as transformers names a decoder with no head
_ENCODERS = re.compile(r"^(\S*bert\S*|mpnet|electra|new|gte|m?t5) |ForMaskedLM")
_DTYPES = ("bfloat16", "float16", "float32")
# Keys that no family declares, and that a config.json may leave out.
_USUAL_KEYS = (
    "architectures",
    "dtype",
    "torch_dtype",
    "eos_token_id",
    "original_max_position_embeddings",
    "quantization_config",
    "hidden_activation",
)


@dataclass(frozen=True)
class ModelSpec:
    """What is known of a model before its weights are read."""

    folder: Path
    fields: Mapping[str, Any]  # config.json, with --hf-overrides
    text_fields: Mapping[str, Any]  # those of the language model in it
    family: Family
    dtype: torch.dtype
    max_positions: int
    quantization: Any = None  # the `quantization_config`, wherever it was found
    weight_format: Format | None = None
    headless: bool = False  # it was saved to embed; the embeddings stand in for its output head
    replaced: tuple[Path, ...] = ()  # files whose weights take the place of its own


def inspect_model(config: GroupSettings) -> ModelSpec:
    """Raises StartupError for a model that cannot be served, or not as configured."""
    folder = fetch_metadata(config)
    stored_fields = read_json(folder / "config.json")
    fields = overridden(stored_fields, config.hf_overrides)
    kind, text = _text_fields(config.model, fields)
    try:
        family = kind.read(text)
        max_positions = family.max_positions
        family.layers()
    except (ValueError, TypeError, ZeroDivisionError) as error:
        source = "config.json, with --hf-overrides," if config.hf_overrides else "config.json"
        raise StartupError(
            f"the {source} of {config.model!r} is not supported: {_describe(error)}"
        ) from error
    quantization = quantization_config(folder, text)
    try:
        weights = weight_format(quantization)
    except ValueError as error:
        raise StartupError(
            f"the quantisation of {config.model!r} is not supported: {_describe(error)}"
        ) from error
    if weights and config.quantization != "auto" and config.load_format != "dummy":
        raise StartupError(
            f"{config.model!r} is quantised already, and is served as it is: leave out "
            f"--quantization {config.quantization}, which is for 16-bit checkpoints"
        )

    _check_overrides(config.hf_overrides, stored_fields, kind)
    check_layout(config, family)
    if (config.max_model_len or 0) > family.most_positions:
        raise StartupError(
            f"--max-model-len {config.max_model_len} is more than the {family.most_positions} "
            f"positions of the model {config.model!r}"
        )
    stored = text.get("dtype") or text.get("torch_dtype")
    automatic = stored if stored in _DTYPES else "bfloat16"
    dtype = getattr(torch, automatic if config.dtype == "auto" else config.dtype)
    if headless := not family.tie_word_embeddings and _lacks_head(config, folder, text):
        family = family.model_copy(update={"tie_word_embeddings": True})
    return ModelSpec(
        folder, fields, text, family, dtype, max_positions, quantization, weights, headless
    )


def _lacks_head(config: GroupSettings, folder: Path, fields: Mapping[str, Any]) -> bool:
    """Any other checkpoint that has none is damaged."""
    bare = [name for name in fields.get("architectures") or () if _BARE.fullmatch(str(name))]
    if config.load_format == "dummy" or not (bare or read_sentence_model(folder).pools):
        return False
    return not any("lm_head." in name for name in tensor_names(config, folder))


def load_model(
    config: GroupSettings,
    spec: ModelSpec,
    kernels: Kernels,
    topology: Topology,
    progress: Callable[[str], None],
    head: Head | None = None,
    target: Decoder | None = None,
) -> tuple[Model, str]:
    """This rank's shard, as `build_model` makes it, and the whole checkpoint's fingerprint."""

    def after_layer(text: str) -> None:
        trim_heap()  # or it keeps the pages of the unpacked copies
        progress(text)

    beside = {}  # what config.json does not say
    if config.load_format == "dummy" and not spec.replaced:
        model = build_model(config, spec, None, kernels, topology, after_layer, head, target)
        hashes = [DUMMY_WEIGHTS]
    else:
        files = [*spec.replaced] or fetch_weights(config, spec.folder, progress)
        with (
            closing(WeightFiles(files)) as stored,
            _hashing(files, not (spec.replaced or is_folder(config)), topology) as hashed,
        ):
            model = build_model(config, spec, stored, kernels, topology, after_layer, head, target)
            progress("checking weights")
            hashes = [digest for each in hashed for digest in each.result()]
        quantized = any(entry.dtype not in FLOATS for entry in stored.entries())
        if quantized and spec.quantization and not spec.text_fields.get("quantization_config"):
            beside[MODELOPT_FILE] = spec.quantization
    fields = {
        **spec.fields,
        **beside,
        **revision(spec.family, spec.text_fields, kernels.activation_dtype),
    }
    fields |= spec.family.fixed_by(config.max_model_len or spec.max_positions)
    return model, fingerprint(fields, str(spec.dtype).removeprefix("torch."), hashes)


@contextmanager
def _hashing(
    files: list[Path], from_hub: bool, topology: Topology
) -> Iterator[list[Future[list[str]]]]:
    """Meanwhile. Each rank begins with its own share, and then finds what its node has noted."""
    first = topology.share(len(files)).start
    pool = ThreadPoolExecutor(-(-READERS // topology.tensor.size), "hashes")
    try:
        yield [pool.submit(file_hashes, [each], from_hub) for each in files[first:] + files[:first]]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def build_model(
    config: GroupSettings,
    spec: ModelSpec,
    stored: StoredTensors | None,
    kernels: Kernels,
    topology: Topology,
    progress: Callable[[str], None],
    head: Head | None = None,
    target: Decoder | None = None,
) -> Model:
    """This rank's shard of the `stored` tensors, or with None of random ones.

    It is `Drafted` if it is to have its `head`, or to draft for a `target`.
    """
    family = spec.family
    context = config.max_model_len or spec.max_positions
    positions = target.positions if target else context

    def build(plain: WeightSource) -> Model:
        weights = plain
        if config.quantization != "auto":
            weights = QuantizedOnLoad(plain, config.quantization, kernels.device)
        calibrated = calibrated_for(spec.quantization) == config.kv_cache_dtype
        shard = WeightSlicer(
            weights, kernels, topology, family.hidden_size, positions, calibrated, context
        )
        bank = None
        if config.adapter_slots and target is None:
            sizes = config.adapter_slots, config.max_lora_rank, config.max_num_seqs
            bank = AdapterBank(kernels, *sizes)
        decoder = Decoder(family, replace(shard, adapters=bank), progress, target, head is not None)
        if bank is not None:
            decoder.adapters = AdapterWeights(
                bank, family, partial(_is_held, family, topology, None)
            )
        if head:
            return Drafted(decoder, DraftHead(head, shard, plain if stored else None, decoder))
        return Drafted(target, decoder) if target else decoder

    if stored is None:
        return build(DummyWeights(meta=kernels.device.type == "meta"))
    names = family.unused(), head.prefixes if head else ()
    weights = CheckpointWeights(
        stored, family.num_hidden_layers, family.renames, spec.weight_format, *names
    )
    model = build(weights)
    experts = next((body for body in bodies_of(family) if isinstance(body, Experts)), None)
    weights.check_all_read(partial(_is_held, family, topology, experts))
    return model


def _is_held(family: Family, topology: Topology, experts: Experts | None, name: str) -> bool:
    """Whether this rank should have read a tensor. All layers have equally many `experts`."""
    if experts and experts.leaves_to_others(topology, name):
        return False
    scope, _, rest = name.partition(".")
    layer = rest.partition(".")[0]
    if scope == "layers" and layer.isdecimal() and int(layer) < family.num_hidden_layers:
        return int(layer) in topology.layers
    if scope in ("embed_tokens", family.learned_positions):
        return topology.embeds
    return topology.predicts


def _text_fields(model: str, fields: dict[str, Any]) -> tuple[type[Family], dict[str, Any]]:
    """The family and its fields, from inside the wrapper if there is one."""
    supported = ", ".join(sorted([*FAMILIES, *WRAPPERS]))
    kind = str(fields.get("model_type"))
    if kind in WRAPPERS:
        inner = fields.get("text_config")
        if not isinstance(inner, dict):
            raise StartupError(f"the config.json of {model!r} has no text_config")
        if fields.get("is_causal") is False:
            inner = inner | {"is_causal": False}
        outer = ("tie_word_embeddings", "dtype", "torch_dtype", "quantization_config")
        fields = inner | {key: fields[key] for key in outer if fields.get(key) is not None}
    elif kind not in FAMILIES:
        encodes = _ENCODERS.search(f"{kind} {fields.get('architectures')}")
        why = ", an encoder: only decoders embed and rerank here, such as Qwen3-Embedding"
        raise StartupError(
            f"the model {model!r} has the unsupported architecture {kind!r}{why * bool(encodes)}; "
            f"supported: {supported}"
        )
    return family_of(kind, fields), fields


def _check_overrides(given: dict[str, Any], stored: dict[str, Any], kind: type[Family]) -> None:
    """A misspelt key would otherwise change nothing, and say nothing."""
    keys, known = set(given), {*stored, *kind.model_fields, *_USUAL_KEYS}
    if isinstance(inner := stored.get("text_config"), dict):
        keys.update(given.get("text_config", ()))
        known.update(inner)
    known -= {"transformers_weights"}  # the files are chosen by config.json itself
    for key in sorted(keys - known):
        near = difflib.get_close_matches(key, known, 1)
        hint = f"; did you mean {near[0]}?" if near else ""
        raise StartupError(f"--hf-overrides cannot set {key} for this model{hint}")


def _describe(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return str(error)
    fault = error.errors()[0]
    field = ".".join(map(str, fault["loc"]))
    if fault["type"] == "missing":
        return f"{field} is missing"
    if not field:
        return fault["msg"].removeprefix("Value error, ")
    return f"{field} is {fault['input']!r:.60} ({fault['msg']})"
