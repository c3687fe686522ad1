"""A rank's grammar work that happens away from the step loop: building matchers, computing masks.

Nothing is loaded and no thread runs until the first grammar arrives.
"""

import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par
from numpy.typing import NDArray

from kvmesh.cluster.model_files.vocabulary import Vocabulary, load_vocabulary
from kvmesh.cluster.protocol.request import Grammar

_CACHED_GRAMMARS = 64
_MAX_MASK_THREADS = 8


@dataclass(frozen=True)
class Mask:
    bits: NDArray[np.uint8]  # bit i % 8 of byte i // 8 allows token i
    may_continue: bool  # some token is allowed
    may_end: bool  # the output so far satisfies the grammar


class Matchers:
    def __init__(self, model_folder: Path, vocab_size: int, idle_cores: bool) -> None:
        """`idle_cores`: the model runs on another device, so masks may take several threads."""
        self._folder = model_folder
        self._vocab_size = vocab_size
        self._threads = min(_MAX_MASK_THREADS, os.cpu_count() or 1) if idle_cores else 1
        # Two threads, so that a slow new grammar never holds up the masks of running sequences.
        self._builder = ThreadPoolExecutor(1, "grammar-build")
        self._masker = ThreadPoolExecutor(1, "grammar-mask")
        self._fresh = lru_cache(_CACHED_GRAMMARS)(
            lambda each: self._vocabulary.matcher(each.source)
        )

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return load_vocabulary(self._folder, self._vocab_size)

    @cached_property
    def _executor(self) -> LLExecutor:
        return LLExecutor(self._threads)

    def build(self, grammar: Grammar, output: Sequence[int]) -> Future[LLMatcher]:
        """A matcher that has consumed `output`."""
        return self._builder.submit(self._build, grammar, list(output))

    def masks(self, matchers: Sequence[Future[LLMatcher]]) -> Future[list[Mask | str]]:
        """For each matcher its next mask, or why there is none. Leave them alone until then."""
        return self._masker.submit(self._masks, matchers)

    def close(self) -> None:
        self._builder.shutdown(cancel_futures=True)
        self._masker.shutdown(cancel_futures=True)

    def _build(self, grammar: Grammar, output: list[int]) -> LLMatcher:
        matcher = self._fresh(grammar).deep_copy()
        if output:
            matcher.consume_tokens(output)
        return matcher

    def _masks(self, builds: Sequence[Future[LLMatcher]]) -> list[Mask | str]:
        failures = [build.exception() for build in builds]
        built = [(build.result(), row) for row, build in enumerate(builds) if not failures[row]]
        if not built:
            return [str(failure) for failure in failures]
        words = allocate_token_bitmask(len(builds), self._vocabulary.tokenizer.vocab_size)
        fill_next_token_bitmask_par(self._executor, built, words)
        bits = words.view(np.uint8)
        whole, odd = divmod(min(self._vocabulary.size, self._vocab_size), 8)
        bits[:, whole : whole + 1] &= (1 << odd) - 1
        bits[:, whole + 1 :] = 0
        may_continue = np.asarray(words.any(1)).tolist()

        masks: list[Mask | str] = [str(failure) for failure in failures]
        for matcher, row in built:
            # A failed matcher's mask must not be used, so look for the error last.
            mask = Mask(bits[row], may_continue[row], matcher.is_accepting())
            masks[row] = matcher.get_error() if matcher.is_error() else mask
        return masks
