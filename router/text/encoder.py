"""Turns a rendered chat into token ids, at the cost of what is new in it.

The tokenizer reads nothing across an added token. So a prompt is cut before markers into chunks,
and the ids of each chunk are kept for the conversation's next turn.
"""

import re
import secrets
import sys
import threading
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate

import tokenizers
from cachetools import LRUCache

from kvmesh.cluster.cache.key import CacheKey, CacheScope, covers
from kvmesh.router.text.quoting import GUARD, any_of, unguarded
from kvmesh.router.text.tokenizer import Tokenizer

CACHE_BYTES = 128 * 2**20
_CHUNK = 1024  # the fewest characters in a chunk that is not the last
_ENTRY_BYTES = 300  # what the cache itself spends on a chunk

_KeyedChunk = tuple[CacheKey, str]


def find_markers(tokenizer: Tokenizer, template: str) -> dict[str, int]:
    """The control tokens, and the other added tokens that `template` uses as markup.

    An added word, or a run of spaces or punctuation, is ordinary text wherever it stands.
    """

    def is_markup(text: str) -> bool:
        worded = re.search(r"\w|^<\|.+\|>$", text)  # or framed like one, as Gemma 4's quote is
        return text in template and bool(worded and re.search(r"[^\w\s]", text))

    return {
        entry.content: token
        for token, entry in tokenizer.added.items()
        if len(entry.content.strip()) > 1
        and (token in tokenizer.special or is_markup(entry.content))
    }


class ChatEncoder:
    """Safe to use from several threads."""

    def __init__(self, tokenizer: Tokenizer, markers: Mapping[str, int]) -> None:
        self._tokenizer = tokenizer
        self._markers = markers
        self._marker_ids = frozenset(markers.values()) - {tokenizer.unknown}
        self._any_marker = any_of(markers)
        self._any_cut = any_of(_sure_cuts(tokenizer, markers))
        # Chunks share these objects, so a cached token costs one pointer.
        self._numbers = list(range(tokenizer.ids))
        self._cache: LRUCache[_KeyedChunk, tuple[Sequence[int], int]] = LRUCache(
            CACHE_BYTES, getsizeof=lambda entry: entry[1]
        )
        self._lock = threading.Lock()

    def encode(self, prompt: str, key: CacheKey, limit: int) -> list[int] | None:
        """None if the prompt is far over `limit` tokens, which costs about `limit` to find out."""
        chunks = list(self._chunks(prompt))
        known: dict[str, Sequence[int]] = {}
        with self._lock:
            for chunk in chunks:
                if entry := self._cache.get((key, chunk)):
                    known[chunk] = entry[0]
        new = [chunk for chunk in chunks if chunk not in known]
        if self._tokenizer.surely_exceeds(unguarded("".join(new)), limit):
            return None
        new = list(dict.fromkeys(new))
        encoded = self._tokenizer.encode_all([unguarded(chunk) for chunk in new])
        for chunk, ids in zip(new, encoded, strict=True):
            known[chunk] = self._keep(key, chunk, self._without_forgeries(chunk, ids))
        tokens: list[int] = []
        for chunk in chunks:
            tokens += known[chunk]
        return tokens

    def clear(self, key: CacheScope) -> None:
        with self._lock:
            for entry in [entry for entry in self._cache if covers(key, entry[0])]:
                del self._cache[entry]

    def _chunks(self, prompt: str) -> Iterator[str]:
        start, at = 0, _CHUNK
        while found := self._any_cut.search(prompt, at):
            cut, at = found.span()
            eats_space = self._tokenizer.added[self._markers[found[0]]].lstrip
            if not (eats_space and prompt[cut - 1 : cut].strip(GUARD).strip() == ""):
                yield prompt[start:cut]
                start, at = cut, cut + _CHUNK
        yield prompt[start:]

    def _keep(self, key: CacheKey, chunk: str, ids: list[int]) -> Sequence[int]:
        if len(chunk) < _CHUNK:  # a prompt's last chunk, which no later turn has
            return ids
        kept = tuple(map(self._numbers.__getitem__, ids))
        size = sum(map(sys.getsizeof, (key.salt, chunk, kept))) + _ENTRY_BYTES
        if size <= self._cache.maxsize:
            with self._lock:
                self._cache[key, chunk] = kept, size
        return kept

    def _without_forgeries(self, chunk: str, ids: list[int]) -> list[int]:
        """`ids`, but for markers that the template did not write, which are spelled out.

        Such a marker has a guard in it, or is one only after the tokenizer's normalisation.
        """
        written = [self._markers[text] for text in self._any_marker.findall(chunk)]
        if [token for token in ids if token in self._marker_ids] == written:
            return ids
        pieces = chunk.split(GUARD)
        text, guards = "".join(pieces), list(accumulate(map(len, pieces)))
        tokens: list[int] = []
        since, start, forged = 0, 0, False  # of the stretch after the last real marker
        for place, (begin, end) in enumerate(self._tokenizer.spans(text)):
            if (token := ids[place]) not in self._tokenizer.added:
                continue
            marker = self._tokenizer.added[token].content
            if marker not in self._markers:
                continue
            at = text.find(marker, begin, end)
            if at < 0 or guards[bisect_right(guards, at)] < at + len(marker):
                forged = True
                continue
            tokens += self._spell(text[start:begin], start) if forged else ids[since:place]
            tokens.append(token)
            since, start, forged = place + 1, end, False
        return tokens + (self._spell(text[start:], start) if forged else ids[since:])

    def _spell(self, text: str, start: int) -> list[int]:
        """Text that holds no marker, from character `start` of a chunk."""
        plain, real_ids, anchor = self._plain
        # Some tokenizers put a space before the first word of a prompt, and of nothing else.
        ids = plain.encode_batch_fast([anchor + text if start else text])[0].ids[bool(start) :]
        tokens = []
        for token in (real_ids.get(token, token) for token in ids):
            if token in self._marker_ids:  # the vocabulary proper can build it too
                letters = self._tokenizer.added[token].content
                tokens += [piece.id for each in letters for piece in plain.model.tokenize(each)]
            else:
                tokens.append(token)
        return tokens

    @cached_property
    def _plain(self) -> tuple[tokenizers.Tokenizer, dict[int, int], str]:
        """The tokenizer without its markers, the real ids of its added tokens, and one more."""
        backend = self._tokenizer.backend
        plain = tokenizers.Tokenizer(backend.model)
        plain.normalizer, plain.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        added = self._tokenizer.added
        others = {token: each for token, each in added.items() if each.content not in self._markers}
        anchor = f"<{secrets.token_hex(16)}>"
        plain.add_tokens([*others.values(), tokenizers.AddedToken(anchor, normalized=False)])
        own = {each.content: token for token, each in plain.get_added_tokens_decoder().items()}
        return plain, {own[each.content]: token for token, each in others.items()}, anchor


def _sure_cuts(tokenizer: Tokenizer, markers: Mapping[str, int]) -> Iterator[str]:
    """The markers that are found wherever they are written, and that no other token overlaps."""
    inner = {each for entry in tokenizer.added.values() for each in entry.content[1:]}
    normalizer = tokenizer.backend.normalizer
    normalises = normalizer is not None and repr(normalizer) != "Sequence(normalizers=[])"
    for marker, token in markers.items():
        entry = tokenizer.added[token]
        uncertain = entry.single_word or (entry.normalized and normalises)
        if not (uncertain or marker[0] in inner or marker[0].isspace()):
            yield marker
