"""The token rate of users bound to JSON schemas, beside the same users without, over HTTP.

    python -m benchmarks.grammar            # starts the default server
    python -m benchmarks.grammar --url URL  # or uses a running one

Rounds of the two kinds alternate. Every user of every round sends a schema that the server has not
seen, so compiling is part of the time. A schema asks for more records than fit in the output, so
that both kinds of round decode equally many tokens at the same batch size.
"""

import argparse
import asyncio
import json
import os
import secrets
import time
from statistics import median
from typing import Any

import httpx

from benchmarks.plain import NO_DRAFTS
from kvmesh.local.child import child_server
from kvmesh.local.ports import free_port

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
RECORDS: dict[str, dict[str, Any]] = {
    "people": {"name": STRING, "age": {**INTEGER, "minimum": 0, "maximum": 120}, "job": STRING},
    "products": {
        "title": {**STRING, "maxLength": 40},
        "price": {"type": "number"},
        "tags": {"type": "array", "items": STRING, "maxItems": 3},
        "in_stock": {"type": "boolean"},
    },
    "meetings": {
        "date": {**STRING, "format": "date"},
        "room": {**STRING, "pattern": "^[A-Z][0-9]{3}$"},
        "agenda": STRING,
    },
    "reviews": {
        "sentiment": {"enum": ["positive", "neutral", "negative"]},
        "summary": STRING,
        "reply": {"type": ["string", "null"]},
    },
}


def request_body(user: int, tokens: int, temperature: float, bound: bool) -> dict[str, Any]:
    topic = list(RECORDS)[user % len(RECORDS)]
    fields = RECORDS[topic]
    question = f"List {20 + user} {topic} as JSON, each with {', '.join(fields)}."
    body = {
        "messages": [{"role": "user", "content": question}],
        "max_tokens": tokens,
        "temperature": temperature,
        "seed": user,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if bound:
        record = {"type": "object", "properties": fields, "required": list(fields)}
        schema = {
            "title": secrets.token_hex(8),
            "type": "array",
            "items": {**record, "additionalProperties": False},
            "minItems": tokens,
        }
        body["response_format"] = {
            "type": "json_schema",
            "json_schema": {"name": topic, "schema": schema},
        }
    return body


async def stream(client: httpx.AsyncClient, body: dict[str, Any]) -> int:
    async with client.stream("POST", "/v1/chat/completions", json=body) as response:
        text = (await response.aread()).decode()
    if response.status_code != 200:
        raise SystemExit(f"the server answered {response.status_code}: {text}")
    last = json.loads([line for line in text.split("\n") if line.startswith("data: {")][-1][6:])
    if "error" in last or last["usage"]["completion_tokens"] != body["max_tokens"]:
        raise SystemExit(f"a stream ended early: {last}")
    return int(last["usage"]["completion_tokens"])


async def compare(url: str, options: argparse.Namespace) -> None:
    async with httpx.AsyncClient(base_url=url, timeout=600, trust_env=False) as client:

        async def rate(bound: bool, tokens: int) -> float:
            users = range(options.users)
            bodies = [request_body(user, tokens, options.temperature, bound) for user in users]
            started = time.perf_counter()
            counts = await asyncio.gather(*(stream(client, body) for body in bodies))
            return sum(counts) / (time.perf_counter() - started)

        await rate(True, 16)  # loads the grammars' tokenizer, and caches the prompts for both kinds
        print("tokens a second:  unconstrained  schema-bound")
        shares = []
        for number in range(1, options.rounds + 1):
            order = (False, True) if number % 2 else (True, False)
            rates = {bound: await rate(bound, options.tokens) for bound in order}
            shares.append(rates[True] / rates[False])
            print(f"round {number:<11} {rates[False]:13.0f} {rates[True]:13.0f}  {shares[-1]:.0%}")
        print(f"{options.users} schema-bound users: {median(shares):.0%} at the median")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--url")
    parser.add_argument("--users", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--temperature", type=float, default=0.7)
    options = parser.parse_args()
    if options.url:
        asyncio.run(compare(options.url, options))
        return
    with child_server(
        ["--port", str(free_port()), "-sc", NO_DRAFTS], os.environ, start_timeout=600
    ) as server:
        asyncio.run(compare(server.url, options))


if __name__ == "__main__":
    main()
