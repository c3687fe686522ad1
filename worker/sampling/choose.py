"""Picks each row's token from edited logits, exchanging no more than its sampler needs.

A pick is three float32 numbers, as a winner of `Scan` is. The first is not finite if the row held a
NaN or an infinity, or allowed no token. The last is the token, which is a valid id even then.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from kvmesh.worker.sampling.candidates import CandidateExchange
from kvmesh.worker.sampling.cutoff import Unranked
from kvmesh.worker.sampling.filters import FILTERS, Ranking, TopK, TopP
from kvmesh.worker.sampling.interface import LogitsReturnPolicy, PolicyCounts
from kvmesh.worker.sampling.noise import gumbel
from kvmesh.worker.sampling.rows import Part, RowState
from kvmesh.worker.sampling.sampler import SequenceSampler

_CANDIDATES = 256  # for top_p and min_p, where no top_k says how many can matter
_MORE_CANDIDATES = 4096  # a second try, still far cheaper than sorting the vocabulary
# Both bound the working memory: of sorting whole rows, and of a rank's share of a selection.
_SORTED_AT_ONCE = 2**22
SELECTED_AT_ONCE = 2**24

# A step's logits, which it may overwrite, and whether its samplers move on, or which do -> picks
Choose = Callable[[Tensor, Tensor | bool], Tensor]


class _Settings:
    """A part's temperatures and filters, which stay the same from step to step."""

    def __init__(self, state: RowState, part: Part) -> None:
        self.part = part
        self._state = state
        self._groups: dict[int, list[_Settings]] = {}
        self.temperatures = part.gather(state.temperatures)
        used = {kind for sampler in part.samplers for kind in sampler.filters}
        values = zip(FILTERS, part.gather(state.filters).split(1, 1), strict=True)
        self.filters = {kind: each for kind, each in values if kind in used}
        self.top_k = max(sampler.top_k for sampler in part.samplers)
        self.needs_mass = any(TopP in s.filters and TopK not in s.filters for s in part.samplers)

    def narrow(self, members: Sequence[int]) -> "_Settings":
        return _Settings(self._state, self.part.narrow(members))

    def groups(self, size: int) -> list["_Settings"]:
        members = range(len(self.part.samplers))
        if len(members) <= size:
            return [self]
        if size not in self._groups:
            self._groups[size] = [self.narrow(members[at : at + size]) for at in members[::size]]
        return self._groups[size]


_Method = Callable[[_Settings, Tensor], Tensor]


