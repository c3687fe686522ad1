"""A planned request while it runs: the cluster's token deltas in, each choice's progress out."""

import asyncio
from dataclasses import dataclass
from math import isnan
from typing import Literal

from kvmesh.cluster.errors import RequestError
from kvmesh.cluster.protocol.request import Delta, Finish, GenerateRequest, TokenScore
from kvmesh.router.backend import Backend, Generation
from kvmesh.router.http.trail import Usage
from kvmesh.router.pipeline.plan import RequestPlan
from kvmesh.router.text.reader import Piece
from kvmesh.router.text.reply import Reply
from kvmesh.router.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Ending:
    at_limit: bool
    called_tools: bool
    stop_string: str | None

    @property
    def reason(self) -> Literal["length", "tool_calls", "stop"]:
        return "length" if self.at_limit else "tool_calls" if self.called_tools else "stop"


@dataclass(slots=True)
class Progress:
    """What one choice has gained since it was last reported."""

    index: int  # over all the request's prompts
    first: bool
    pieces: list[Piece]
    tokens: list[int]
    scores: list[TokenScore]  # this and the next: one for each token, if logprobs were asked for
    offsets: list[int]  # where each token's text starts, in the choice's text
    ending: Ending | None


class _ChoiceState:
    def __init__(self, index: int, reply: Reply) -> None:
        self.index = index
        self.reply = reply
        self.ending: Ending | None = None
        self._first = True
        self._tokens: list[int] = []
        self._scores: list[TokenScore] = []
        self._offsets: list[int] = []

    def take(self, delta: Delta, usage: Usage) -> bool:
        """True if the text has ended the choice, which the group cannot know."""
        reply, scores, cut = self.reply, delta.scores, False
        output, reasoning = reply.tokens, reply.reasoning_tokens
        for place, token in enumerate(delta.tokens):
            self._tokens.append(token)
            if scores is not None:
                self._scores.append(scores[place])
                self._offsets.append(reply.characters)
            if cut := reply.feed(token):
                break
        usage.output += reply.tokens - output
        usage.reasoning += reply.reasoning_tokens - reasoning
        usage.accepted_drafts += min(delta.accepted_drafts, reply.tokens - output)
        usage.rejected_drafts += delta.rejected_drafts
        if cut or delta.finish is not None:
            reply.end()
            at_limit = delta.finish is Finish.LENGTH and not cut
            self.ending = Ending(at_limit, reply.called_tools, reply.stop_string)
        return cut

    def report(self) -> Progress:
        pieces = self.reply.drain()
        progress = Progress(
            self.index, self._first, pieces, self._tokens, self._scores, self._offsets, self.ending
        )
        self._first, self._tokens, self._scores, self._offsets = False, [], [], []
        return progress


class PromptRun:
    """One prompt of a request, and its choices."""

    def __init__(
        self, request: GenerateRequest, generation: Generation, choices: list[_ChoiceState]
    ) -> None:
        self.request = request
        self.generation = generation
        self.choices = choices
        self.cached: int | None = None
        self.scores: list[TokenScore] = []  # for its last tokens, if they were asked for
        self.pooled: bytes | None = None
        self._early: list[Delta] = []

    def each_score(self) -> list[TokenScore | None]:
        """One for each of its tokens."""
        return [*[None] * (len(self.request.prompt) - len(self.scores)), *self.scores]

    def in_order(self, deltas: list[Delta]) -> list[Delta]:
        """Choice 0 brings the prompt's scores and cached length, so nothing may overtake it."""
        self._early += deltas
        first = next((delta for delta in deltas if delta.choice == 0), None)
        if first is not None:
            self.cached = first.cached_tokens or 0
            self.scores, self.pooled = first.prompt_scores or [], first.pooled
        elif self.request.sampling.prompt_logprobs is not None and not any(map(_failure, deltas)):
            return []
        deltas, self._early = self._early, []
        return deltas


