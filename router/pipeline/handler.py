"""The life of one HTTP request for the groups, in any dialect: plan it, run it, write the reply.

A client that hangs up cancels all of that at once, wherever it has got to.
"""

import asyncio
import logging
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Generic

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kvmesh.cluster.config.tenants import Tenant
from kvmesh.cluster.errors import RequestError
from kvmesh.router.backend import Backend, Superseded
from kvmesh.router.http import limits
from kvmesh.router.http.body import off_loop_if
from kvmesh.router.http.errors import internal_error
from kvmesh.router.http.sender import ResponseSender
from kvmesh.router.http.trail import Trail, trail
from kvmesh.router.pipeline.catalog import Catalog, Offer, Target
from kvmesh.router.pipeline.plan import RequestPlan
from kvmesh.router.pipeline.retrieval import Retrieval
from kvmesh.router.pipeline.retrieval_prompts import Inputs
from kvmesh.router.pipeline.run import Progress, Run
from kvmesh.router.pipeline.service import Service
from kvmesh.router.pipeline.spec import GenerationSpec
from kvmesh.router.pipeline.writer import Asked, Writer

log = logging.getLogger(__name__)

_TRACED = ("max_tokens", "temperature", "top_p")


class RunResponse(Response, ABC):
    """A response that is made as it is sent. Until it starts, errors go to the app's handlers."""

    def __init__(self, catalog: Catalog[Offer], request: Request, model: str | None) -> None:
        super().__init__()
        self._catalog = catalog
        self._model = model
        self._large: bool = request.state.large
        self._request_id = getattr(request.state, "request_id", None) or secrets.token_hex(16)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sender = ResponseSender(send)
        # A timeout with no deadline is asyncio's cancel scope: the watcher makes it expire.
        hang_up = asyncio.timeout(None)
        try:
            async with hang_up:
                with ExitStack() as ending:
                    ending.callback(asyncio.create_task(_watch(receive, hang_up)).cancel)
                    last = await self._serve(sender, ending)
        except TimeoutError:
            if not hang_up.expired():
                raise
            last = b""
        await sender.end(last)

    @abstractmethod
    async def _serve(self, sender: ResponseSender, ending: ExitStack) -> bytes:
        """Sends the reply but for its last bytes, which leave once the run is closed."""

    @abstractmethod
    async def _plan(
        self, target: Target, sender: ResponseSender, tenant: Tenant
    ) -> RequestPlan: ...

    async def _start(self, sender: ResponseSender, ending: ExitStack) -> tuple[Run, Service]:
        """A request that waited while the model was updated is planned again, for the new one."""
        while True:
            target = self._catalog.target(self._model)
            service, seen = target.service, trail()
            seen.model = service.model_names[0]
            seen.adapter = target.name if target.adapter else None
            seen.check_limits()
            try:
                with ExitStack() as attempt:
                    plan = await self._plan(target, sender, seen.tenant)
                    run = Run(plan, service.prompts.tokenizer, target.name)
                    attempt.callback(run.close)
                    await _admit(run, service.backend, seen)
                    ending.push(attempt.pop_all())
            except Superseded:
                if self._catalog.target(self._model).service is service:
                    raise
            else:
                ending.callback(_note_end, run, seen)
                return run, service


