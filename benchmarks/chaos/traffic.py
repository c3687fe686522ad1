"""Agents' conversations: their undisturbed replies first, and then the same again, as load."""

import asyncio
import json
import random
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

import aiohttp

TURNS = 4
_SYSTEM_TOKENS = (2000, 3500)
_TOOL_TOKENS = (100, 700)
_REPLY_TOKENS = (20, 150)
_WORDS = range(100, 40_000)
_KINDS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 1.0, "top_p": 0.9},
    {"temperature": 1.0, "structured_outputs": {"regex": '(\\{"path": "[a-z]{3,9}"\\}, ){200}'}},
]
_HANG_UPS = 0.1
_COLD = 0.3  # of conversations: under a salt of their own, so that nothing of them is cached


@dataclass(frozen=True)
class Turn:
    body: dict[str, Any]
    text: str


class Traffic:
    def __init__(self, session: aiohttp.ClientSession, chance: random.Random) -> None:
        self.outcomes: Counter[str] = Counter()
        self.longest_pause = 0.0
        self.under_way = 0  # conversations
        self._session, self._chance = session, chance
        self._conversations: list[list[Turn]] = []

    @property
    def ended(self) -> int:
        return self.outcomes["right"] + self.outcomes["hung up"]

    async def rehearse(self, count: int, models: list[str]) -> None:
        """One request at a time. Each turn's prompt has the replies before it."""
        chance = self._chance
        systems = [chance.choices(_WORDS, k=length) for length in _SYSTEM_TOKENS]
        for number in range(count):
            prompt, turns = chance.choice(systems), []
            for _ in range(TURNS):
                prompt = prompt + chance.choices(_WORDS, k=chance.randint(*_TOOL_TOKENS))
                body = {"model": chance.choice(models) if not turns else turns[0].body["model"]}
                body |= {"prompt": prompt, "max_tokens": chance.randint(*_REPLY_TOKENS)}
                body |= {"seed": number, "ignore_eos": True, **_KINDS[number % len(_KINDS)]}
                asked = body | {"return_token_ids": True}
                async with self._session.post("/v1/completions", json=asked) as response:
                    (choice,) = (await response.json())["choices"]
                turns.append(Turn(body, choice["text"]))
                prompt = prompt + choice["token_ids"]
            self._conversations.append(turns)

    async def capacity(self, users: int, seconds: float) -> float:
        """In requests a second, of so many users who never pause."""

        async def user() -> None:
            while not meter.done():
                await self._converse()

        async def measure() -> float:
            await asyncio.sleep(seconds / 4)
            before = self.ended
            await asyncio.sleep(seconds)
            return (self.ended - before) / seconds

        meter = asyncio.create_task(measure())
        await asyncio.gather(*(user() for _ in range(users)))
        return await meter

    async def offer(self, rate: float, until: asyncio.Future[Any]) -> None:
        """Conversations begin at random, whether or not earlier ones have ended."""
        due = time.monotonic()
        async with asyncio.TaskGroup() as conversations:
            while not until.done():
                conversations.create_task(self._converse())
                due += self._chance.expovariate(rate / TURNS)
                await asyncio.sleep(due - time.monotonic())

    async def _converse(self) -> None:
        chance = self._chance
        salt = {"cache_salt": str(chance.random())} if chance.random() < _COLD else {}
        self.under_way += 1
        for turn in chance.choice(self._conversations):
            chunks = chance.randint(1, 5) if chance.random() < _HANG_UPS else None
            outcome = "429"
            while outcome == "429":
                try:
                    outcome = await self._ask(turn, salt, chunks)
                except (aiohttp.ClientError, TimeoutError) as error:
                    print(f"lost: {error!r}", flush=True)
                    outcome = "lost"
                self.outcomes[outcome] += 1
        self.under_way -= 1

    async def _ask(self, turn: Turn, salt: dict[str, str], chunks: int | None) -> str:
        """It hangs up after so many `chunks`."""
        parts, last, line = [], None, b""
        body = turn.body | salt | {"stream": True}
        async with self._session.post("/v1/completions", json=body) as response:
            if response.status == 429:
                await asyncio.sleep(int(response.headers["retry-after"]))
                return "429"
            async for line in response.content:
                if line.startswith(b"data: [DONE]"):
                    await response.read()
                    return "right" if "".join(parts) == turn.text else self._wrong(turn, parts)
                if line.startswith(b"data: {"):
                    if "error" in (chunk := json.loads(line[6:])):
                        break
                    parts += [choice["text"] for choice in chunk["choices"]]
                    now = time.monotonic()
                    self.longest_pause, last = max(self.longest_pause, now - (last or now)), now
                    if len(parts) == chunks:
                        right = turn.text.startswith("".join(parts))
                        return "hung up" if right else self._wrong(turn, parts)
        print(f"lost: {response.status} {line!r}", flush=True)
        return "lost"

    @staticmethod
    def _wrong(turn: Turn, parts: list[str]) -> str:
        print(f"wrong: seed {turn.body['seed']} gave {''.join(parts)!r}, not {turn.text!r}")
        return "wrong"