class Run:
    """`close` must always be called."""

    def __init__(self, plan: RequestPlan, tokenizer: Tokenizer | None, model_name: str) -> None:
        self.model_name = model_name
        self.tokenizer = tokenizer
        self.plan = plan
        self.prompts: list[PromptRun] = []
        self.usage = Usage(sum(len(request.prompt) for request in plan.requests))
        self._unfinished = 0
        self._failure: Exception | None = None
        self._moved: dict[int, _ChoiceState] = {}  # since the last report
        self._followers: list[asyncio.Task[None]] = []
        self._news = asyncio.Event()

    async def start(self, backend: Backend) -> None:
        for request in self.plan.requests:
            if self.prompts:
                await asyncio.sleep(0)  # or other streams would wait until all are routed
            generation = await backend.generate(request, admitted=bool(self.prompts))
            indexes = range(self._unfinished, self._unfinished + request.n)
            choices = [
                _ChoiceState(index, Reply(self.tokenizer, self.plan.rules)) for index in indexes
            ]
            self.prompts.append(PromptRun(request, generation, choices))
            self._unfinished += request.n
        if len(self.prompts) > 1:
            self._followers = [asyncio.create_task(self._follow(each)) for each in self.prompts]

    @property
    def group(self) -> str:
        return self.prompts[0].generation.group

    @property
    def prefill_group(self) -> str | None:
        return self.prompts[0].generation.prefill_group

    @property
    def system_fingerprint(self) -> str:
        return self.prompts[0].generation.system_fingerprint

    @property
    def ended(self) -> bool:
        """Every choice has ended, and that has been reported."""
        return not self._unfinished and not self._moved

    def finishes(self) -> list[str]:
        """Why each choice has ended, or will if the run is closed now."""
        cut = "error" if self._failure else "cancelled"
        return [c.ending.reason if c.ending else cut for each in self.prompts for c in each.choices]

    async def next(self) -> list[Progress]:
        """Wait for progress, and return all that has piled up."""
        while not self._moved and self._unfinished:
            await self._advance()
        moved, self._moved = self._moved, {}
        return [choice.report() for choice in moved.values()]

    async def whole(self) -> list[Progress]:
        """Wait for the end, and return one report for each choice, in order."""
        while self._unfinished:
            await self._advance()
        return [choice.report() for prompt in self.prompts for choice in prompt.choices]

    def close(self) -> None:
        for follower in self._followers:
            follower.cancel()
        for prompt in self.prompts:
            prompt.generation.close()

    async def _advance(self) -> None:
        if self._failure:
            raise self._failure
        if not self._followers:  # one prompt needs no task between it and the client
            prompt = self.prompts[0]
            self._take(prompt, await prompt.generation.next())
            return
        await self._news.wait()
        self._news.clear()

    async def _follow(self, prompt: PromptRun) -> None:
        try:
            while not self._failure and not all(choice.ending for choice in prompt.choices):
                self._take(prompt, await prompt.generation.next())
                self._news.set()
        except Exception as error:  # `_advance` raises it in the request's own task
            self._failure = error
            self._news.set()

    def _take(self, prompt: PromptRun, deltas: list[Delta]) -> None:
        if not deltas:
            self._failure = _failed("it was ended before it had finished")
        if prompt.cached is None:
            deltas = prompt.in_order(deltas)
            self.usage.cached += prompt.cached or 0
        for delta in deltas:
            choice = prompt.choices[delta.choice]
            if choice.ending:
                continue
            if delta.finish or delta.prompt_scores:
                self._failure = self._failure or _failure(delta)
                if self._failure:
                    return
            self._moved[choice.index] = choice
            if choice.take(delta, self.usage):
                prompt.generation.cancel(delta.choice, kept=choice.reply.tokens)
            if choice.ending:
                self._unfinished -= 1


def _failed(cause: str) -> RequestError:
    return RequestError(f"Generation failed: {cause}", status=500, code="generation_failed")


def _failure(delta: Delta) -> RequestError | None:
    if delta.finish not in (None, Finish.STOP, Finish.LENGTH):
        return _failed(delta.error or f"it was {delta.finish}")
    if any(isnan(score.logprob) for score in delta.prompt_scores or ()):
        return _failed("the model's logits for the prompt are NaN")
    return None
