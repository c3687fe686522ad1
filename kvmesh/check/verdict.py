"""Takes a model through the checks of a start, but for those that need its weights' values."""

import tempfile
from pathlib import Path

from msgspec import Struct

from kvmesh.check.footprint import Outline
from kvmesh.check.layouts import Hardware, Layout, lay_out
from kvmesh.cluster.config.group import GroupSettings
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.errors import StartupError
from kvmesh.cluster.model_files.draft_files import naming_draft
from kvmesh.cluster.model_files.headers import read_headers
from kvmesh.cluster.model_files.watched import ModelFiles
from kvmesh.router.hosting.versions import reading_from
from kvmesh.router.pipeline.service import load_text
from kvmesh.worker.models import ModelSpec, inspect_model
from kvmesh.worker.models.speculation import cuts_with_drafter, inspect_speculation
from kvmesh.worker.quant.formats import method_of

_USUAL_SIZES = (1, 2, 4, 8, 16)


class Chat(Struct):
    tool_call_parser: str | None  # None if the template has no known format
    reasoning: bool


class Verdict(Struct):
    model: str
    device: str
    memory_bytes: int
    tensor_parallel_size: int
    pipeline_parallel_size: int
    supported: bool = False
    fits: bool = False  # with that many ranks
    reason: str | None = None
    model_type: str | None = None
    dtype: str | None = None
    quantization: str | None = None
    speculation: str | None = None  # the method of speculative decoding, unless it is off
    chat: Chat | None = None  # None if it serves only completions
    layouts: list[Layout] = []


def check_model(config: ServeConfig, hardware: Hardware) -> Verdict:
    verdict = Verdict(
        config.model,
        hardware.device,
        hardware.memory,
        config.tensor_parallel_size,
        config.pipeline_parallel_size,
    )
    try:
        _fill(verdict, config, hardware)
    except StartupError as error:
        verdict.reason = " ".join(str(error).split())
    return verdict


def _fill(verdict: Verdict, config: ServeConfig, hardware: Hardware) -> None:
    def with_ranks(count: int) -> ServeConfig:
        return config.model_copy(update={"tensor_parallel_size": count})

    spec = inspect_model(with_ranks(1))
    verdict.model_type = spec.fields["model_type"]
    verdict.dtype = str(spec.dtype).removeprefix("torch.")
    asked = None if config.quantization == "auto" else config.quantization
    verdict.quantization = asked or method_of(spec.quantization)
    verdict.chat = _chat(config)
    speculation = inspect_speculation(with_ranks(1), spec, hardware.device)
    verdict.speculation = speculation.method if speculation else None
    outline = _outline(config, spec)
    with naming_draft():
        draft = _outline(*speculation.draft) if speculation and speculation.draft else None

    def layout_of(group: ServeConfig) -> Layout:
        spec = inspect_model(group)
        split = inspect_speculation(group, spec, hardware.device) if draft else speculation
        drafter = (draft, split.draft.config) if draft and split and split.draft else None
        cuts = cuts_with_drafter(group, spec, split)
        held = outline.footprint(group, split.head if split else None, drafter, cuts)
        return lay_out(group, spec, held, hardware, speculation.most_tokens if speculation else 0)

    for count in sorted({*_USUAL_SIZES, config.tensor_parallel_size}):
        try:
            layout = layout_of(with_ranks(count))
        except StartupError:  # the model cannot be split so
            if count in (1, config.tensor_parallel_size):
                raise
            continue
        verdict.supported = True
        verdict.layouts.append(layout)
        if count == config.tensor_parallel_size:
            verdict.fits, verdict.reason = layout.fits, layout.reason


def _outline(config: GroupSettings, spec: ModelSpec) -> Outline:
    random = config.load_format == "dummy"
    return Outline(spec, None if random else read_headers(config, spec.folder))


def _chat(config: ServeConfig) -> Chat | None:
    files = ModelFiles(config)
    with tempfile.TemporaryDirectory() as scratch:
        folder = files.text.unpack(Path(scratch))
        with files.naming_originals(folder):
            prompts, _ = load_text(folder, reading_from(folder, config))
    if prompts.chats is None:
        return None
    form = prompts.chats.format
    parser = form.tool_format.parsers[0] if form.knows_tools else None
    return Chat(parser, form.thinking is not None)
