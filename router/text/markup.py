"""Puts texts into a template as they are given, for models that embed or rerank through one."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

from kvmesh.cluster.cache.key import CacheKey, CacheScope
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
        self._tokenizer, self._in_parts = tokenizer, in_parts
        self._coding: tuple[Quoter, ChatEncoder] | None = None  # most models never need it
        self._lock = threading.Lock()

    def clear(self, scope: CacheScope) -> None:
        if self._coding is not None:
            self._coding[1].clear(scope)

    def tokens(
        self, turns: Sequence[tuple[str, str]], key: CacheKey, limit: int, param: str
    ) -> list[int] | None:
        """Each turn is a role and a text. None if they are far over `limit` tokens."""
        with self._lock:
            if self._coding is None:
                markers = find_markers(self._tokenizer, self._template.source)
                self._coding = Quoter(markers, True), ChatEncoder(self._tokenizer, markers)
        quoter, encoder = self._coding
        quoted = ((role, quoter.text(text)) for role, text in turns)
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if self._in_parts else text}
            for role, text in quoted
        ]
        try:
            return encoder.encode(self._template.render({"messages": messages}), key, limit)
        except TemplateRefusal as refusal:
            message = f"The model's template refused '{param}': {unguarded(str(refusal))}"
            raise RequestError(message, param=param) from refusal
