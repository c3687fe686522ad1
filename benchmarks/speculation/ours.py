"""Holds a load's conversations with a real `kvmesh serve`, as streamed chat completions."""

import asyncio
import json
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import aiohttp

import kvmesh
from benchmarks.speculation.loads import Load, Talk
from benchmarks.speculation.outcome import Outcome, Reply

_POOL_TOKENS = 32_768
_WARM_UP = [Talk("You are brief.", ("Say this four times: one, two, three, four.",), 32)]


@contextmanager
def serving(model: str, speculative: dict[str, Any]) -> Iterator[str]:
    """Yields the URL of a warm server."""
    settings = {"dtype": "bfloat16", "device": "cpu", "kv_cache_tokens": _POOL_TOKENS}
    with kvmesh.local_cluster(model, speculative_config=speculative, **settings) as cluster:
        for users in (1, 4):
            asyncio.run(_all_at_once(cluster.url, _WARM_UP * users, "warm-up", False))
        yield cluster.url


def measure(url: str, load: Load, arm: str, run: int) -> Outcome:
    """Under a new salt, so that neither blocks nor drafts come from another round."""
    salt, predicts, earlier = secrets.token_hex(8), arm == "prediction", load.earlier(run)
    if arm != "suffix":  # earlier replies are no use to it, but their prompts' blocks are
        earlier = [replace(talk, output=1) for talk in earlier]
    asyncio.run(_all_at_once(url, earlier, salt, predicts))
    return asyncio.run(_all_at_once(url, load.talks(run), salt, predicts))


async def _all_at_once(url: str, talks: list[Talk], salt: str, predicts: bool) -> Outcome:
    async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout(total=3600)) as session:
        start = time.perf_counter()
        replies = await asyncio.gather(*(_hold(session, talk, salt, predicts) for talk in talks))
        return Outcome(time.perf_counter() - start, replies)


async def _hold(
    session: aiohttp.ClientSession, talk: Talk, salt: str, predicts: bool
) -> list[Reply]:
    messages, replies = [{"role": "system", "content": talk.system}], []
    body: dict[str, Any] = {"messages": messages, "max_tokens": talk.output, "temperature": 0}
    body |= {"cache_salt": salt, "return_token_ids": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    if predicts and talk.original:
        body["prediction"] = {"type": "content", "content": talk.original}
    for turn in talk.turns:
        messages.append({"role": "user", "content": turn})
        replies.append(await _ask(session, body))
        messages.append({"role": "assistant", "content": replies[-1].text})
    return replies


async def _ask(session: aiohttp.ClientSession, body: dict[str, Any]) -> Reply:
    start = time.perf_counter()
    async with session.post("/v1/chat/completions", json=body) as response:
        stream = b""
        # Keep-alives may come before the first event, which has the first token.
        while b"data: " not in stream and not response.content.at_eof():
            stream += await response.content.readany()
        first_token = time.perf_counter() - start
        stream += await response.read()
    events = [json.loads(line[6:]) for line in stream.splitlines() if line.startswith(b"data: {")]
    if not (events and events[-1].get("usage")):
        raise RuntimeError(f"a stream did not end with its usage: {stream[-500:]!r}")
    choices = [choice for event in events for choice in event["choices"]]
    drafts = events[-1]["usage"]["completion_tokens_details"]
    return Reply(
        events[0]["prompt_token_ids"],
        [token for choice in choices for token in choice.get("token_ids", ())],
        "".join(choice["delta"].get("content", "") for choice in choices),
        first_token,
        drafts["accepted_prediction_tokens"],
        drafts["rejected_prediction_tokens"],
    )
