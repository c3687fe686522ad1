"""One request's output, kept so that another group can continue it, and read at the client's pace.

News for a choice is merged into one pending delta. So a reader that stalls costs what the whole
reply would, and never holds back the group's stream.
"""

import asyncio
from collections.abc import Callable

from msgspec.structs import replace

from kvmesh.cluster.protocol.messages import Submit
from kvmesh.cluster.protocol.request import Delta, Finish, GenerateRequest

_RESUMED_PRIORITY = -1000  # it has had its wait, and its client is in mid-reply
_LEAVING = Finish.MOVED, Finish.RECALLED, Finish.PREFILLED


class LiveGeneration:
    """Implements `kvmesh.router.backend.Generation`."""

    def __init__(
        self,
        request: GenerateRequest,
        version: str,
        arrived: float,
        on_cancel: Callable[["LiveGeneration", int], None],
        on_close: Callable[["LiveGeneration"], None],
    ) -> None:
        self.request = request
        self.group = ""
        self.prefill_group: str | None = None
        self.system_fingerprint = version
        self.arrived = arrived
        self.first_token_at: float | None = None
        self.last_token_at = self.arrived
        self.cached_tokens = 0
        self.error: str | None = None
        self.unfinished: dict[int, list[int]] = {choice: [] for choice in range(request.n)}
        self._delivered = [0] * request.n
        self._begun: set[int] = set()
        self._pending: dict[int, Delta] = {}
        self._news = asyncio.Event()
        self._closed = False
        self._abandoned = False  # closed while a choice still ran
        self._on_cancel = on_cancel
        self._on_close = on_close

    @property
    def output_tokens(self) -> int:
        """As the client's usage counts them."""
        return sum(self._delivered)

    @property
    def longest_output(self) -> int:
        return max(self._delivered)

    @property
    def outcome(self) -> str:
        return "error" if self.error else "cancelled" if self._abandoned else "done"

    @property
    def fresh(self) -> bool:
        """No choice has begun, or ended."""
        return self.first_token_at is None and len(self.unfinished) == self.request.n

    @property
    def scores_prompt(self) -> bool:
        """Whether its prompt's scores are still to come."""
        wanted = self.request.sampling.prompt_logprobs is not None
        return wanted and 0 in self.unfinished and 0 not in self._begun

    @property
    def reuses(self) -> bool:
        """Whether a cached prefix is of any use to it now."""
        return self.request.reads_from != 0 or not (self.scores_prompt or self.request.pooling)

    def forget_prefill(self, cached_tokens: int) -> None:
        """Its prefill group failed. What that had computed will be found again, but is no hit."""
        if self.first_token_at is None:
            self.prefill_group = None
            if self.request.cached_at_most is None:
                self.request = replace(self.request, cached_at_most=cached_tokens)

    async def next(self) -> list[Delta]:
        while self.unfinished and not self._pending:
            self._news.clear()
            await self._news.wait()
        deltas = list(self._pending.values())
        self._pending.clear()
        for delta in deltas:
            self._delivered[delta.choice] += len(delta.tokens)
        return deltas

    def cancel(self, choice: int, kept: int | None = None) -> None:
        if kept is not None:
            self._delivered[choice] = kept
        self._pending.pop(choice, None)
        if self.unfinished.pop(choice, None) is not None:
            self._news.set()
            self._on_cancel(self, choice)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._abandoned = bool(self.unfinished)
        self.unfinished.clear()
        self._pending.clear()
        self._news.set()
        self._on_close(self)

    def accept(self, delta: Delta, now: float) -> None:
        """Take what a group made. A choice that only leaves its group stays unfinished."""
        choice = delta.choice
        output = self.unfinished.get(choice)
        if output is None:
            return
        if delta.finish in _LEAVING:
            delta.finish = None
            if not delta.tokens:
                return
        elif delta.finish is Finish.CANCELLED:
            delta.finish, delta.error = Finish.ERROR, "the group cancelled the request"
        delta.request_id = self.request.request_id
        self.last_token_at = now
        if choice in self._begun:
            delta.cached_tokens = delta.prompt_scores = None  # repeated by a resumed choice
        elif delta.cached_tokens is not None:
            self._begun.add(choice)
            if choice == 0 or self.first_token_at is None:
                self.cached_tokens = delta.cached_tokens
            if self.first_token_at is None:
                self.first_token_at = now
        if delta.finish is None:
            output += delta.tokens
        else:
            del self.unfinished[choice]
            self.error = self.error or delta.error
        pending = self._pending.setdefault(choice, delta)
        if pending is not delta:
            _extend(pending, delta)
        self._news.set()

    def fail(self, message: str, now: float) -> None:
        for choice in list(self.unfinished):
            self.accept(Delta("", choice, [], Finish.ERROR, error=message), now)

    def known_tokens(self) -> list[int]:
        """The prompt and one choice's output: what a group that continues should have cached."""
        output = next(iter(self.unfinished.values()))
        if not output:
            return self.request.prompt
        tokens = self.request.prompt[:]
        tokens.extend(output)
        return tokens

    @property
    def known(self) -> int:
        """How many `known_tokens` there are."""
        return len(self.request.prompt) + len(next(iter(self.unfinished.values())))

    def submit(self, wire_id: str) -> Submit:
        """The message that starts the request, or continues it from where it has got to."""
        request = replace(self.request, request_id=wire_id)
        if self.fresh:
            return Submit(request)
        request = replace(request, priority=min(request.priority, _RESUMED_PRIORITY))
        if not self.scores_prompt:
            # Scoring the prompt again would forbid reusing it.
            request = replace(request, sampling=replace(request.sampling, prompt_logprobs=None))
        return Submit(request, resume=self.unfinished)


def _extend(pending: Delta, delta: Delta) -> None:
    pending.tokens += delta.tokens
    pending.accepted_drafts += delta.accepted_drafts
    pending.rejected_drafts += delta.rejected_drafts
    if pending.scores is None:
        pending.scores = delta.scores
    elif delta.scores:
        pending.scores += delta.scores
    pending.finish, pending.error = delta.finish, delta.error