class Chooser:
    def __init__(self, exchange: CandidateExchange, state: RowState, counts: PolicyCounts) -> None:
        self._exchange, self._state, self._counts = exchange, state, counts
        self._scan, self._shard = exchange.scan, exchange.shard

    def bind(self, step: Part) -> Choose:
        """How to choose for these samplers, for as long as they keep their rows."""
        picks_of = self._picker(step)

        def choose(logits: Tensor, moves: Tensor | bool) -> Tensor:
            picks = picks_of(logits)
            if moves is not False:
                self._state.advance(
                    step, picks.select(1, 2).int(), None if moves is True else moves
                )
            return picks

        return choose

    def _picker(self, step: Part) -> Callable[[Tensor], Tensor]:
        by_method: dict[_Method, list[int]] = {}
        for place, sampler in enumerate(step.samplers):
            by_method.setdefault(self._method(sampler), []).append(place)
        if len(by_method) == 1:
            return partial(next(iter(by_method)), _Settings(self._state, step))
        methods = [
            (method, _Settings(self._state, step.narrow(places)))
            for method, places in by_method.items()
        ]

        def choose(logits: Tensor) -> Tensor:
            picks = logits.new_empty((len(logits), 3))
            for method, own in methods:
                picks.index_copy_(0, own.part.place_index, method(own, logits))
            return picks

        return choose

    def _method(self, sampler: SequenceSampler) -> _Method:
        if not sampler.filters:
            return self._plain if sampler.temperature else self._greedy
        full = sampler.policy is LogitsReturnPolicy.FULL_LOGITS
        if sampler.top_k and not full:
            return self._top_k
        if not self._scan.may_read:
            return self._cut_off
        return self._sorted if full else self._widening

    def _greedy(self, own: _Settings, logits: Tensor) -> Tensor:
        return self._exchange.best(self._scan.greedy(logits, own.part))

    def _plain(self, own: _Settings, logits: Tensor) -> Tensor:
        return self._race(own, own.part.of(logits))

    def _top_k(self, own: _Settings, logits: Tensor) -> Tensor:
        return self._among_best(own, logits, own.top_k)

    def _cut_off(self, own: _Settings, logits: Tensor) -> Tensor:
        """For filters that may keep any number of tokens, where the host cannot see how many."""
        collectives, picks = self._exchange.collectives, []
        size = max(1, SELECTED_AT_ONCE * collectives.size // self._shard.vocab_size)
        for group in own.groups(size):
            rows = Unranked(collectives, group.part.of(logits), group.temperatures)
            for kind, values in group.filters.items():
                rows.drop(kind.cut(rows, values))
            picks.append(torch.cat([rows.peaks, self._race(group, rows.logits)[:, 1:]], 1))
        return torch.cat(picks)

    def _widening(self, own: _Settings, logits: Tensor) -> Tensor:
        """For the same filters, where it can: a few candidates, then more if they are needed."""
        picks = self._among_best(own, logits, _CANDIDATES)
        if self._shard.vocab_size > 4 * _MORE_CANDIDATES:
            self._retry(own, logits, picks, partial(self._among_best, count=_MORE_CANDIDATES))
        fallbacks = self._retry(own, logits, picks, self._sorted)
        if fallbacks:
            self._counts.fallbacks += fallbacks
            self._counts.samples -= Counter({LogitsReturnPolicy.TOP_CANDIDATES: fallbacks})
            self._counts.samples[LogitsReturnPolicy.FULL_LOGITS] += fallbacks
        return picks

    def _retry(
        self,
        own: _Settings,
        logits: Tensor,
        picks: Tensor,
        method: _Method,
    ) -> int:
        """Choose again for the rows whose candidates were too few, and count them."""
        again = picks.numpy()[:, 1].nonzero()[0].tolist()
        if again:
            picks[again] = method(own.narrow(again), logits)
        return len(again)

    def _sorted(self, own: _Settings, logits: Tensor) -> Tensor:
        vocab_size = self._shard.vocab_size
        groups = own.groups(max(1, _SORTED_AT_ONCE // vocab_size))
        return torch.cat([self._among_best(group, logits, vocab_size) for group in groups])

    def _race(self, own: _Settings, logits: Tensor) -> Tensor:
        keys = self._scan.keys(self._state, own.part)
        return self._exchange.best(self._scan.race(logits, own.temperatures, keys))

    def _among_best(self, own: _Settings, logits: Tensor, count: int) -> Tensor:
        """Picks whose second number says whether the filters might keep more than `count`."""
        temperatures = own.temperatures
        best = self._exchange.top(
            own.part.of(logits), count, temperatures if own.needs_mass else None
        )
        scaled = (best.logits - best.peaks).div_(temperatures)
        ranking, kept = Ranking(scaled.exp(), best.mass), scaled > -torch.inf
        for kind, values in own.filters.items():
            kept &= kind.keep(ranking, values)
        keys = self._scan.keys(self._state, own.part)
        scores = gumbel(self._scan.codes.take(best.tokens), keys).add_(scaled)
        places = scores.masked_fill_(~kept, -torch.inf).argmax(1, keepdim=True)
        too_few = kept[:, -1:] & (kept.shape[1] < self._shard.vocab_size)
        return torch.cat([best.peaks, too_few, best.tokens.gather(1, places)], 1)
