"""Guesses that a sequence is copying some text: finds its place there, and follows it.

Texts are packed tokens, so that searching them is a search for bytes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np

from kvmesh.cluster.cache.hashing import TOKEN_BYTES
from kvmesh.worker.cache.spans import common_tokens
from kvmesh.worker.speculative.interface import Guess, Prior

Text = bytes | bytearray

_LONGEST_MATCH = 64  # tokens; a longer one is no better evidence
_STEADY = 8  # a copy of this many tokens is followed without looking for a better one
# After an edit, a copy usually goes on within this many tokens: of the reply, and of its source.
_EDIT_TOKENS = 48

# About as SmolLM2-360M's replies bear them out, on edits, agents' tasks and chat.
FOUND: Prior = (0.3, 0.13, 0.45, 0.75, 0.85, 0.93, 0.97)
RESUMED: Prior = (0.5, 0.35, 0.65, 0.83, 0.9, 0.97)


@dataclass(slots=True)
class Place:
    source: Text
    at: int  # the byte where the guess begins
    matched: int  # tokens before that, which the sequence also ends in
    prior: Prior = FOUND


def matched_before(source: Text, at: int, text: Text) -> int:
    """How many tokens `text` ends in that `source` has before byte `at`."""
    size = min(at, len(text), _LONGEST_MATCH * TOKEN_BYTES)
    theirs, ours = source[at - size : at], text[len(text) - size :]
    return common_tokens(bytes(theirs[::-1]), bytes(ours[::-1]))


def longest_match(source: Text, text: Text, start: int, end: int, latest: bool) -> Place | None:
    """Where `source[start:end]` has the most of the end of `text`: the latest, or the earliest."""
    best, wanted = None, TOKEN_BYTES
    while wanted <= min(len(text), _LONGEST_MATCH * TOKEN_BYTES):
        tail = text[-wanted:]
        found = source.rfind(tail, start, end) if latest else source.find(tail, start, end)
        if found < 0:
            break
        at = found + wanted
        if not found % TOKEN_BYTES:
            best = Place(source, at, matched_before(source, at, text))
            wanted = (best.matched + 1) * TOKEN_BYTES
        start, end = (start, at - 1) if latest else (max(start, at + 1 - wanted), end)
    return best


class Copying:
    """A `Guesser` for the sequence whose growing text is `text`."""

    def __init__(
        self, text: bytearray, find: Callable[[], Place | None], place: Place | None = None
    ) -> None:
        self._text, self._find, self._place = text, find, place
        self._seen = len(text)  # the bytes that `_place` accounts for
        self._left: Place | None = None  # the end of the last steady copy
        self._left_at = 0

    def __call__(self, most: int) -> Guess | None:
        place = self._follow()
        if place is None or place.matched < _STEADY:
            # The first of equals wins.
            places = filter(None, (place, self._resume(), self._find()))
            place = max(
                places, key=lambda each: each.matched + (each.prior is RESUMED), default=None
            )
        self._place = place
        if place is None:
            return None
        packed = place.source[place.at : place.at + most * TOKEN_BYTES]
        tokens = np.frombuffer(packed, "<u4").tolist()
        if place.source is self._text:  # it may run into its own end, and would then repeat
            tokens = [*islice(cycle(tokens), most)]
        return Guess(tokens, place.prior, place.matched)

    def _follow(self) -> Place | None:
        """The place that it had, if the tokens since then came from there."""
        place, gained, self._seen = self._place, self._text[self._seen :], len(self._text)
        if place is None:
            return None
        right = common_tokens(bytes(place.source[place.at : place.at + len(gained)]), bytes(gained))
        place.at += right * TOKEN_BYTES
        place.matched += right
        if right * TOKEN_BYTES == len(gained) and place.at < len(place.source):
            return place
        if place.matched >= _STEADY or place.prior is RESUMED:
            self._left, self._left_at = place, self._seen
        return None

    def _resume(self) -> Place | None:
        reach = _EDIT_TOKENS * TOKEN_BYTES
        if (left := self._left) is None or self._seen > self._left_at + reach:
            return None
        end = min(left.at + reach, len(left.source) - TOKEN_BYTES)
        if place := longest_match(left.source, self._text, left.at, max(0, end), latest=False):
            place.prior = RESUMED
        return place
