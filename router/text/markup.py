"""Puts texts into a template as they are given, for models that embed or rerank through one."""

from collections.abc import Mapping, Sequence
from typing import Any

from kvmesh.cluster.cache.key import CacheKey
from kvmesh.cluster.errors import RequestError
from kvmesh.router.text.encoder import ChatEncoder, find_markers
from kvmesh.router.text.quoting import Quoter, unguarded
from kvmesh.router.text.template import Template, TemplateRefusal
from kvmesh.router.text.tokenizer import Tokenizer


class Markup:
    """As in a chat, only the template writes markers."""

    def __init__(
        self, source: str, tokenizer: Tokenizer, variables: Mapping[str, Any], in_parts: bool
    ) -> None:
        self._template = Template(source, {**tokenizer.named, **variables})
        markers = find_markers(tokenizer, source)
        self.encoder = ChatEncoder(tokenizer, markers)
        self._quoter, self._in_parts = Quoter(markers, True), in_parts

    def tokens(
        self, turns: Sequence[tuple[str, str]], key: CacheKey, limit: int, param: str
    ) -> list[int] | None:
        """Each turn is a role and a text. None if they are far over `limit` tokens."""
        quoted = ((role, self._quoter.text(text)) for role, text in turns)
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if self._in_parts else text}
            for role, text in quoted
        ]
        try:
            return self.encoder.encode(self._template.render({"messages": messages}), key, limit)
        except TemplateRefusal as refusal:
            message = f"The model's template refused '{param}': {unguarded(str(refusal))}"
            raise RequestError(message, param=param) from refusal
