"""Drafts from the earlier prompts and replies of a cache key, in a fixed amount of memory.

The texts are kept whole, and the oldest go first. A hash table gives the latest place of each run
of a few tokens. It is only a hint: a place counts once its key and its tokens have been compared.
"""

from bisect import bisect_right
from dataclasses import dataclass
from operator import attrgetter

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from kvmesh.cluster.cache.hashing import TOKEN_BYTES
from kvmesh.worker.scheduler.sequence import BatchSeq
from kvmesh.worker.speculative.copying import Copying, Place, Text, matched_before
from kvmesh.worker.speculative.interface import Guesser, Proposer

MOST_TOKENS = 2**21
_RUNS = (32, 8, 4, 2)  # the lengths of the runs that are hashed
_LONGEST_TEXT = 2**16  # hashing more would be a pause between two steps
_TEXT_COST = 64  # in tokens, for the objects around each text
_SLOTS_PER_TOKEN = 4
_FACTORS = np.random.default_rng(0).integers(2**64, size=max(_RUNS), dtype=np.uint64) | np.uint64(1)


@dataclass(slots=True)
class _Kept:
    root: bytes
    start: int  # its first token's number among all that were ever kept
    tokens: bytearray  # emptied when it goes, so that nobody goes on copying it


class Suffix(Proposer):
    def __init__(self, most_tokens: int = MOST_TOKENS) -> None:
        self._most_tokens = most_tokens
        bits = (most_tokens * _SLOTS_PER_TOKEN - 1).bit_length()
        self._table = np.zeros(2**bits, np.uint32)  # the low bits of a token's number
        self._shift = np.uint64(64 - bits)
        self._texts: list[_Kept] = []
        self._end = 0

    def guesser(self, seq: BatchSeq) -> Guesser:
        return Copying(seq.hashes.packed, lambda: self._find(seq.hashes.root, seq.hashes.packed))

    def ended(self, seq: BatchSeq) -> None:
        if seq.cleared or not seq.out:
            return
        seq.hash_output()
        # What was cached has been kept before, and so has the prompt of another choice.
        fresh = (seq.cached_tokens or 0) - max(_RUNS)
        first = max(0, fresh, seq.known - min(_LONGEST_TEXT, self._most_tokens - _TEXT_COST))
        kept = _Kept(seq.hashes.root, self._end, bytearray(seq.hashes.between(first, seq.known)))
        tokens = np.frombuffer(bytes(kept.tokens), "<u4")[:-1].astype(np.uint64)
        for run in (run for run in _RUNS if run <= len(tokens)):
            sums = sliding_window_view(tokens, run) @ _FACTORS[run - 1 :: -1]
            following = np.arange(kept.start + run, kept.start + len(tokens) + 1)
            self._table[self._slots(kept.root, sums)] = following.astype(np.uint32)
        self._texts.append(kept)
        self._end += seq.known - first + _TEXT_COST
        gone = bisect_right(self._texts, self._end - self._most_tokens - 1, key=_start)
        for old in self._texts[:gone]:
            old.tokens.clear()
        del self._texts[:gone]

    def clear(self, prefix: bytes) -> None:
        for kept in self._texts:
            if kept.root.startswith(prefix):
                kept.tokens.clear()
        self._texts = [kept for kept in self._texts if kept.tokens]

    def _find(self, root: bytes, text: Text) -> Place | None:
        tail = np.frombuffer(text[-max(_RUNS) * TOKEN_BYTES :], "<u4")[::-1]
        sums = np.cumsum(tail * _FACTORS[: len(tail)])
        runs = [run for run in _RUNS if run <= len(tail)]
        hints = self._table[self._slots(root, sums[[run - 1 for run in runs]])].tolist()
        for run, hint in zip(runs, hints, strict=True):
            number = self._end - (self._end - hint) % 2**32
            if after := bisect_right(self._texts, number, key=_start):
                kept = self._texts[after - 1]
                at = (number - kept.start) * TOKEN_BYTES
                if kept.root == root and at < len(kept.tokens):
                    matched = matched_before(kept.tokens, at, text)
                    if matched >= run:
                        return Place(kept.tokens, at, matched)
        return None

    def _slots(self, root: bytes, sums: NDArray[np.uint64]) -> NDArray[np.uint64]:
        return (sums + np.uint64(int.from_bytes(root[-8:]))) >> self._shift


_start = attrgetter("start")
