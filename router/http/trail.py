"""What is known of one HTTP request. Each part that handles it adds what it learns."""

from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(slots=True)
class Trail:
    """It holds no text of a prompt or a reply."""

    model: str | None = None
    adapter: str | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0

    @property
    def tokens(self) -> dict[str, int]:
        return {
            "prompt": self.prompt_tokens,
            "cached": self.cached_tokens,
            "output": self.output_tokens,
        }


current_trail: ContextVar[Trail] = ContextVar("current_trail")


def trail() -> Trail:
    """Outside a request, one that nobody reads."""
    return current_trail.get(None) or Trail()
