"""`--speculative-config`: where draft tokens come from, and how many a step may verify."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

Method = Literal["ngram", "suffix", "draft_model", "mtp"]

# A lookup's drafts cost nothing to make. A model's cost a pass each, and a head's soon go wrong.
_USUAL_TOKENS: dict[Method, int] = {"ngram": 15, "suffix": 15, "draft_model": 7, "mtp": 3}
MOST_TOKENS = 63


class SpeculativeConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    method: Method | None = None
    model: str | None = Field(default=None, min_length=1)
    revision: str | None = None
    num_speculative_tokens: int | None = Field(default=None, ge=0, le=MOST_TOKENS)

    def most_tokens(self, method: Method) -> int:
        """In one sequence's draft. Its length adapts below that."""
        asked = self.num_speculative_tokens
        return _USUAL_TOKENS[method] if asked is None else asked
