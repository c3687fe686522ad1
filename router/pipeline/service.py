"""One version of the model as the routes use it, and how a gateway loads one."""

from collections.abc import Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from time import time

from prometheus_client import CollectorRegistry

from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.model_files.adapter import Adapter
from kvmesh.router.backend import Backend
from kvmesh.router.grammar.compiler import GrammarCompiler
from kvmesh.router.pipeline.left_out import LeftOutMeter
from kvmesh.router.pipeline.planner import Planner
from kvmesh.router.pipeline.prompts import PromptBuilder
from kvmesh.router.pipeline.retrieval import Retrieval
from kvmesh.router.text.chat import load_chat_format
from kvmesh.router.text.chat_prompts import ChatPrompts
from kvmesh.router.text.folder import GenerationDefaults, load_defaults
from kvmesh.router.text.tokenizer import load_tokenizer


@dataclass(frozen=True)
class Service:
    """A request keeps the one that it was planned with, so tokenizer and backend stay a pair."""

    model_names: tuple[str, ...]  # replies give the first
    prompts: PromptBuilder
    planner: Planner
    retrieval: Retrieval
    backend: Backend
    started: int  # Unix time
    left_out: LeftOutMeter
    grammar_threads: Executor  # not the loop's own, so that slow grammars hold up no long prompt
    base: str  # the model as its settings give it
    adapters: Mapping[str, Adapter]  # those that its settings list


def load_text(folder: Path, config: ServeConfig) -> tuple[PromptBuilder, GenerationDefaults]:
    """All that a gateway reads from a model's files."""
    tokenizer = load_tokenizer(folder)
    end = tokenizer.added_id(tokenizer.named.get("eos_token")) if tokenizer else None
    defaults = load_defaults(folder, end, config)
    form = load_chat_format(folder, config, tokenizer.named if tokenizer else {})
    if not (form and tokenizer):
        return PromptBuilder(tokenizer, None), defaults
    found = map(tokenizer.added_id, form.tool_format.end_markers)
    ends = defaults.end_tokens | {token for token in found if token is not None}
    prompts = PromptBuilder(tokenizer, ChatPrompts(form, tokenizer, ends))
    return prompts, defaults.model_copy(update={"end_tokens": ends})


class ServiceLoader:
    """Holds the parts that all versions share."""

    def __init__(self, registry: CollectorRegistry | None = None) -> None:
        self._left_out = LeftOutMeter(registry)
        self._grammar_threads = ThreadPoolExecutor(32, "plan")

    def load(
        self,
        folder: Path,
        backend: Backend,
        config: ServeConfig,
        adapters: Mapping[str, Adapter] | None = None,
    ) -> Service:
        """Blocks while it loads the tokenizer. Raises `StartupError` for a broken chat template."""
        prompts, defaults = load_text(folder, config)
        return Service(
            config.model_names,
            prompts,
            Planner(prompts, defaults, GrammarCompiler(folder), config),
            Retrieval(folder, prompts, config),
            backend,
            int(time()),
            self._left_out,
            self._grammar_threads,
            config.model,
            adapters or {},
        )
