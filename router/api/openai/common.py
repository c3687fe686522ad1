"""What OpenAI's completions and chat completions share: fields, usage and the stream's frame."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, TypeVar

import msgspec
from msgspec import UNSET, Struct, UnsetType
from pydantic import Field

from kvmesh.cluster.errors import RequestError
from kvmesh.router.api.openai.logprobs import PromptLogprobs, TokenNamer
from kvmesh.router.http import limits
from kvmesh.router.http.body import Body, items
from kvmesh.router.http.errors import openai_error
from kvmesh.router.pipeline.constraints import Constraint, json_constraint
from kvmesh.router.pipeline.fields import Count, GenerationFields, TopLogprobs
from kvmesh.router.pipeline.run import Ending, Progress, Run
from kvmesh.router.pipeline.writer import Writer, event
from kvmesh.router.text.conversation import JsonObject

FinishReason = Literal["stop", "length", "tool_calls"]

_DONE = b"data: [DONE]\n\n"


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = Field(default=False, description="Usage in every chunk.")


class NamedSchema(Body):
    schema_: JsonObject | None = Field(None, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class PredictedText(Body):
    type: Literal["text"] = "text"
    text: str


class Prediction(Body):
    """Text that much of the reply is expected to repeat. It changes the speed, and no token."""

    type: Literal["content"] = "content"
    content: str | Annotated[list[PredictedText], items(limits.MESSAGES)]


class OpenAIFields(GenerationFields):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        name: each
        for name, each in GenerationFields.unsupported.items()
        if name != "prompt_logprobs"
    }

    n: int = Field(1, ge=1, le=limits.CHOICES_PER_PROMPT)
    max_tokens: Count | None = None
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    prediction: Prediction | None = None
    prompt_logprobs: TopLogprobs | None = None
    logprob_start_len: int | None = Field(
        None, ge=-1, description="The prompt's first token to score."
    )
    return_token_ids: bool = False
    return_prompt_token_ids: bool = False
    return_tokens_as_token_ids: bool = Field(False, description="In logprobs, as token_id:N.")

    def predicted_text(self) -> str:
        content = self.prediction.content if self.prediction else ""
        return content if isinstance(content, str) else "".join(part.text for part in content)

    def constraint(self) -> Constraint | None:
        if (wanted := self.response_format) is None:
            return self.sole_constraint(None)
        schema = wanted.json_schema.schema_ if wanted.json_schema else None
        return self.sole_constraint(json_constraint(wanted.type, schema, "response_format"))


class PromptTokensDetails(Struct):
    cached_tokens: int


class CompletionTokensDetails(Struct):
    reasoning_tokens: int
    accepted_prediction_tokens: int  # these two count drafts from every source
    rejected_prediction_tokens: int


class CompletionUsage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails


class ChoiceFields(Struct, kw_only=True):
    index: int
    finish_reason: FinishReason | None = None
    stop_reason: str | UnsetType = UNSET  # the stop string that was found
    token_ids: list[int] | UnsetType = UNSET
    prompt_token_ids: list[int] | UnsetType = UNSET


class Envelope(Struct, tag_field="object"):
    id: str
    created: int
    model: str
    system_fingerprint: str  # the version of the model


Fields = TypeVar("Fields", bound=OpenAIFields)


class OpenAIWriter(Writer[Fields]):
    id_prefix: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, run: Run, fields: Fields) -> None:
        super().__init__(run, fields)
        self.id = f"{self.id_prefix}-{self.request_id}"
        self.namer = TokenNamer(run.tokenizer, fields.return_tokens_as_token_ids)
        self.n = fields.n
        self.with_ids = fields.return_token_ids or run.tokenizer is None
        self.with_prompt_ids = self.with_ids or fields.return_prompt_token_ids
        self.with_scores = run.plan.requests[0].sampling.logprobs is not None
        options = fields.stream_options
        self._final_usage = options.include_usage
        self._running_usage = options.include_usage and options.continuous_usage_stats
        # Whether a chunk in mid-stream is nothing but text, so that a template can write it.
        self.text_only = not (self.with_prompt_ids or self.with_scores or self._running_usage)
        envelope = msgspec.json.encode(
            {
                "id": self.id,
                "object": self.chunk_object,
                "created": self.created,
                "model": self.model_name,
                "system_fingerprint": run.system_fingerprint,
            }
        )
        self.head = b'data: %b,"choices":[' % envelope[:-1]

    def envelope(self) -> tuple[str, int, str, str]:
        return self.id, self.created, self.model_name, self.run.system_fingerprint

    def chunk(self, choice: ChoiceFields, beside: bytes = b"") -> bytes:
        """`beside` is more members for the chunk's JSON object, each after a comma."""
        if self._running_usage:
            beside += b',"usage":' + msgspec.json.encode(self.usage())
        return b"%b%b]%b}\n\n" % (self.head, msgspec.json.encode(choice), beside)

    def add_ids(self, choice: ChoiceFields, progress: Progress) -> None:
        if self.with_ids:
            choice.token_ids = progress.tokens
        if self.with_prompt_ids and progress.first:
            choice.prompt_token_ids = self.run.prompts[progress.index // self.n].request.prompt

    def prompt_logprobs(self, place: int) -> PromptLogprobs | UnsetType:
        if (top := self.asked.prompt_logprobs) is None:
            return UNSET
        prompt = self.run.prompts[place]
        scored = zip(prompt.request.prompt, prompt.each_score(), strict=True)
        return [self.namer.by_id(token, score, top) if score else None for token, score in scored]

    def add_ending(self, choice: ChoiceFields, ending: Ending | None) -> None:
        if ending:
            choice.finish_reason = ending.reason
            choice.stop_reason = ending.stop_string or UNSET

    def usage(self) -> CompletionUsage:
        used = self.run.usage
        return CompletionUsage(
            used.prompt,
            used.output,
            used.prompt + used.output,
            PromptTokensDetails(used.cached),
            CompletionTokensDetails(used.reasoning, used.accepted_drafts, used.rejected_drafts),
        )

    def closing(self) -> bytes:
        if not self._final_usage:
            return _DONE
        return b'%b],"usage":%b}\n\n%b' % (self.head, msgspec.json.encode(self.usage()), _DONE)

    @staticmethod
    def refusal(error: RequestError) -> bytes:
        return event(openai_error(error)) + _DONE
