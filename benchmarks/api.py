"""What the HTTP dialects cost: CPU for each streamed token, and the price of a long new prompt.

    python -m benchmarks.api

The application is called in process over a backend that answers at once, so no socket, model or
routing is counted. The peers are the usual ways: a StreamingResponse of pydantic chunks with the
tokenizer's own stream decoder, and the tokenizer alone.
"""

import argparse
import asyncio
import gc
import json
import secrets
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from openai.types.chat.chat_completion_chunk import ChatCompletionChunk, Choice, ChoiceDelta
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.model_files.checkpoint import fetch_metadata
from kvmesh.cluster.protocol.request import Delta, Finish, GenerateRequest
from kvmesh.router.backend import ModelLimits
from kvmesh.router.endpoints import add_routes
from kvmesh.router.pipeline.service import ServiceLoader
from tests.support.scripted import catalog_of

TOKENS, ROUNDS = 5000, 5
PROSE = (Path(__file__).parents[1] / "LICENSE").read_text().split()
# It makes the reasoning and tool-call parsers read every token.
TEMPLATE = (
    "{# <think> <tool_call> #}{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %}"
)


class Instant:
    """Both the backend and its one generation."""

    group = system_fingerprint = "instant"
    prefill_group = None

    def __init__(self, output: list[int]) -> None:
        self.output = output

    def known_limits(self) -> ModelLimits:
        return ModelLimits(49152, 2**20)

    async def limits(self) -> ModelLimits:
        return self.known_limits()

    async def generate(self, request: GenerateRequest, admitted: bool = False) -> "Instant":
        self.prompt_tokens, self._left = len(request.prompt), request.sampling.max_tokens
        return self

    async def next(self) -> list[Delta]:
        self._left -= 1
        return [Delta("", 0, [self.output[~self._left]], None if self._left else Finish.LENGTH)]

    def cancel(self, choice: int, kept: int | None = None) -> None:
        raise AssertionError("no stop string was to match")

    def close(self) -> None:
        pass


async def cpu_seconds(app: FastAPI, path: str, body: dict[str, Any]) -> float:
    """The least of several rounds. Each has its own salt, so that none finds its prompt known."""
    data, rounds = json.dumps(body | {"cache_salt": "SALT"}).encode(), []
    inbox: asyncio.Queue[dict[str, Any]] = asyncio.Queue()

    async def send(message: Any) -> None:
        assert message.get("status", 200) == 200

    for _ in range(ROUNDS):
        salted = data.replace(b"SALT", secrets.token_hex().encode())
        inbox.put_nowait({"type": "http.request", "body": salted})
        scope = {"type": "http", "method": "POST", "path": path, "headers": [], "query_string": b""}
        began = time.process_time()
        await app({**scope, "asgi": {"spec_version": "2.4"}}, inbox.get, send)
        rounds.append(time.process_time() - began)
    return min(rounds)


async def longest_stall(work: asyncio.Task[float]) -> float:
    """The most CPU that the whole process spent between two turns of the event loop."""
    longest = 0.0
    while not work.done():
        before = time.process_time()
        await asyncio.sleep(0.001)
        longest = max(longest, time.process_time() - before)
    return longest


def add_usual_route(app: FastAPI, tokenizer: Tokenizer, output: list[int]) -> None:
    async def chunks() -> AsyncIterator[str]:
        decoder = DecodeStream(skip_special_tokens=True)
        for token in output:
            choice = Choice(index=0, delta=ChoiceDelta(content=decoder.step(tokenizer, token)))
            chunk = ChatCompletionChunk(
                id="id", object="chat.completion.chunk", created=0, model="m", choices=[choice]
            )
            yield f"data: {chunk.model_dump_json(exclude_unset=True)}\n\n"

    @app.post("/usual")
    async def usual() -> StreamingResponse:
        return StreamingResponse(chunks(), media_type="text/event-stream")


async def main() -> None:
    folder = fetch_metadata(ServeConfig())
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    output = tokenizer.encode(" ".join(PROSE * 4)).ids[:TOKENS]
    backend, plain, parsing = Instant(output), FastAPI(), FastAPI()
    usual = ServiceLoader().load(folder, backend, ServeConfig())
    with_tools = ServiceLoader().load(folder, backend, ServeConfig(chat_template=TEMPLATE))
    add_routes(plain, catalog_of(usual))
    add_routes(parsing, catalog_of(with_tools))
    add_usual_route(plain, tokenizer, output)
    gc.freeze()  # as the ingress does

    chat = "/v1/chat/completions"
    body = {"messages": [{"role": "user", "content": "Hi."}], "stream": True, "max_tokens": TOKENS}
    elaborate = body | {"tools": [{"function": {"name": "f"}}], "stop": ["\n\nUser:", "END."]}
    response = {"input": "Hi.", "stream": True, "max_output_tokens": TOKENS}
    print("CPU microseconds for each streamed token")
    for name, app, path, given in (
        ("the usual way", plain, "/usual", {}),
        ("chat", plain, chat, body),
        ("chat with tools and stop strings", parsing, chat, elaborate),
        ("messages", plain, "/v1/messages", body),
        ("responses", plain, "/v1/responses", response),
    ):
        print(f"  {name:34} {await cpu_seconds(app, path, given) / TOKENS * 1e6:5.1f}")

    print("CPU milliseconds from a new chat's body to its token ids")
    for turns in (100, 200, 400, 800):
        texts = [" ".join(PROSE[turn : turn + 95]) for turn in range(turns)]
        messages = [{"role": "user", "content": text} for text in texts]
        work = asyncio.create_task(
            cpu_seconds(plain, chat, {"messages": messages, "max_tokens": 1})
        )
        stall, began = await longest_stall(work), time.process_time()
        tokenizer.encode("\n".join(texts))
        print(
            f"  {backend.prompt_tokens:7,} tokens {work.result() * 1e3:6.0f};"
            f" the tokenizer alone {(time.process_time() - began) * 1e3:4.0f};"
            f" the event loop's longest wait {stall * 1e3:3.0f}"
        )


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    asyncio.run(main())
