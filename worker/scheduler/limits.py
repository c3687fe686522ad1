"""The bounds on a group's sequences and steps."""

from dataclasses import dataclass

# Drafts fill a step only up to this many rows. By then a row costs about what it could gain.
_ROWS_WITH_DRAFTS = 256


@dataclass(frozen=True)
class Limits:
    max_model_len: int
    max_seqs: int
    step_tokens: int
    depth: int = 1  # steps in flight
    drafts: int = 0  # draft tokens for one sequence in a step
    stages: int = 1
    adapter_slots: int = 0

    @property
    def decode_rows(self) -> int:
        """The most rows of logits in a step."""
        wanted = self.max_seqs * (1 + self.drafts)
        return max(self.max_seqs, min(wanted, _ROWS_WITH_DRAFTS, self.step_tokens))

    @property
    def ring(self) -> int:
        """The positions that a step with drafts involves: those it feeds, and the one before."""
        return self.drafts + 2 if self.drafts else 1
