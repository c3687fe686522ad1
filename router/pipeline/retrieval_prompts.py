"""The prompts for texts to embed, and for a query's documents, as the checkpoint wants them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pydantic import Field

from kvmesh.cluster.cache.key import CacheKey, CacheScope
from kvmesh.cluster.errors import RequestError
from kvmesh.cluster.model_files.sentence_files import SentenceModel
from kvmesh.router.pipeline.fields import CacheFields, Priority
from kvmesh.router.pipeline.prompts import PromptBuilder, PromptLimit
from kvmesh.router.text.markup import Markup
from kvmesh.router.text.template import template_sources

# The prompt that Qwen3-Reranker was trained on, for copies of it that have no files to say so.
_JUDGE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {{ messages[0].content }}\n<Query>: {{ messages[1].content }}\n"
    "<Document>: {{ messages[2].content }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}"
)
_JUDGED_FOR = "Given a web search query, retrieve relevant passages that answer the query"


class RetrievalFields(CacheFields):
    model: str | None = None
    priority: Priority = 0
    instruction: str | None = Field(None, description="In place of the checkpoint's own prompt.")
    truncate_prompt_tokens: int | None = Field(
        None, ge=-1, description="Cut each text's end so that its prompt has so many; -1 to fit."
    )


@dataclass(frozen=True)
class Inputs:
    """With a `query` the texts are documents to rank."""

    fields: RetrievalFields
    texts: Sequence[tuple[str, str | list[int]]]  # each with what errors call it
    prompt_name: str | None = None
    query: str | None = None
    text_tokens: int | None = None  # the most of each text


@dataclass(frozen=True)
class Made:
    tokens: list[int]
    param: str
    skipped: int = 0  # its first tokens, which are not pooled
    answers: tuple[int, int] | None = None  # if its next token is to judge it


class RetrievalPrompts:
    def __init__(
        self, folder: Path, model: SentenceModel, builder: PromptBuilder, template: str | None
    ) -> None:
        self._model, self._builder, self._answers = model, builder, model.answers
        self._markup: Markup | None = None
        self._judge: Markup | None = None
        if (tokenizer := builder.tokenizer) is None:
            return
        if (variables := model.template_variables) is not None:
            if source := template_sources(folder, template).get("default"):
                self._markup = Markup(source, tokenizer, variables, model.in_parts)
            else:
                model.problem = model.problem or "they need a chat template, and there is none"
        elif not model.described and tokenizer.added_id("<|im_start|>") is not None:
            yes, no = tokenizer.encode_all(["yes", "no"])
            if len(yes) == len(no) == 1:
                self._judge, self._answers = Markup(_JUDGE, tokenizer, {}, False), (yes[0], no[0])

    def clear(self, scope: CacheScope) -> None:
        for markup in filter(None, (self._markup, self._judge)):
            markup.clear(scope)

    def made(self, inputs: Inputs, key: CacheKey, context: int) -> list[Made]:
        """For a model that ranks by embeddings, the query's is first."""
        given, named, query = inputs.fields.instruction, self._model.prompts, inputs.query
        keep = inputs.fields.truncate_prompt_tokens
        room = PromptLimit(
            context, context - 1, context - 1 if keep == -1 else min(keep or 0, context - 1) or None
        )
        if query is None:
            lead = self._named(inputs.prompt_name) if given is None else given
            return [self._alone(lead, *each, key, room, None) for each in inputs.texts]
        if self._answers is None and not self._model.pools:
            message = "This model cannot rerank: no sentence-transformers files say how."
            raise RequestError(message, param="model", code="unsupported_model")
        if self._answers is None:
            lead = named.get("query", self._model.default_prompt) if given is None else given
            theirs, most = named.get("document", self._model.default_prompt), inputs.text_tokens
            documents = (self._alone(theirs, *each, key, room, most) for each in inputs.texts)
            return [self._alone(lead, "query", query, key, room, None), *documents]
        lead = given or (_JUDGED_FOR if self._judge else self._model.default_prompt)
        made = []
        for param, text in inputs.texts:
            assert isinstance(text, str)
            paired = partial(self._pair, lead, query, key, context, param)
            tokens = self._fitted(paired, text, room, inputs.text_tokens, param)
            made.append(Made(tokens, param, answers=self._answers))
        return made

    def _named(self, name: str | None) -> str:
        named = self._model.prompts
        if name is None or (name not in named and name in ("query", "document")):
            return self._model.default_prompt
        if name not in named:
            message = f"This model has no such prompt, but only: {', '.join(named) or 'none'}."
            raise RequestError(message, param="input_type")
        return named[name]

    def _alone(
        self,
        lead: str,
        param: str,
        text: str | list[int],
        key: CacheKey,
        room: PromptLimit,
        most: int | None,
    ) -> Made:
        if not isinstance(text, str):
            room.check(tokens := text[: room.keep], param)
            return Made(tokens, param)
        tokenizer = self._builder.need_tokenizer(param)

        def prompt(text: str) -> list[int] | None:
            if self._markup is not None:
                turns = [*[("system", lead)] * bool(lead), ("user", text)]
                return self._markup.tokens(turns, key, room.context, param)
            whole = (lead + text).lower() if self._model.lower_case else lead + text
            exceeds = tokenizer.surely_exceeds(whole, room.context)
            return None if exceeds else tokenizer.encode(whole, True)

        tokens, skipped = self._fitted(prompt, text, room, most, param), 0
        if lead and not (self._model.include_prompt or self._markup):
            own = prompt("") or [0]
            skipped = len(own) - (own[-1] in tokenizer.special)
        return Made(tokens, param, skipped)

    def _pair(
        self, lead: str, query: str, key: CacheKey, context: int, param: str, text: str
    ) -> list[int] | None:
        if markup := self._markup or self._judge:
            turns = [*[("system", lead)] * bool(lead), ("query", query), ("document", text)]
            return markup.tokens(turns, key, context, param)
        tokenizer = self._builder.need_tokenizer(param)
        if tokenizer.surely_exceeds(lead + query + text, context):
            return None
        return list(tokenizer.backend.encode(lead + query, text).ids)

    def _fitted(
        self,
        prompt: Callable[[str], list[int] | None],
        text: str,
        room: PromptLimit,
        most: int | None,
        param: str,
    ) -> list[int]:
        """Only the text is cut, since the model reads its answer off what follows that."""
        if most := min(filter(None, (most, room.keep)), default=None):
            cuts = self._builder.need_tokenizer(param).cuts(text, min(most, room.context), "right")
            kept = len(cuts) - 1
            tokens = prompt(text[: cuts[kept]])
            while room.keep and tokens and kept and len(tokens) > room.keep:
                kept = max(0, kept - (len(tokens) - room.keep))
                tokens = prompt(text[: cuts[kept]])
            if room.keep and tokens and len(tokens) > room.keep:
                message = f"'truncate_prompt_tokens' leaves no room for any of '{param}'."
                raise RequestError(message, param="truncate_prompt_tokens")
        else:
            tokens = prompt(text)
        if tokens is None:
            raise room.too_long(None, param)
        room.check(tokens, param)
        return tokens
