"""Sends a trace's requests to a server as streams, and times what comes back."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import httpx
import msgspec
from httpx_sse import EventSource
from msgspec import Struct

from kvmesh.bench.workloads import conversations, prompt_text
from kvmesh.client.connection import ServerClient
from kvmesh.client.errors import ServerError
from kvmesh.simulate.trace import Trace, TraceRequest

Endpoint = Literal["completions", "chat"]

_REFUSALS = (429, 503)
_ERROR_CHARACTERS = 200


class _Details(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: _Details | None = None


class _Delta(Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(Struct):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None

    @property
    def has_output(self) -> bool:
        delta = self.delta or _Delta()
        return bool(self.text or delta.content or delta.reasoning or delta.reasoning_content)


class _Error(Struct):
    message: str = ""


class _Event(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: _Error | str | None = None


class _Model(Struct):
    id: str
    parent: str | None = None  # an adapter's model


class _Models(Struct):
    data: list[_Model]


@dataclass
class Measurement:
    """What happened to one request. Times are seconds since the run began."""

    sent: float
    ended: float = 0.0
    chunks: list[float] = field(default_factory=list)  # when each piece of output came
    prompt_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int | None = None  # None if the server does not say
    group: str | None = None
    model: str = ""
    error: str | None = None
    refused: bool = False  # for load; there is an `error` too


@dataclass(frozen=True)
class Target:
    connection: ServerClient
    models: Sequence[str]  # conversations take them in turn
    endpoint: Endpoint = "completions"
    timeout: float = 600.0  # for one request, in all


def first_model(connection: ServerClient) -> str:
    if not (models := _listed(connection)):
        raise ServerError(f"{connection.url} lists no model; name one with --model")
    return models[0].id


def adapters_of(connection: ServerClient, models: Sequence[str]) -> list[str]:
    if not (names := [each.id for each in _listed(connection) if each.parent in models]):
        raise ServerError(f"{connection.url} lists no adapter of {' or '.join(models)}")
    return names


def _listed(connection: ServerClient) -> list[_Model]:
    try:
        return msgspec.convert(connection.get("/v1/models"), _Models).data
    except msgspec.ValidationError:
        return []


async def drive(
    target: Target,
    trace: Trace,
    seed: int,
    concurrency: int | None,
    done: Callable[[Measurement], None] = lambda sample: None,
) -> list[Measurement]:
    """Send each request when it is due, or once fewer than `concurrency` are under way."""
    room = asyncio.Semaphore(concurrency or len(trace.requests))
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=None)
    client = httpx.AsyncClient(headers=target.connection.headers, timeout=None, limits=limits)
    start = time.perf_counter()

    def clock() -> float:
        return time.perf_counter() - start

    async def send(request: TraceRequest, model: str) -> Measurement:
        text = prompt_text(request, trace.block_size, seed)
        body = _body(target, model, text, request.output_length)
        sample = Measurement(clock(), prompt_tokens=request.input_length, model=model)
        try:
            async with asyncio.timeout(target.timeout):
                await _stream(client, target, body, sample, clock)
        except TimeoutError:
            sample.error = f"no complete answer in {target.timeout:g} s"
        except (httpx.HTTPError, httpx.InvalidURL, msgspec.DecodeError) as error:
            sample.error = f"{type(error).__name__}: {error}"
        sample.ended = clock()
        room.release()
        done(sample)
        return sample

    tasks = []
    async with client, asyncio.TaskGroup() as running:
        for request, number in zip(trace.requests, conversations(trace), strict=True):
            await asyncio.sleep(request.arrival - clock())
            await room.acquire()
            tasks.append(
                running.create_task(send(request, target.models[number % len(target.models)]))
            )
    return [task.result() for task in tasks]


def _body(target: Target, model: str, text: str, max_tokens: int) -> dict[str, object]:
    chat = {"messages": [{"role": "user", "content": text}]}
    return {
        "model": model,
        **(chat if target.endpoint == "chat" else {"prompt": text}),
        "max_tokens": max_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


async def _stream(
    client: httpx.AsyncClient,
    target: Target,
    body: dict[str, object],
    sample: Measurement,
    clock: Callable[[], float],
) -> None:
    path = "/v1/chat/completions" if target.endpoint == "chat" else "/v1/completions"
    async with client.stream("POST", target.connection.url + path, json=body) as response:
        if not response.is_success:
            sample.refused = response.status_code in _REFUSALS
            sample.error = f"{response.status_code}: {_reason(await response.aread())}"
            return
        sample.group = response.headers.get("x-kvmesh-group")
        finished, usage = False, None
        async for event in _events(response):
            if event.error is not None:
                sample.error = _message(event.error)
                return
            for choice in event.choices or ():
                finished |= choice.finish_reason is not None
                if choice.has_output or (finished and not sample.chunks):
                    sample.chunks.append(clock())
            usage = event.usage or usage
    if not finished:
        sample.error = "the stream ended without a finish reason"
    sample.output_tokens = len(sample.chunks)
    if usage:
        sample.prompt_tokens, sample.output_tokens = usage.prompt_tokens, usage.completion_tokens
        sample.cached_tokens = (usage.prompt_tokens_details or _Details()).cached_tokens


async def _events(response: httpx.Response) -> AsyncIterator[_Event]:
    async for sent in EventSource(response).aiter_sse():
        if sent.data.strip() not in ("", "[DONE]"):
            yield msgspec.json.decode(sent.data, type=_Event)


def _reason(body: bytes) -> str:
    try:
        error = msgspec.json.decode(body, type=_Event).error
    except (msgspec.DecodeError, UnicodeDecodeError):
        error = None
    return _message(error or body.decode(errors="replace"))


def _message(error: _Error | str) -> str:
    """One short line of printable text, whatever the server sent."""
    text = " ".join((error if isinstance(error, str) else error.message).split())
    return "".join(filter(str.isprintable, text[:_ERROR_CHARACTERS])) or "no reason given"
