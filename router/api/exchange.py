"""The life of one generating HTTP request, in any dialect: plan it, run it, write the reply.

A client that hangs up cancels all of that at once, wherever it has got to.
"""

import asyncio
import logging
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from time import time

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from cluster.errors import RequestError
from router.api import limits
from router.api.body import off_loop_if
from router.api.errors import CLIENT_LEFT, internal_error
from router.api.job import Job, Plan, Planner
from router.api.prompts import Prompter
from router.api.run import Progress, Run
from router.backend import Backend, ModelLimits

log = logging.getLogger(__name__)

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


@dataclass(frozen=True)
class Service:
    """What every route works with."""

    model_name: str
    prompter: Prompter
    planner: Planner
    backend: Backend
    started: int  # Unix time
    # Apart from the loop's own threads, so that slow grammars hold up no long prompt.
    grammar_threads: Executor = field(default_factory=lambda: ThreadPoolExecutor(32, "plan"))

    def check_model(self, name: str | None) -> None:
        if name and name != self.model_name:
            raise RequestError(
                f"The model '{name[:200]}' does not exist. This server has '{self.model_name}'.",
                param="model",
                status=404,
                code="model_not_found",
            )


class Writer(ABC):
    """Writes one reply in one dialect: as server-sent events, or whole."""

    def __init__(self, run: Run, model_name: str) -> None:
        self.run = run
        self.model_name = model_name
        self.request_id = run.plan.requests[0].request_id
        self.created = int(time())

    @abstractmethod
    def events(self, progress: Progress) -> bytes: ...

    @abstractmethod
    def closing(self) -> bytes:
        """The events that follow the last choice's end."""

    @abstractmethod
    def failure(self, error: RequestError) -> bytes:
        """The events that end a stream in place of `closing`."""

    @abstractmethod
    def whole(self, choices: list[Progress]) -> object: ...


def event(content: object, name: str | None = None) -> bytes:
    data = msgspec.json.encode(content)
    if name is None:
        return b"data: %b\n\n" % data
    return b"event: %b\ndata: %b\n\n" % (name.encode(), data)


def new_call_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


class Exchange(Response):
    """A response that is made as it is sent. Until it starts, errors go to the app's handlers."""

    def __init__(
        self,
        service: Service,
        request: Request,
        translate: Callable[[], Job],
        writer: Callable[[Run, str], Writer],
    ) -> None:
        super().__init__()
        self._service = service
        self._translate = translate
        self._new_writer = writer
        self._large: bool = request.state.large
        self._request_id = getattr(request.state, "request_id", None) or secrets.token_hex(16)
        self._started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A timeout with no deadline is asyncio's cancel scope: the watcher makes it expire.
        hang_up = asyncio.timeout(None)
        watcher = asyncio.create_task(_watch(receive, hang_up))
        try:
            async with hang_up:
                try:
                    last = await self._serve(send)
                finally:
                    watcher.cancel()
        except TimeoutError:
            if not hang_up.expired():
                raise
            last = b""
        if not self._started:
            await send({"type": "http.response.start", "status": CLIENT_LEFT, "headers": []})
        await send({"type": "http.response.body", "body": last})

    async def _serve(self, send: Send) -> bytes:
        """Sends the reply but for its last bytes, which it returns once the run is closed."""
        service = self._service
        job = await off_loop_if(self._large, self._translate)
        service.check_model(job.fields.model)
        run = Run(await self._plan(job, await service.backend.limits()), service.prompter.tokenizer)
        try:
            await run.start(service.backend)
            writer = self._new_writer(run, service.model_name)
            if job.fields.stream:
                await self._start(send, run, _STREAM_HEADERS)
                return await self._stream(send, job, run, writer)
            choices = await run.whole()
            scores = sum(len(choice.scores) for choice in choices)
            large = job.echo or scores > limits.INLINE_SCORES
            body = await off_loop_if(large, lambda: msgspec.json.encode(writer.whole(choices)))
            headers = [
                (b"content-type", b"application/json"),
                (b"content-length", b"%d" % len(body)),
            ]
            await self._start(send, run, headers)
            return body
        finally:
            run.close()

    async def _plan(self, job: Job, model: ModelLimits) -> Plan:
        planner = self._service.planner
        work = partial(planner.plan, job, model, self._request_id)
        if planner.may_compile(job):
            return await asyncio.wrap_future(self._service.grammar_threads.submit(work))
        return await off_loop_if(self._large, work)

    async def _start(self, send: Send, run: Run, headers: list[tuple[bytes, bytes]]) -> None:
        self._started = True
        headers = [*headers, (b"x-kvmesh-group", run.group.encode())]
        await send({"type": "http.response.start", "status": 200, "headers": headers})

    async def _stream(self, send: Send, job: Job, run: Run, writer: Writer) -> bytes:
        try:
            while True:
                news = await run.next()
                if job.echo and any(progress.first for progress in news):
                    data = await asyncio.to_thread(b"".join, map(writer.events, news))
                else:
                    data = b"".join(map(writer.events, news))
                if run.ended:
                    return data + writer.closing()
                if data:
                    await send({"type": "http.response.body", "body": data, "more_body": True})
        except RequestError as error:
            return writer.failure(error)
        except Exception:
            log.exception("request %s failed within its stream", self._request_id)
            return writer.failure(internal_error())


async def _watch(receive: Receive, hang_up: asyncio.Timeout) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    hang_up.reschedule(0)
