"""Token scores as OpenAI's dialects show them."""

from msgspec import Struct

from kvmesh.cluster.protocol.request import TokenScore
from kvmesh.router.text.tokenizer import Tokenizer

_FLOOR = -9999.0  # JSON cannot write minus infinity


class TopLogprob(Struct):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class RankedLogprob(Struct):
    logprob: float
    rank: int | None  # from 1; None if it is not among the alternatives
    decoded_token: str


PromptLogprobs = list[dict[str, RankedLogprob] | None]  # as vLLM's: for each token, by token id


class TokenNamer:
    """Names tokens, so that two with different bytes never share a name."""

    def __init__(self, tokenizer: Tokenizer | None, as_ids: bool = False) -> None:
        self._tokenizer = tokenizer
        self._as_ids = as_ids

    def _bytes(self, token: int) -> bytes:
        return self._tokenizer.token_bytes(token) if self._tokenizer else b""

    def name(self, token: int) -> str:
        data = self._bytes(token)
        if self._as_ids or not data:
            return f"token_id:{token}"
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def by_name(self, token: int, score: TokenScore, top: int | None) -> dict[str, float]:
        """The likeliest tokens, and the token itself."""
        named: dict[str, float] = {}
        for other, logprob in (*score.top[:top], (token, score.logprob)):
            named.setdefault(self.name(other), finite(logprob))
        return named

    def by_id(self, token: int, score: TokenScore, top: int) -> dict[str, RankedLogprob]:
        """The token itself, and then the likeliest."""
        ranks = {other: rank for rank, (other, _) in enumerate(score.top, 1)}
        return {
            str(other): RankedLogprob(finite(logprob), ranks.get(other), self.name(other))
            for other, logprob in ((token, score.logprob), *score.top[:top])
        }

    def listed(self, tokens: list[int], scores: list[TokenScore]) -> list[TokenLogprob]:
        return [
            TokenLogprob(
                *self._entry(token, score.logprob),
                [TopLogprob(*self._entry(*other)) for other in score.top],
            )
            for token, score in zip(tokens, scores, strict=True)
        ]

    def _entry(self, token: int, logprob: float) -> tuple[str, float, list[int]]:
        return self.name(token), finite(logprob), list(self._bytes(token))


def finite(logprob: float) -> float:
    return max(logprob, _FLOOR)