class GenerationResponse(RunResponse, Generic[Asked]):
    def __init__(
        self,
        catalog: Catalog[Offer],
        request: Request,
        spec: GenerationSpec,
        dialect: type[Writer[Asked]],
        asked: Asked,
    ) -> None:
        super().__init__(catalog, request, spec.fields.model)
        self._spec = spec
        self._dialect = dialect
        self._asked = asked

    async def _serve(self, sender: ResponseSender, ending: ExitStack) -> bytes:
        spec = self._spec
        if spec.fields.stream:
            ending.callback(asyncio.create_task(sender.keep_alive(self._dialect.keep_alive)).cancel)
        failure = self._dialect.refusal
        try:
            run, service = await self._start(sender, ending)
            service.left_out.record(spec.left_out, run.plan.left_out)
            writer = self._dialect(run, self._asked)
            failure = writer.failure
            return await (_stream if spec.fields.stream else _whole)(spec, writer, sender)
        except Exception as error:
            if not sender.started:
                raise
            if not isinstance(error, RequestError):
                log.exception("request %s failed within its stream", self._request_id)
            trail().error = told = error if isinstance(error, RequestError) else internal_error()
            return failure(told)

    async def _plan(self, target: Target, sender: ResponseSender, tenant: Tenant) -> RequestPlan:
        spec, service = self._spec, target.service
        model = await service.backend.limits()
        work = partial(service.planner.plan, spec, model, self._request_id, target.adapter, tenant)
        with sender.checking():
            if spec.may_compile:
                return await asyncio.wrap_future(service.grammar_threads.submit(work))
            return await off_loop_if(self._large, work)


class RetrievalResponse(RunResponse):
    def __init__(
        self,
        catalog: Catalog[Offer],
        request: Request,
        inputs: Inputs,
        write: Callable[[Retrieval, Run, list[Progress]], object],
    ) -> None:
        super().__init__(catalog, request, inputs.fields.model)
        self._inputs, self._write = inputs, write

    async def _serve(self, sender: ResponseSender, ending: ExitStack) -> bytes:
        run, service = await self._start(sender, ending)
        reply = partial(self._write, service.retrieval, run, await run.whole())
        body = await off_loop_if(len(run.prompts) > 1, lambda: msgspec.json.encode(reply()))
        await sender.start_whole(len(body), run.group, run.prefill_group)
        return body

    async def _plan(self, target: Target, sender: ResponseSender, tenant: Tenant) -> RequestPlan:
        service, large = target.service, self._large or len(self._inputs.texts) > 1
        asked = self._inputs, await service.backend.limits(), self._request_id
        return await off_loop_if(large, service.retrieval.plan, *asked, target.adapter, tenant)


async def _admit(run: Run, backend: Backend, seen: Trail) -> None:
    """Its tenant pays first, so that a burst cannot pass together. A refusal costs nothing."""
    seen.check_limits()
    seen.usage, sampling = run.usage, run.plan.requests[0].sampling
    seen.sampling = {name: getattr(sampling, name) for name in _TRACED}
    seen.settle()
    try:
        await run.start(backend)
    except BaseException:
        seen.usage = None
        seen.settle()
        raise


def _note_end(run: Run, seen: Trail) -> None:
    seen.finishes, seen.group, seen.prefill_group = run.finishes(), run.group, run.prefill_group


async def _whole(spec: GenerationSpec, writer: Writer[Asked], sender: ResponseSender) -> bytes:
    choices = await writer.run.whole()
    echoes = spec.echo or spec.prompt_logprobs is not None
    large = echoes or sum(len(choice.scores) for choice in choices) > limits.INLINE_SCORES
    reply = await off_loop_if(large, writer.whole, choices)
    await writer.settle()
    body = await off_loop_if(large, msgspec.json.encode, reply)
    await sender.start_whole(len(body), writer.run.group, writer.run.prefill_group)
    return body


async def _stream(spec: GenerationSpec, writer: Writer[Asked], sender: ResponseSender) -> bytes:
    run = writer.run
    await sender.start_stream(run.group, run.prefill_group)
    while True:
        news = await run.next()
        if spec.echo and any(progress.first for progress in news):
            data = await asyncio.to_thread(b"".join, map(writer.events, news))
        else:
            data = b"".join(map(writer.events, news))
        data = sender.group_news(run.group) + data
        if run.ended:
            await writer.settle()
            return data + writer.closing()
        if data:
            await sender.write(data)


async def _watch(receive: Receive, hang_up: asyncio.Timeout) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    hang_up.reschedule(0)
