"""Samples a step for all its sequences: edit the logits, choose the tokens, score them, move on.

All of that is queued on the device. The host waits only for a stage that needs the latest token.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from torch import Tensor

from kvmesh.cluster.model_files.vocabulary import count_tokens
from kvmesh.cluster.protocol.request import SamplingParams, TokenScore
from kvmesh.worker.distributed.collectives import Collectives
from kvmesh.worker.distributed.topology import Topology
from kvmesh.worker.sampling.candidates import CandidateExchange
from kvmesh.worker.sampling.choose import SELECTED_AT_ONCE, Choose, Chooser
from kvmesh.worker.sampling.grammar import GrammarState
from kvmesh.worker.sampling.interface import (
    BatchSampler,
    LogitsReturnPolicy,
    PolicyCounts,
    Readback,
    Record,
    Sampled,
    Sampler,
    Stage,
)
from kvmesh.worker.sampling.matchers import Matchers
from kvmesh.worker.sampling.readback import Round, Rounds, Scores
from kvmesh.worker.sampling.rows import Part, RowState
from kvmesh.worker.sampling.sampler import SequenceSampler
from kvmesh.worker.sampling.scan import Scan
from kvmesh.worker.sampling.scan_cpu import CpuScan
from kvmesh.worker.sampling.scores import AsSampled, score_rows
from kvmesh.worker.sampling.stages.base import Apply, Edit
from kvmesh.worker.sampling.stages.bias import AllowedTokens, LogitBias, MinTokens
from kvmesh.worker.sampling.stages.grammar import GrammarMask
from kvmesh.worker.sampling.stages.penalties import CountPenalty, RepetitionPenalty
from kvmesh.worker.sampling.stages.sequences import Bans, SequenceBias
from kvmesh.worker.sampling.vocabulary import VocabShard

if TYPE_CHECKING:
    from kvmesh.worker.sampling.fused import FusedChooser, ReplayedPicks

# The order of every chain. Temperature and the filters follow.
EDITS: tuple[type[Edit], ...] = (
    LogitBias,
    SequenceBias,
    RepetitionPenalty,
    CountPenalty,
    Bans,
    MinTokens,
    AllowedTokens,
    GrammarMask,
)

_CACHED_LINEUPS = 128  # a step with drafts has one for each position


def create_batch_sampler(
    model_folder: Path,
    vocab_size: int,
    topology: Topology,
    device: torch.device,
    rows: int,
    *,
    device_path: bool = False,
    fused: bool = False,
) -> BatchSampler:
    """`device_path` gives a CPU the passes of a GPU, which never read a result.

    The CPU then does their arithmetic too, so time the host with a vocabulary of about 16 tokens.
    `fused` puts Triton's kernels in the place of most of those passes.
    """
    shard = VocabShard(vocab_size, topology.share(vocab_size), device)
    scan = Scan(shard) if device_path or fused or device.type != "cpu" else CpuScan(shard)
    return ShardedSampler(model_folder, scan, topology.tensor, rows, fused)


def sampling_bytes(rows: int, columns: int) -> int:
    """The most that sampling takes on a GPU, beside the logits that it is given."""
    logits = rows * columns
    tallies, float_copies = 5 * logits, 8 * logits  # the tallies stay, once a penalty is used
    return tallies + float_copies + max(24 * logits, 48 * min(logits, SELECTED_AT_ONCE))


@dataclass(frozen=True)
class _Lineup:
    """All that stays the same while the same samplers come in the same order."""

    step: Part
    edits: list[tuple[Edit, Part, Apply]]
    choose: Choose
    guess: Callable[[], Choose]  # bound when it is first needed
    scored: Part
    as_sampled: AsSampled | None  # for those of them that want processed logprobs
    followed: list[SequenceSampler]  # a stage of theirs needs the latest token on the host
    policies: Counter[LogitsReturnPolicy]


class ShardedSampler:
    """Implements `BatchSampler`."""

    def __init__(
        self,
        model_folder: Path,
        scan: Scan,
        collectives: Collectives,
        rows: int,
        fused: bool = False,
    ) -> None:
        self.counts = PolicyCounts()
        self._shard = shard = scan.shard
        self._state = RowState(shard, rows)
        self._edits = [kind(scan, self._state) for kind in EDITS]
        self._exchange = CandidateExchange(scan, collectives)
        self._fused: FusedChooser | None = None
        self._replayed: ReplayedPicks | None = None
        if fused:
            from kvmesh.worker.sampling import fused as kernels  # only they need Triton

            self._fused = kernels.FusedChooser(self._exchange, self._state)
        self._chooser = self._fused or Chooser(self._exchange, self._state, self.counts)
        self._guesser = self._fused or Chooser(self._exchange, self._state, PolicyCounts())
        self._matchers = Matchers(model_folder, shard.vocab_size, shard.device.type != "cpu")
        self._lineups: dict[tuple[SequenceSampler, ...], _Lineup] = {}
        self._latest: Round | None = None
        # Checkpoints round their vocabulary up; the ids past the tokenizer's have no text.
        self._first_padding = max(
            0, (count_tokens(model_folder) or shard.ids.stop) - shard.ids.start
        )

    @property
    def last_tokens(self) -> Tensor:
        return self._state.last_tokens

    def new_sampler(
        self, params: SamplingParams, choice: int, prompt: Sequence[int], output: Sequence[int]
    ) -> Sampler:
        vocab_size, grammar = self._shard.vocab_size, None
        if params.grammar is not None:
            stops = [token for token in params.stop_token_ids if token < vocab_size]
            grammar = GrammarState(self._matchers, params.grammar, stops, output)
        edits = [edit for edit in self._edits if edit.wanted(params, len(prompt), len(output))]
        return SequenceSampler(params, choice, prompt, output, vocab_size, edits, grammar)

    def release(self, sampler: Sampler) -> None:
        self._lineups.clear()
        if grammar := cast(SequenceSampler, sampler).grammar:
            grammar.release()

    @torch.inference_mode()
    def take_rows(self, taken: Sequence[tuple[Sampler, int]]) -> None:
        if not taken:
            return
        self._lineups.clear()
        by_row = {row: cast(SequenceSampler, sampler) for sampler, row in taken}
        for row, sampler in by_row.items():
            sampler.row = row
        takers = Part.of_step(self._shard, list(by_row.values()))
        self._state.take(takers)
        for edit, part in self._by_edit(takers):
            edit.take(part)

    def prepare(self, samplers: Sequence[Sampler]) -> None:
        own = cast(Sequence[SequenceSampler], samplers)
        GrammarState.start([sampler.grammar for sampler in own if sampler.grammar])

    @torch.inference_mode()
    def sample(
        self,
        logits: Tensor,
        samplers: Sequence[Sampler],
        drafts: Sequence[Sequence[int]] | None = None,
        drafted: Tensor | None = None,
    ) -> Readback[list[Sampled]]:
        own = cast(Sequence[SequenceSampler], samplers)
        if drafts is not None and any(drafts):
            return self._verify(logits, own, drafts, drafted)
        return self._round(logits, self._lineup(own), None)[0]

    @torch.inference_mode()
    def record(self, head: Callable[[Tensor], Tensor], hidden: Tensor, record: Record) -> None:
        if self._fused is not None:
            from kvmesh.worker.sampling.fused import ReplayedPicks

            self._replayed = ReplayedPicks(
                self._fused, lambda rows: self._unpadded(head(rows)), hidden, record
            )

    @torch.inference_mode()
    def replay(self, hidden: Tensor, samplers: Sequence[Sampler]) -> Readback[list[Sampled]] | None:
        if self._replayed is None:
            return None
        lineup = self._lineup(cast(Sequence[SequenceSampler], samplers))
        if lineup.edits or lineup.scored.places:
            return None
        self.counts.samples.update(lineup.policies)
        self.counts.replayed += len(samplers)
        picks = self._replayed(hidden, lineup.step)
        self._latest = Round(self._latest, lineup.step.samplers, picks, None, None)
        return self._latest

    @torch.inference_mode()
    def guess(self, logits: Tensor, samplers: Sequence[Sampler], ahead: int) -> Tensor:
        lineup = self._lineup(cast(Sequence[SequenceSampler], samplers))
        logits = self._unpadded(self._editable(logits, lineup))
        with self._state.looking_ahead(lineup.step, ahead):
            for edit, part, apply in lineup.edits:
                if not any(edit.needs_tokens(sampler.params) for sampler in part.samplers):
                    apply(logits)
            return lineup.guess()(logits, False).select(1, 2).int()

    @torch.inference_mode()
    def score(self, logits: Tensor, targets: Sequence[int], top: int) -> Readback[list[TokenScore]]:
        if not targets:
            return Scores(torch.empty(0), [])
        uploaded = self._shard.upload(targets, np.int64)
        return Scores(
            score_rows(self._exchange, logits.float(), uploaded, top), [top] * len(targets)
        )

    def close(self) -> None:
        self._matchers.close()

    def _editable(self, logits: Tensor, lineup: _Lineup) -> Tensor:
        """In float32, unless the fused kernels alone will read them."""
        untouched = self._fused and not (lineup.edits or lineup.scored.places)
        return logits if untouched else logits.float()

    def _unpadded(self, logits: Tensor) -> Tensor:
        if self._first_padding < len(self._shard.ids):
            logits[:, self._first_padding :].fill_(-torch.inf)
        return logits

    def _round(
        self, logits: Tensor, lineup: _Lineup, counted: Tensor | None
    ) -> tuple[Round, Tensor]:
        """One token for each sampler, which moves on where `counted`. Also returns the picks."""
        logits, scored = self._editable(logits, lineup), lineup.scored
        raw = logits.index_select(0, scored.place_index) if scored.places else None
        self._unpadded(logits)
        _catch_up(lineup.followed)
        for _, _, apply in lineup.edits:
            apply(logits)
        self.counts.samples.update(lineup.policies)
        edited = lineup.as_sampled.copy(logits) if lineup.as_sampled else None
        picks = lineup.choose(logits, True if counted is None else counted)
        for edit, part, _ in lineup.edits:
            edit.advance(part, picks.select(1, 2).int(), counted)
        scores = None
        if raw is not None:
            tokens = picks.select(1, 2).int()
            if lineup.as_sampled and edited is not None:
                lineup.as_sampled.put(edited, tokens, raw)
            tops = [sampler.params.logprobs or 0 for sampler in scored.samplers]
            scores = Scores(score_rows(self._exchange, raw, scored.of(tokens), max(tops)), tops)
        self._latest = Round(self._latest, lineup.step.samplers, picks, scores, counted)
        for sampler in lineup.followed:
            sampler.unread = self._latest
        return self._latest, picks

    def _verify(
        self,
        logits: Tensor,
        samplers: Sequence[SequenceSampler],
        drafts: Sequence[Sequence[int]],
        drafted: Tensor | None,
    ) -> Rounds:
        """A round for each position, among the samplers whose drafts reach it."""
        upload, lengths = self._shard.upload, np.array([len(draft) for draft in drafts])
        starts = np.cumsum(lengths + 1) - lengths - 1
        tokens = np.array([token for draft in drafts for token in (*draft, np.nan)], np.float32)
        expected = upload(tokens, np.float32)
        if drafted is not None:
            expected.index_copy_(0, upload(np.flatnonzero(tokens < 0), np.int64), drafted.float())
        alive = torch.ones(len(samplers), dtype=torch.bool, device=logits.device)
        rounds = []
        for depth in range(lengths.max() + 1):
            places = np.flatnonzero(lengths >= depth).tolist()
            index, rows = upload(places, np.int64), upload(starts[places] + depth, np.int64)
            lineup = self._lineup([samplers[place] for place in places])
            counted = alive.index_select(0, index)
            if depth and lineup.followed:
                _catch_up(lineup.followed)
                ended = [bool(s.grammar and s.grammar.complete) for s in lineup.step.samplers]
                counted &= ~upload(ended, np.bool_)
            readback, picks = self._round(logits.index_select(0, rows), lineup, counted)
            agreed = picks[:, 0].isfinite() & (picks[:, 2] == expected.index_select(0, rows))
            alive.index_copy_(0, index, counted & agreed)
            rounds.append((places, readback))
            if self._exchange.scan.may_read and not alive.numpy().any():
                break
        return Rounds(rounds)

    def _lineup(self, samplers: Sequence[SequenceSampler]) -> _Lineup:
        key = tuple(samplers)
        if (lineup := self._lineups.get(key)) is None:
            if len(self._lineups) == _CACHED_LINEUPS:
                self._lineups.clear()
            lineup = self._lineups[key] = self._line_up(Part.of_step(self._shard, key))
        return lineup

    def _line_up(self, step: Part) -> _Lineup:
        samplers = step.samplers
        assert all(sampler.row >= 0 for sampler in samplers), "a sampler has taken no row"
        edits = [(edit, part, edit.bind(part)) for edit, part in self._by_edit(step)]
        followed = [
            sampler
            for edit, part, _ in edits
            for sampler in part.samplers
            if edit.needs_tokens(sampler.params)
        ]
        scored = [place for place, each in enumerate(samplers) if each.params.logprobs is not None]
        policies = Counter(sampler.policy for sampler in samplers)
        if self._fused and self._fused.gathers(step):
            policies = Counter({LogitsReturnPolicy.FULL_LOGITS: len(samplers)})
        choose = self._chooser.bind(step)
        guess = cache(partial(self._guesser.bind, step))
        as_sampled = AsSampled.among(step, scored, self._exchange.collectives)
        return _Lineup(
            step, edits, choose, guess, step.narrow(scored), as_sampled, followed, policies
        )

    def _by_edit(self, step: Part) -> Iterator[tuple[Edit, Part]]:
        """The edits that any of the samplers has, in order, each with those that have it."""
        places: dict[Stage, list[int]] = {edit: [] for edit in self._edits}
        for place, sampler in enumerate(step.samplers):
            for edit in sampler.edits:
                places[edit].append(place)
        return ((edit, step.narrow(places[edit])) for edit in self._edits if places[edit])


def _catch_up(samplers: Sequence[SequenceSampler]) -> None:
    """Wait for their latest tokens. The forward pass is queued by now, so the device stays busy."""
    for sampler in samplers:
        if sampler.unread is not None:
            sampler.unread.result()
            sampler.unread = None
