"""OpenAI's /v1/responses. One writer builds the output items, and tells each step as an event."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from cluster.errors import RequestError
from router.api.body import read_body
from router.api.errors import openai_error
from router.api.exchange import Exchange, Service, Writer, event, new_call_id
from router.api.logprobs import Speller, TokenLogprob
from router.api.responses_fields import ResponsesRequest
from router.api.run import Progress, Run
from router.text.conversation import JsonObject
from router.text.reader import Kind

Status = Literal["in_progress", "completed", "incomplete"]

_ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning"}
_ECHOED |= {"text", "tool_choice", "tools"}


class OutputText(Struct, tag="output_text"):
    text: str
    logprobs: list[TokenLogprob]
    annotations: tuple[()] = ()


class ReasoningText(Struct, tag="reasoning_text"):
    text: str


class MessageItem(Struct, tag="message"):
    id: str
    status: Status
    content: list[OutputText]
    role: Literal["assistant"] = "assistant"


class ReasoningItem(Struct, tag="reasoning"):
    id: str
    status: Status
    content: list[ReasoningText]
    summary: tuple[()] = ()


class FunctionCallItem(Struct, tag="function_call"):
    id: str
    status: Status
    call_id: str
    name: str
    arguments: str


Item = MessageItem | ReasoningItem | FunctionCallItem


class InputTokensDetails(Struct):
    cached_tokens: int
    cache_write_tokens: int = 0


class OutputTokensDetails(Struct):
    reasoning_tokens: int


class ResponseUsage(Struct):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens_details: OutputTokensDetails


class IncompleteDetails(Struct):
    reason: Literal["max_output_tokens"] = "max_output_tokens"


class ResponseError(Struct):
    code: str
    message: str


class ResponseObject(Struct, tag_field="object", tag="response", kw_only=True):
    id: str
    created_at: int
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed"] = "in_progress"
    output: list[Item] = []
    usage: ResponseUsage | None = None
    error: ResponseError | None = None
    incomplete_details: IncompleteDetails | None = None
    store: bool = False
    # The rest repeats the request.
    temperature: float
    top_p: float
    instructions: str | None = None
    max_output_tokens: int | None = None
    metadata: JsonObject
    parallel_tool_calls: bool
    reasoning: JsonObject
    text: JsonObject
    tool_choice: str | JsonObject
    tools: list[JsonObject]


@dataclass
class _Open:
    """The item that is being written."""

    item: Item
    takes: Kind
    stem: str  # of its delta and done events' names
    place: JsonObject  # the fields by which those events point to it
    text: list[str] = field(default_factory=list)


class ResponseWriter(Writer):
    def __init__(self, body: ResponsesRequest, run: Run, model_name: str) -> None:
        super().__init__(run, model_name)
        sampling = run.plan.requests[0].sampling
        self._response = ResponseObject(
            id=f"resp_{self.request_id}",
            created_at=self.created,
            model=model_name,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            **body.model_dump(include=_ECHOED, by_alias=True, exclude_none=True),
        )
        self._speller = Speller(run.tokenizer)
        self._streamed = body.stream
        self._events: list[bytes] = []
        self._sequence = 0
        self._open: _Open | None = None
        self._logprobs: list[TokenLogprob] = []  # of the open item, or of the next one
        self._logprobs_sent = 0
        self._tell("response.created", response=self._response)
        self._tell("response.in_progress", response=self._response)

    def events(self, progress: Progress) -> bytes:
        if progress.scores:
            self._logprobs += self._speller.listed(progress.tokens, progress.scores)
        for kind, text in progress.pieces:
            if self._open is None or kind is not self._open.takes:
                self._end_item("completed")
                self._open = self._begin_item(kind, text)
            if kind is not Kind.CALL:
                self._add(self._open, text)
        if progress.ending:
            self._open = self._open or self._begin_item(Kind.TEXT, "")
            status: Status = "incomplete" if progress.ending.at_limit else "completed"
            self._end_item(status)
            self._response.status = status
        return self._told()

    def closing(self) -> bytes:
        response, used = self._response, self.run.usage()
        if response.status == "incomplete":
            response.incomplete_details = IncompleteDetails()
        response.usage = ResponseUsage(
            used.prompt,
            used.output,
            used.prompt + used.output,
            InputTokensDetails(used.cached),
            OutputTokensDetails(used.reasoning),
        )
        self._tell(f"response.{response.status}", response=response)
        return self._told()

    def failure(self, error: RequestError) -> bytes:
        self._end_item("incomplete")
        self._response.status = "failed"
        self._response.error = ResponseError("server_error", error.message)
        self._tell("response.failed", response=self._response)
        # The SDK raises only on an event that holds an `error` object.
        detail = openai_error(error).error
        self._tell("error", code=detail.code, message=detail.message, param=None, error=detail)
        return self._told()

    def whole(self, choices: list[Progress]) -> ResponseObject:
        self.events(choices[0])
        self.closing()
        return self._response

    def _begin_item(self, kind: Kind, name: str) -> _Open:
        index = len(self._response.output)
        suffix = f"{self.request_id}_{index}"
        item: Item
        if kind is Kind.CALL:
            item = FunctionCallItem(f"fc_{suffix}", "in_progress", new_call_id("call"), name, "")
            kind, stem = Kind.ARGUMENTS, "response.function_call_arguments"
        elif kind is Kind.REASONING:
            item, stem = ReasoningItem(f"rs_{suffix}", "in_progress", []), "response.reasoning_text"
        else:
            item, stem = MessageItem(f"msg_{suffix}", "in_progress", []), "response.output_text"
        self._response.output.append(item)
        self._tell("response.output_item.added", output_index=index, item=item)
        place: JsonObject = {"item_id": item.id, "output_index": index}
        if kind is not Kind.ARGUMENTS:
            place["content_index"] = 0
            part = OutputText("", []) if kind is Kind.TEXT else ReasoningText("")
            self._tell("response.content_part.added", **place, part=part)
        return _Open(item, kind, stem, place)

    def _add(self, current: _Open, text: str) -> None:
        current.text.append(text)
        scores = {}
        if current.takes is Kind.TEXT:
            scores["logprobs"] = self._logprobs[self._logprobs_sent :]
            self._logprobs_sent = len(self._logprobs)
        self._tell(f"{current.stem}.delta", **current.place, delta=text, **scores)

    def _end_item(self, status: Status) -> None:
        if (current := self._open) is None:
            return
        item, text, done = current.item, "".join(current.text), f"{current.stem}.done"
        item.status = status
        if isinstance(item, FunctionCallItem):
            item.arguments = text
            self._tell(done, **current.place, name=item.name, arguments=text)
        else:
            if isinstance(item, MessageItem):
                item.content.append(OutputText(text, self._logprobs))
                self._tell(done, **current.place, text=text, logprobs=self._logprobs)
                self._logprobs, self._logprobs_sent = [], 0
            else:
                item.content.append(ReasoningText(text))
                self._tell(done, **current.place, text=text)
            self._tell("response.content_part.done", **current.place, part=item.content[0])
        self._tell(
            "response.output_item.done", output_index=current.place["output_index"], item=item
        )
        self._open = None

    def _tell(self, kind: str, /, **fields: Any) -> None:
        if self._streamed:
            content = {"type": kind, "sequence_number": self._sequence, **fields}
            self._events.append(event(content, kind))
            self._sequence += 1

    def _told(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)


async def create_response(service: Service, request: Request) -> Response:
    body = await read_body(request, ResponsesRequest)
    return Exchange(service, request, body.job, partial(ResponseWriter, body))
