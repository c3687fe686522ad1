"""The HTTP dialects over a backend that says what the test tells it to, token for token."""

import asyncio
import contextlib
import json
import socket
import threading
from dataclasses import dataclass
from types import SimpleNamespace

import anthropic
import httpx
import openai
import uvicorn
from fastapi import FastAPI
from prometheus_client import CollectorRegistry

from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.protocol.request import Delta, Finish, TokenScore
from kvmesh.cluster.state.response_store import SharedResponses
from kvmesh.router.backend import ModelLimits
from kvmesh.router.endpoints import add_routes
from kvmesh.router.pipeline.catalog import Catalog
from kvmesh.router.pipeline.service import ServiceLoader
from tests.support.gateway import eventually
from tests.support.key_values import MemoryKeyValues
from tests.support.toy_text import EOS, TOY_VOCAB_SIZE, byte_level_tokenizer

MODEL = "toy"
FAIL = object()  # in a script: the group reports an error here
CRASH = object()  # `next` raises
HANG = object()  # nothing more comes


class ScriptedGeneration:
    group = "scripted"
    prefill_group = None
    system_fingerprint = "scripted-version"

    def __init__(self, request, script, stride, cached):
        self.request = request
        self.cancelled = {}
        self.closed = False
        self._script, self._stride, self._cached = script, stride, cached
        self._positions = dict.fromkeys(range(request.n), 0)

    async def next(self):
        await asyncio.sleep(0)
        # One choice at a time, and the last first: a group promises no order between them.
        if not self._positions:
            return []
        choice = min(reversed(self._positions), key=self._positions.get)
        start, sampling = self._positions[choice], self.request.sampling
        delta = Delta(self.request.request_id, choice, [])
        for item in self._script[start : min(start + self._stride, sampling.max_tokens)]:
            if not isinstance(item, int) and delta.tokens:
                break
            if item is HANG:
                await asyncio.Event().wait()
            if item is CRASH:
                raise ZeroDivisionError("a fault of the backend")
            if item is FAIL:
                delta.finish, delta.error = Finish.ERROR, "the group was lost"
                break
            delta.tokens.append(item)
            if item in sampling.stop_token_ids:
                delta.finish = Finish.STOP
                break
        self._positions[choice] = end = start + len(delta.tokens)
        if not delta.finish and end in (sampling.max_tokens, len(self._script)):
            delta.finish = Finish.LENGTH if end == sampling.max_tokens else Finish.STOP
        if len(delta.tokens) > 1:  # as a step that kept all of a draft but its last two tokens
            delta.accepted_drafts, delta.rejected_drafts = len(delta.tokens) - 1, 2
        if delta.finish:
            del self._positions[choice]
        if sampling.logprobs is not None:
            top = ((7, -0.5), (8, -float("inf")))[: sampling.logprobs]
            delta.scores = [TokenScore(-1.0, top) for _ in delta.tokens]
        if start == 0:
            delta.cached_tokens = len(self.request.prompt) if choice else self._cached
            if sampling.prompt_logprobs is not None and choice == 0:
                delta.prompt_scores = [TokenScore(-2.0) for _ in self.request.prompt[1:]]
        return [delta]

    def cancel(self, choice, kept=None):
        self.cancelled[choice] = kept
        self._positions.pop(choice, None)

    def close(self):
        self.closed = True


class ScriptedBackend:
    def __init__(self, context, speculates=False, vocab_size=TOY_VOCAB_SIZE):
        self._limits = ModelLimits(vocab_size, context, speculates)
        self._tokenizer = byte_level_tokenizer()
        self.say("ok", EOS)

    def say(self, *script, stride=1, cached=0):
        """Every choice gives `script`, `stride` tokens a delta. Text in it is tokenised."""
        self.generations = []
        self.room = None  # how many more requests are admitted before `when_full` is awaited
        self.when_full = None
        self._script = [item for part in script for item in self._items(part)]
        self._stride, self._cached = stride, cached

    def _items(self, part):
        if not isinstance(part, str):
            return [part]
        return self._tokenizer.encode(part, add_special_tokens=False).ids

    def token(self, entry):
        return self._tokenizer.token_to_id(entry)

    @property
    def request(self):
        return self.generations[-1].request

    @property
    def prompt(self):
        return self._tokenizer.decode(self.request.prompt, skip_special_tokens=False)

    def known_limits(self):
        return self._limits

    async def limits(self):
        return self._limits

    async def generate(self, request, admitted=False):
        if len(self.generations) == self.room:
            await self.when_full()
        generation = ScriptedGeneration(request, self._script, self._stride, self._cached)
        self.generations.append(generation)
        return generation


@dataclass
class Clients:
    """A server's URL, and the clients that people use."""

    url: str
    http: httpx.Client
    openai: openai.OpenAI
    anthropic: anthropic.Anthropic
    backend: ScriptedBackend | None = None
    registry: CollectorRegistry | None = None

    def left_out(self, kind):
        return self.registry.get_sample_value("kvmesh_left_out_total", {"kind": kind})

    def events(self, path, body):
        """The data of each server-sent event, parsed but for the final [DONE]."""
        reply = self.http.post(path, json={**body, "stream": True})
        assert reply.status_code == 200, reply.text
        assert reply.headers["content-type"].startswith("text/event-stream")
        data = [line[6:] for line in reply.text.split("\n") if line.startswith("data: ")]
        return [each if each == "[DONE]" else json.loads(each) for each in data]

    @contextlib.contextmanager
    def hanging_up(self, path, body):
        """Sends a request, reads nothing, and closes the connection on leaving."""
        data, address = json.dumps(body).encode(), httpx.URL(self.url)
        head = f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(data)}\r\n\r\n"
        with socket.create_connection((address.host, address.port)) as connection:
            connection.sendall(head.encode() + data)
            yield


@contextlib.contextmanager
def clients_of(url, backend=None):
    options = {"api_key": "none", "max_retries": 0, "timeout": 120}
    with (
        httpx.Client(base_url=url, timeout=120) as http,
        openai.OpenAI(base_url=f"{url}/v1", **options) as openai_client,
        anthropic.Anthropic(base_url=url, **options) as anthropic_client,
    ):
        yield Clients(url, http, openai_client, anthropic_client, backend)


def catalog_of(service):
    model = SimpleNamespace(names=service.model_names, adapters={}, service=service, failure=None)
    return Catalog(lambda: [model])


@contextlib.contextmanager
def scripted_server(folder, context=4096, values=None, backend=None, **settings):
    """Yields `Clients`, whose `backend` takes the script. Servers may share stored `values`."""
    backend, app = backend or ScriptedBackend(context), FastAPI()
    config, registry = ServeConfig(**{"served_model_name": MODEL, **settings}), CollectorRegistry()
    size, age = config.response_store_size, config.response_store_age
    store = SharedResponses(values or MemoryKeyValues(), size, age) if size else None
    service = ServiceLoader(registry).load(folder, backend, config)
    add_routes(app, catalog_of(service), store)
    options = uvicorn.Config(app, port=0, lifespan="off", log_config=None, access_log=False)
    options.timeout_graceful_shutdown = 1
    server = uvicorn.Server(options)
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        eventually(lambda: server.started)
        port = server.servers[0].sockets[0].getsockname()[1]
        with clients_of(f"http://127.0.0.1:{port}", backend) as clients:
            clients.registry = registry
            yield clients
    finally:
        server.should_exit = True
        thread.join(60)
