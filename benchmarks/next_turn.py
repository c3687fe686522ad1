"""What the gateway spends on the next short turn of a long chat.

    python -m benchmarks.next_turn

A whole gateway runs in this process, and is called without a socket. Its group is a process of its
own with a one-layer model and SmolLM2's tokenizer, so the index holds the chat. The figure is this
process's CPU time for a request of one token: parsing, templating, tokenising, hashing, routing,
sending and replying. The peer is transformers' `apply_chat_template` alone, on the same chat.
"""

import argparse
import asyncio
import gc
import json
import statistics
import time
from pathlib import Path
from typing import Any

from fastapi import FastAPI

from benchmarks.api import PROSE
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.router.gateway import Gateway

PATHS = {
    "chat completions": ("/v1/chat/completions", "messages", {"max_tokens": 1}),
    "Messages": ("/v1/messages", "messages", {"max_tokens": 1}),
    "Responses": ("/v1/responses", "input", {"max_output_tokens": 1, "store": False}),
    "Responses, stored": ("/v1/responses", "input", {"max_output_tokens": 1}),
}
ROUNDS = 101

Chat = list[dict[str, str]]


def long_chat(turns: int, words: int) -> Chat:
    chat = []
    for turn in range(turns + 1 - turns % 2):
        text = " ".join(PROSE[(turn + at) % len(PROSE)] for at in range(words))
        chat.append({"role": "assistant" if turn % 2 else "user", "content": f"{turn}. {text}"})
    return chat


async def ask(app: FastAPI, path: str, body: dict[str, Any]) -> tuple[float, dict[str, Any]]:
    """CPU seconds, and the reply."""
    inbox: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
    inbox.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
    sent: list[Any] = []

    async def send(message: Any) -> None:
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": path, "headers": [], "query_string": b""}
    began = time.process_time()
    await app(scope, inbox.get, send)
    spent = time.process_time() - began
    if sent[0]["status"] != 200:
        raise RuntimeError(sent[-1]["body"])
    return spent, json.loads(sent[-1]["body"])


async def measure(app: FastAPI, start: Chat) -> None:
    path, _, limit = PATHS["chat completions"]
    await ask(app, path, {"messages": start, **limit})
    usage = (await ask(app, path, {"messages": start, **limit}))[1]["usage"]
    tokens, cached = usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]
    print(f"CPU for the next turn of {len(start)} turns and {tokens:,} tokens, {cached:,} cached")
    times: dict[str, list[float]] = {name: [] for name in PATHS}
    for turn in range(ROUNDS):  # in turn, so that a slow spell of the machine falls on all
        for name, (path, field, limit) in PATHS.items():
            new = [
                {"role": "assistant", "content": "Yes."},
                {"role": "user", "content": f"{name}: and {turn}?"},
            ]
            times[name].append((await ask(app, path, {field: start + new, **limit}))[0] * 1e3)
    for name, rounds in times.items():
        median, most = statistics.median(rounds), statistics.quantiles(rounds, n=10)[-1]
        print(f"  {name:24} median {median:5.1f} ms, 9 in 10 within {most:5.1f}")


def time_peer(folder: Path, chat: Chat) -> None:
    from transformers import AutoTokenizer

    tokenizer, rounds = AutoTokenizer.from_pretrained(folder), []
    for _ in range(5):
        began = time.process_time()
        tokenizer.apply_chat_template(chat, add_generation_prompt=True)
        rounds.append((time.process_time() - began) * 1e3)
    print(f"  {'transformers':24} median {statistics.median(rounds):5.1f} ms")


def main() -> None:
    from tests.support.checkpoints import tiny_checkpoint
    from tests.support.gateway import StaticDirectory
    from tests.support.groups import running_group

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--turns", type=int, default=800)
    parser.add_argument("--words", type=int, default=92, help="in each turn")
    options = parser.parse_args()
    context, chat = 2**17, long_chat(options.turns, options.words)
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    folder = tiny_checkpoint(num_hidden_layers=1, max_position_embeddings=context, **heads)
    config = ServeConfig(model=str(folder), dtype="float32", kv_cache_tokens=2 * context)

    async def serve(directory: StaticDirectory) -> None:
        gateway = Gateway(config, directory)
        await gateway.start()
        gc.freeze()  # as the ingress does
        try:
            await measure(gateway.app, chat)
        finally:
            await gateway.stop()

    with running_group(config, processes=True) as group:
        asyncio.run(serve(StaticDirectory([group])))
    time_peer(folder, chat)


if __name__ == "__main__":
    main()
