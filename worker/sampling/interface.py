"""What the engine needs from sampling. Nothing here imports torch, so the scheduler can use it."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING, Protocol, TypeVar

from msgspec import Struct

from kvmesh.cluster.protocol.request import SamplingParams, TokenScore

if TYPE_CHECKING:
    from torch import Tensor

T_co = TypeVar("T_co", covariant=True)
# As `Kernels.record`, of a back end that has recordings.
Record = Callable[[Callable[[int], "Tensor"], int], Callable[[int], "Tensor"]]


class LogitsReturnPolicy(IntEnum):
    """How little the ranks may exchange to sample one sequence's token."""

    ONE_CANDIDATE = 0  # greedy or plain temperature, under an optional mask and penalties
    TOP_CANDIDATES = 1  # with the log-sum-exp; where they might not decide, more is exchanged
    FULL_LOGITS = 2


class Stage(Protocol):
    """One step of a sampler's chain: a bias, a penalty, a grammar, a filter."""

    @property
    def name(self) -> str: ...


class Sampler(Protocol):
    """One sequence's sampling state. Every rank keeps its own, and they stay equal."""

    @property
    def chain(self) -> Sequence[Stage]: ...

    @property
    def policy(self) -> LogitsReturnPolicy: ...

    @property
    def ready(self) -> bool:
        """False while its grammar is still being built, away from the step loop."""

    def forced(self) -> list[int]:
        """The tokens of any text that its grammar forces next. Only with no step in flight."""


class Sampled(Struct, gc=False):
    """What one sequence gained in one step."""

    tokens: list[int]  # accepted drafts, then one more; empty if it failed at once
    scores: list[TokenScore] | None = None  # one for each token
    complete: bool = False  # its grammar allows nothing after the last token
    error: str | None = None  # it failed after `tokens`: NaN logits, or a grammar that failed


class Readback(Protocol[T_co]):
    """A copy from the device that is under way."""

    def result(self) -> T_co:
        """Waits for this copy, and for no later work. It may be called again."""


@dataclass
class PolicyCounts:
    """Rows of logits sampled so far, by the policy that decided them."""

    samples: Counter[LogitsReturnPolicy] = field(default_factory=Counter)
    fallbacks: int = 0  # of the samples from full logits, those that tried top candidates first
    replayed: int = 0  # of all samples, those that came from a recording


class BatchSampler(Protocol):
    """Samples for a whole step. `sample` and `score` are collective, and equal on every rank.

    Steps may be sampled before earlier ones are read. Every rank reads them all, oldest first.
    """

    counts: PolicyCounts

    @property
    def last_tokens(self) -> "Tensor":
        """int32 [rows] on the device: each row's latest token. A failed row's is a valid id too."""

    def new_sampler(
        self, params: SamplingParams, choice: int, prompt: Sequence[int], output: Sequence[int]
    ) -> Sampler:
        """A sampler that has sampled `output`. Never blocks. It keeps `prompt`, and copies none."""

    def release(self, sampler: Sampler) -> None: ...

    def take_rows(self, taken: Sequence[tuple[Sampler, int]]) -> None:
        """Each sampler starts, or resumes, in that row, and whoever had the row loses it.

        It goes on after all the tokens that it has returned, which must have been read.
        """

    def prepare(self, samplers: Sequence[Sampler]) -> None:
        """Called before the forward pass, to start the masks that can start. Never waits."""

    def sample(
        self,
        logits: "Tensor",
        samplers: Sequence[Sampler],
        drafts: Sequence[Sequence[int]] | None = None,
        drafted: "Tensor | None" = None,
    ) -> Readback[list[Sampled]]:
        """Sample from this rank's [n, shard], which may be overwritten, and move the samplers on.

        Sampler i has 1 + len(drafts[i]) consecutive rows. A row counts only while all the samples
        before it equalled their drafts. Sampling a sequence past its end harms no other.
        `drafted` are tokens on the device, which stand in for the negative ids of `drafts`.
        """

    def record(
        self, head: Callable[["Tensor"], "Tensor"], hidden: "Tensor", record: Record
    ) -> None:
        """Let `replay` serve. Collective. It keeps `hidden`, a row for each sampler."""

    def replay(
        self, hidden: "Tensor", samplers: Sequence[Sampler]
    ) -> Readback[list[Sampled]] | None:
        """`sample` from the recorded head's logits, unless that needs more than a recording has."""

    def guess(self, logits: "Tensor", samplers: Sequence[Sampler], ahead: int) -> "Tensor":
        """int32 [n] on the device: what `sample` would give `ahead` tokens on. Nothing moves.

        It has that position's noise, so a draft model that nearly agrees draws the same token.
        Stages that need the tokens in between see none, or are left out.
        """

    def score(
        self, logits: "Tensor", targets: Sequence[int], top: int
    ) -> Readback[list[TokenScore]]:
        """The score of `targets[i]` under row i, with `top` alternatives. NaN rows score NaN."""

    def close(self) -> None:
        """Stop the threads that work on grammars."""
