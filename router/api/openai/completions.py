"""OpenAI's /v1/completions: text or token ids in, with echo and the prompt's scores on request."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Annotated, ClassVar, NamedTuple

from msgspec import UNSET, Struct, UnsetType
from msgspec.json import encode

from kvmesh.cluster.errors import RequestError
from kvmesh.cluster.protocol.request import TokenScore
from kvmesh.router.api.openai.common import (
    ChoiceFields,
    CompletionUsage,
    Envelope,
    OpenAIFields,
    OpenAIWriter,
)
from kvmesh.router.api.openai.logprobs import PromptLogprobs, finite
from kvmesh.router.http import limits
from kvmesh.router.http.body import items
from kvmesh.router.pipeline.fields import TokenIds, TopLogprobs
from kvmesh.router.pipeline.left_out import LeftOut
from kvmesh.router.pipeline.run import Progress, Run
from kvmesh.router.pipeline.spec import GenerationSpec, OutputLimit, Prompts
from kvmesh.router.text.detokenizer import Detokenizer

_DEFAULT_MAX_TOKENS = 16
_TEXT_CHUNK = b'%b{"index":%d,"text":%b,"logprobs":null,"finish_reason":null}]}\n\n'


class CompletionRequest(OpenAIFields):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **OpenAIFields.unsupported,
        "suffix": ("",),
    }

    prompt: (
        str
        | TokenIds
        | Annotated[list[str], items(limits.PROMPTS)]
        | Annotated[list[TokenIds], items(limits.PROMPTS)]
    )
    echo: bool = False
    logprobs: TopLogprobs | None = None
    add_special_tokens: bool = True

    def prompts(self) -> Prompts:
        match self.prompt:
            case [str() | list(), *_]:
                return self.prompt  # type: ignore[return-value]  # mypy cannot narrow by an item
            case _:
                return [self.prompt]  # type: ignore[list-item]

    def spec(self) -> GenerationSpec:
        prompts = self.prompts()
        if len(prompts) * self.n > limits.CHOICES:
            message = f"'n' times the number of prompts is over the limit of {limits.CHOICES}."
            raise RequestError(message, param="n")
        given = self.max_tokens is not None
        tokens = self.max_tokens if given else max(_DEFAULT_MAX_TOKENS, self.min_tokens)
        return GenerationSpec(
            prompts,
            self,
            OutputLimit(tokens, "max_tokens", must_fit=given),
            LeftOut(self.hints()),
            self.constraint(),
            n=self.n,
            logprobs=self.logprobs,
            logprobs_param="logprobs",
            echo=self.echo,
            prompt_logprobs=self.prompt_logprobs,
            score_from=self.logprob_start_len,
            add_special_tokens=self.add_special_tokens,
            prediction=self.predicted_text(),
        )


class CompletionLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]

    def followed_by(self, other: "CompletionLogprobs") -> "CompletionLogprobs":
        return CompletionLogprobs(
            self.tokens + other.tokens,
            self.token_logprobs + other.token_logprobs,
            self.top_logprobs + other.top_logprobs,
            self.text_offset + other.text_offset,
        )


class CompletionChoice(ChoiceFields, kw_only=True):
    text: str
    logprobs: CompletionLogprobs | None = None
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET


class Completion(Envelope, tag="text_completion"):
    choices: list[CompletionChoice]
    usage: CompletionUsage


class CompletionChunk(Envelope, tag="text_completion"):
    """What a stream's events hold. The writer puts them together from parts."""

    choices: list[CompletionChoice]
    usage: CompletionUsage | None = None


class _Echo(NamedTuple):
    """What stands before the output of each of a prompt's choices."""

    text: str
    logprobs: CompletionLogprobs | None


class CompletionWriter(OpenAIWriter[CompletionRequest]):
    id_prefix = "cmpl"
    chunk_object = "text_completion"

    def __init__(self, run: Run, body: CompletionRequest) -> None:
        super().__init__(run, body)
        self._echoes: dict[int, _Echo] = {}  # by prompt, since its choices share it

    def events(self, progress: Progress) -> bytes:
        if not self.text_only or progress.first or progress.ending:
            return self.chunk(self._choice(progress))
        if not progress.pieces:
            return b""
        return _TEXT_CHUNK % (self.head, progress.index, encode(progress.pieces[0][1]))

    def whole(self, choices: list[Progress]) -> Completion:
        written = [self._choice(choice) for choice in choices]
        scores = [self.prompt_logprobs(place) for place in range(len(self.run.prompts))]
        for choice in written:
            choice.prompt_logprobs = scores[choice.index // self.n]
        return Completion(*self.envelope(), written, self.usage())

    def _choice(self, progress: Progress) -> CompletionChoice:
        text = "".join(piece for _, piece in progress.pieces)
        echo = self._echo(progress.index // self.n) if self.asked.echo else _Echo("", None)
        choice = CompletionChoice(
            index=progress.index, text=echo.text + text if progress.first else text
        )
        if self.with_scores:
            offsets = [len(echo.text) + offset for offset in progress.offsets]
            choice.logprobs = self._logprobs(progress.tokens, progress.scores, offsets)
            if echo.logprobs and progress.first:
                choice.logprobs = echo.logprobs.followed_by(choice.logprobs)
        self.add_ids(choice, progress)
        self.add_ending(choice, progress.ending)
        return choice

    def _logprobs(
        self, tokens: list[int], scores: Sequence[TokenScore | None], offsets: list[int]
    ) -> CompletionLogprobs:
        scored = zip(tokens, scores, strict=True)
        return CompletionLogprobs(
            [self.namer.name(token) for token in tokens],
            [finite(score.logprob) if score else None for score in scores],
            [
                self.namer.by_name(token, score, self.asked.logprobs) if score else None
                for token, score in scored
            ],
            offsets,
        )

    def _echo(self, place: int) -> _Echo:
        if place not in self._echoes:
            prompt, (text, starts) = self.run.prompts[place], self._spell(place)
            logprobs = None
            if self.with_scores:
                logprobs = self._logprobs(prompt.request.prompt, prompt.each_score(), starts)
            self._echoes[place] = _Echo(text, logprobs)
        return self._echoes[place]

    def _spell(self, place: int) -> tuple[str, list[int]]:
        """A prompt's text, and where each of its tokens starts in it."""
        tokenizer, tokens = self.run.tokenizer, self.run.prompts[place].request.prompt
        if tokenizer is None:
            return "", [0] * len(tokens)
        given = self.asked.prompts()[place]
        text = given if isinstance(given, str) and not self.asked.truncate_prompt_tokens else None
        if text is not None and not self.with_scores:
            return text, []
        # The client's text lacks the special tokens that the tokenizer has put around it.
        ends = tokenizer.special & {tokens[0], tokens[-1]} if text is not None else frozenset()
        added = frozenset(t for t in ends if tokenizer.token_bytes(t).decode() not in (text or ""))
        detokenizer = Detokenizer(tokenizer, added, starts_text=True)
        pieces = [detokenizer.feed(token) for token in tokens]
        starts = [0, *accumulate(map(len, pieces[:-1]))]
        if text is None:
            return "".join(pieces) + detokenizer.flush(), starts
        return text, [min(start, len(text)) for start in starts]
