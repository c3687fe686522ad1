"""OpenAI's /v1/chat/completions."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import ClassVar

from msgspec import UNSET, Struct, UnsetType
from msgspec.json import encode
from starlette.requests import Request
from starlette.responses import Response

from cluster.errors import RequestError
from router.api.body import read_body
from router.api.chat_fields import ChatMessages, ConversationFields
from router.api.exchange import Exchange, Service, new_call_id
from router.api.fields import Count, TopLogprobs
from router.api.job import Job, OutputLimit
from router.api.logprobs import TokenLogprob
from router.api.openai import ChoiceFields, CompletionUsage, Envelope, OpenAIFields, OpenAIWriter
from router.api.run import Progress, Run
from router.text.reader import Kind

_TEXT_CHUNK = b'%b{"index":%d,"delta":{"content":%b},"logprobs":null,"finish_reason":null}]}\n\n'


class ChatRequest(OpenAIFields, ConversationFields):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **OpenAIFields.unsupported,
        "audio": (),
        "echo": (False,),
        "function_call": ("none",),
        "functions": ([],),
        "modalities": (["text"],),
        "prediction": (),
        "verbosity": ("medium",),
        "web_search_options": (),
    }

    messages: ChatMessages
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    add_special_tokens: bool = False

    def job(self) -> Job:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("'top_logprobs' needs 'logprobs' to be true.", param="top_logprobs")
        param = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        return Job(
            self.conversation(self.messages),
            self,
            OutputLimit(getattr(self, param), param, must_fit=True),
            n=self.n,
            logprobs=self.top_logprobs if self.logprobs else None,
            add_special_tokens=self.add_special_tokens,
            constraint=self.constraint(),
        )


class FunctionCall(Struct):
    name: str
    arguments: str


class FunctionToolCall(Struct, tag="function"):
    id: str
    function: FunctionCall


class AssistantMessage(Struct, tag_field="role", tag="assistant"):
    content: str | None
    refusal: None = None
    # Clients are split between these two names.
    reasoning: str | UnsetType = UNSET
    reasoning_content: str | UnsetType = UNSET
    tool_calls: list[FunctionToolCall] | UnsetType = UNSET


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


class ChatWriter(OpenAIWriter):
    id_prefix = "chatcmpl"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatRequest, run: Run, model_name: str) -> None:
        super().__init__(body, run, model_name)
        self._calls: Counter[int] = Counter()  # begun, by choice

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
        return b"".join(map(self.chunk, chunks))

    def _delta(self, index: int, kind: Kind, text: str) -> Mapping[str, object]:
        if kind is Kind.TEXT:
            return {"content": text}
        if kind is Kind.REASONING:
            return {"reasoning": text, "reasoning_content": text}
        call: dict[str, object] = {"function": {"arguments": text}}
        if kind is Kind.CALL:
            self._calls[index] += 1
            call = {
                "id": new_call_id("call"),
                "type": "function",
                "function": FunctionCall(text, ""),
            }
        return {"tool_calls": [{"index": self._calls[index] - 1, **call}]}

    def whole(self, choices: list[Progress]) -> ChatCompletion:
        written = []
        for progress in choices:
            choice = ChatChoice(index=progress.index, message=_message(progress))
            choice.logprobs = self._logprobs(progress)
            self.add_ids(choice, progress)
            self.add_ending(choice, progress.ending)
            written.append(choice)
        return ChatCompletion(self.id, self.created, self.model_name, written, self.usage())

    def _logprobs(self, progress: Progress) -> ChatLogprobs | None:
        if not self.with_scores:
            return None
        return ChatLogprobs(self.speller.listed(progress.tokens, progress.scores))


def _message(progress: Progress) -> AssistantMessage:
    content = reasoning = ""
    calls: list[FunctionToolCall] = []
    for kind, text in progress.pieces:
        if kind is Kind.TEXT:
            content += text
        elif kind is Kind.REASONING:
            reasoning += text
        elif kind is Kind.CALL:
            calls.append(FunctionToolCall(new_call_id("call"), FunctionCall(text, "")))
        else:
            calls[-1].function.arguments += text
    return AssistantMessage(
        content if content or not calls else None,
        reasoning=reasoning or UNSET,
        reasoning_content=reasoning or UNSET,
        tool_calls=calls or UNSET,
    )


async def create_chat_completion(service: Service, request: Request) -> Response:
    body = await read_body(request, ChatRequest)
    return Exchange(service, request, body.job, partial(ChatWriter, body))
