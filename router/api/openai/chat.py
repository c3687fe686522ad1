"""OpenAI's /v1/chat/completions."""

from collections import Counter
from collections.abc import Mapping
from typing import ClassVar

from msgspec import UNSET, Struct, UnsetType, to_builtins
from msgspec.json import encode

from kvmesh.cluster.errors import RequestError
from kvmesh.router.api.openai.chat_fields import ChatMessages, ConversationFields
from kvmesh.router.api.openai.common import (
    ChoiceFields,
    CompletionUsage,
    Envelope,
    OpenAIFields,
    OpenAIWriter,
)
from kvmesh.router.api.openai.logprobs import PromptLogprobs, TokenLogprob
from kvmesh.router.http.body import Hint
from kvmesh.router.pipeline.fields import Count, TopLogprobs
from kvmesh.router.pipeline.left_out import LeftOut
from kvmesh.router.pipeline.run import Progress, Run
from kvmesh.router.pipeline.spec import GenerationSpec, OutputLimit
from kvmesh.router.pipeline.writer import new_call_id
from kvmesh.router.text.reader import Kind

_TEXT_CHUNK = b'%b{"index":%d,"delta":{"content":%b},"logprobs":null,"finish_reason":null}]}\n\n'


class ChatRequest(OpenAIFields, ConversationFields):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **OpenAIFields.unsupported,
        "audio": (),
        "echo": (False,),
        "function_call": ("none",),
        "functions": ([],),
        "modalities": (["text"],),
        "web_search_options": (),
    }

    messages: ChatMessages
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    add_special_tokens: bool = False
    verbosity: Hint = None

    def spec(self) -> GenerationSpec:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("'top_logprobs' needs 'logprobs' to be true.", param="top_logprobs")
        param = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        left_out = LeftOut(self.hints())
        return GenerationSpec(
            self.conversation(self.messages, left_out),
            self,
            OutputLimit(getattr(self, param), param),
            left_out,
            self.constraint(),
            n=self.n,
            logprobs=self.top_logprobs if self.logprobs else None,
            prompt_logprobs=self.prompt_logprobs,
            score_from=self.logprob_start_len,
            add_special_tokens=self.add_special_tokens,
            prediction=self.predicted_text(),
        )


class FunctionCall(Struct):
    name: str
    arguments: str


class FunctionToolCall(Struct, tag="function"):
    id: str
    function: FunctionCall


class CustomCall(Struct):
    name: str
    input: str


class CustomToolCall(Struct, tag="custom"):
    id: str
    custom: CustomCall


class AssistantMessage(Struct, tag_field="role", tag="assistant"):
    content: str | None
    refusal: None = None
    # Clients are split between these two names.
    reasoning: str | UnsetType = UNSET
    reasoning_content: str | UnsetType = UNSET
    tool_calls: list[FunctionToolCall | CustomToolCall] | UnsetType = UNSET


class ChatLogprobs(Struct):
    content: list[TokenLogprob]


class ChatChoice(ChoiceFields, kw_only=True):
    message: AssistantMessage
    logprobs: ChatLogprobs | None = None


class ChunkChoice(ChoiceFields, kw_only=True):
    delta: Mapping[str, object]
    logprobs: ChatLogprobs | None = None


class ChatCompletion(Envelope, tag="chat.completion"):
    choices: list[ChatChoice]
    usage: CompletionUsage
    prompt_token_ids: list[int] | UnsetType = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET


class ChatChunk(Envelope, tag="chat.completion.chunk"):
    """What a stream's events hold. The writer puts them together from parts."""

    choices: list[ChunkChoice]
    usage: CompletionUsage | None = None
    prompt_token_ids: list[int] | UnsetType = UNSET


