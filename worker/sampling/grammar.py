"""How far one sequence has got in its grammar, and which tokens may follow."""

from collections.abc import Sequence
from concurrent.futures import Future

from kvmesh.cluster.protocol.request import Grammar
from kvmesh.worker.sampling.matchers import Mask, Matchers


class GrammarState:
    def __init__(
        self,
        matchers: Matchers,
        grammar: Grammar,
        stop_tokens: Sequence[int],
        output: Sequence[int],
    ) -> None:
        self.complete = False
        self.error: str | None = None
        self.forced_end: int | None = None  # a stop token, once the mask allows nothing else
        self._matchers = matchers
        self._stop_tokens = stop_tokens
        self._matcher = matchers.build(grammar, output)
        # A job, and our place in it. It stays until the token that it masks has been accepted.
        self._pending: tuple[Future[list[Mask | str]], int] | None = None

    @property
    def ready(self) -> bool:
        return self._matcher.done()

    def release(self) -> None:
        if self._pending is None:  # else a job shared with other sequences waits for the matcher
            self._matcher.cancel()

    def forced(self) -> list[int]:
        """The text that must come next, in its usual tokens. A mask allows other spellings too."""
        if self._pending is not None or self._matcher.exception():
            return []
        # Asking moves a matcher on, and this rank's masks must stay those of the others.
        trial = self._matcher.result().deep_copy()
        return trial.compute_ff_tokens() if trial.compute_ff_bytes() else []

    def accept(self, token: int) -> bool:
        """Move on past a token, and say whether nothing can follow it."""
        self._pending = None
        if self.forced_end is not None:
            self.complete = True
        elif token not in self._stop_tokens:
            matcher = self._matcher.result()
            # If this fails, the next mask reports it.
            self.complete = matcher.consume_token(token) and matcher.is_stopped()
        return self.complete

    @staticmethod
    def start(states: Sequence["GrammarState"]) -> None:
        """Begin on the masks of those that know their latest token, and have none yet."""
        if idle := [state for state in states if state._pending is None]:
            job = idle[0]._matchers.masks([state._matcher for state in idle])
            for place, state in enumerate(idle):
                state._pending = job, place

    def next_mask(self) -> Mask | None:
        """With the stop tokens allowed wherever the output may end. None if the grammar failed."""
        assert self._pending is not None
        job, place = self._pending
        mask = job.result()[place]
        if isinstance(mask, str):
            self.error = mask
            return None
        ends = self._stop_tokens if mask.may_end else ()
        if not mask.may_continue:
            # Mostly `accept` sees the end coming. It cannot when the whole output is empty, or
            # when only tokens that the model lacks could follow.
            if not ends:
                self.error = "it allows no token here, and no stop token can end the output"
                return None
            self.forced_end, ends = ends[0], ends[:1]
        for token in ends:
            mask.bits[token // 8] |= 1 << token % 8
        return mask
