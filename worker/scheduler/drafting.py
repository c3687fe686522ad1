"""The seam through which steps get drafts. By itself it gives none; see `worker/speculative`."""

from collections.abc import Container, Iterable, Sequence

from kvmesh.worker.scheduler.plan import StepPlan
from kvmesh.worker.scheduler.sequence import BatchSeq


class Drafting:
    def waiting(self, running: Sequence[BatchSeq]) -> Container[BatchSeq]:
        """The sequences that sit out the next step, to have drafts in a later one."""
        return ()

    def propose(
        self, ready: Sequence[BatchSeq], batch: int, rows: int
    ) -> Iterable[tuple[BatchSeq, list[int]]]:
        """At most `rows` draft tokens for the `ready` ones of a `batch` of decoding sequences.

        Those have no step in flight. A draft ends before its sequence's last allowed token.
        """
        return ()

    def gained(self, seq: BatchSeq, tokens: Sequence[int], drafts: int) -> None:
        """A step that verified that many drafts has given the sequence these tokens."""

    def stepped(self, plan: StepPlan, seconds: float) -> None:
        """A step has been committed."""

    def ended(self, seq: BatchSeq) -> None:
        """It gets no more tokens."""

    def clear(self, prefix: bytes) -> None:
        """Forget the text whose roots begin so."""