class ChatWriter(OpenAIWriter[ChatRequest]):
    id_prefix = "chatcmpl"
    chunk_object = "chat.completion.chunk"

    def __init__(self, run: Run, body: ChatRequest) -> None:
        super().__init__(run, body)
        self._calls: Counter[int] = Counter()  # begun, by choice
        self._in_custom_call: dict[int, bool] = {}  # by choice
        self._prompt_ids = run.plan.requests[0].prompt if self.with_prompt_ids else None

    def events(self, progress: Progress) -> bytes:
        index, pieces = progress.index, progress.pieces
        if self.text_only and not progress.first and not progress.ending:
            if not pieces:
                return b""
            if len(pieces) == 1 and pieces[0][0] is Kind.TEXT:
                return _TEXT_CHUNK % (self.head, index, encode(pieces[0][1]))

        # One chunk for each piece: many clients read only one thing from a delta.
        chunks = [ChunkChoice(index=index, delta=self._delta(index, *piece)) for piece in pieces]
        if not self.text_only:
            chunks = chunks or [ChunkChoice(index=index, delta={"content": ""})]
            chunks[0].logprobs = self._logprobs(progress)
            self.add_ids(chunks[0], progress)
        if progress.first:
            chunks.insert(0, ChunkChoice(index=index, delta={"role": "assistant", "content": ""}))
        if progress.ending:
            chunks.append(ChunkChoice(index=index, delta={}))
            self.add_ending(chunks[-1], progress.ending)
        beside = b""
        if self._prompt_ids:  # once, in the stream's first chunk
            beside, self._prompt_ids = b',"prompt_token_ids":' + encode(self._prompt_ids), None
        first = [self.chunk(chunk, beside) for chunk in chunks[:1]]
        return b"".join((*first, *map(self.chunk, chunks[1:])))

    def _delta(self, index: int, kind: Kind, text: str) -> Mapping[str, object]:
        if kind is Kind.TEXT:
            return {"content": text}
        if kind is Kind.REASONING:
            return {"reasoning": text, "reasoning_content": text}
        call: dict[str, object]
        if kind is Kind.CALL:
            self._calls[index] += 1
            custom = self._in_custom_call[index] = self._is_custom(text)
            call = to_builtins(_call(text, custom, ""))
        elif self._in_custom_call[index]:
            call = {"custom": {"input": text}}
        else:
            call = {"function": {"arguments": text}}
        return {"tool_calls": [{"index": self._calls[index] - 1, **call}]}

    def _is_custom(self, name: str) -> bool:
        tool = self.run.plan.rules.tool(name)
        return tool is not None and tool.kind == "custom"

    def whole(self, choices: list[Progress]) -> ChatCompletion:
        written = []
        for progress in choices:
            choice = ChatChoice(index=progress.index, message=self._message(progress))
            choice.logprobs = self._logprobs(progress)
            self.add_ids(choice, progress)
            self.add_ending(choice, progress.ending)
            written.append(choice)
        return ChatCompletion(
            *self.envelope(),
            written,
            self.usage(),
            self._prompt_ids or UNSET,
            self.prompt_logprobs(0),
        )

    def _logprobs(self, progress: Progress) -> ChatLogprobs | None:
        if not self.with_scores:
            return None
        return ChatLogprobs(self.namer.listed(progress.tokens, progress.scores))

    def _message(self, progress: Progress) -> AssistantMessage:
        texts = dict.fromkeys((Kind.TEXT, Kind.REASONING), "")
        written: list[tuple[str, list[str]]] = []  # each call's name, and the rest of it
        for kind, text in progress.pieces:
            if kind is Kind.CALL:
                written.append((text, []))
            elif kind is Kind.ARGUMENTS:
                written[-1][1].append(text)
            else:
                texts[kind] += text
        calls = [_call(name, self._is_custom(name), "".join(rest)) for name, rest in written]
        return AssistantMessage(
            texts[Kind.TEXT] or (None if calls else ""),
            reasoning=texts[Kind.REASONING] or UNSET,
            reasoning_content=texts[Kind.REASONING] or UNSET,
            tool_calls=calls or UNSET,
        )


def _call(name: str, custom: bool, rest: str) -> FunctionToolCall | CustomToolCall:
    if custom:
        return CustomToolCall(new_call_id("call"), CustomCall(name, rest))
    return FunctionToolCall(new_call_id("call"), FunctionCall(name, rest))
