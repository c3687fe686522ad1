"""Edits of a fixed set of tokens: a bias, a list of those allowed, a ban on stopping early."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvmesh.cluster.protocol.request import SamplingParams
from kvmesh.worker.sampling.rows import Part, RowState
from kvmesh.worker.sampling.scan import Scan
from kvmesh.worker.sampling.stages.base import Apply, Edit, cells


class LogitBias(Edit):
    name = "logit_bias"

    def __init__(self, scan: Scan, state: RowState) -> None:
        super().__init__(scan, state)
        self._by_row: dict[int, tuple[NDArray[np.int64], NDArray[np.float32]]] = {}

    def wanted(self, params: SamplingParams, prompt: int, output: int) -> bool:
        return bool(params.logit_bias)

    def take(self, part: Part) -> None:
        shard = self._shard
        for sampler in part.samplers:
            own = {token: bias for token, bias in sampler.params.logit_bias if token in shard.ids}
            self._by_row[sampler.row] = shard.columns(own), np.fromiter(own.values(), np.float32)

    def bind(self, part: Part) -> Apply:
        columns, values = zip(*(self._by_row[row] for row in part.rows), strict=True)
        index, biases = cells(part, columns), self._shard.upload(np.concatenate(values), np.float32)

        def apply(logits: Tensor) -> None:
            logits[index] += biases

        return apply


class AllowedTokens(Edit):
    name = "allowed_token_ids"

    def __init__(self, scan: Scan, state: RowState) -> None:
        super().__init__(scan, state)
        self._masks: dict[int, NDArray[np.uint8]] = {}

    def wanted(self, params: SamplingParams, prompt: int, output: int) -> bool:
        return bool(params.allowed_token_ids)

    def take(self, part: Part) -> None:
        for sampler in part.samplers:
            allowed = np.zeros(-(-self._shard.vocab_size // 32) * 32, np.bool_)
            allowed[list(sampler.params.allowed_token_ids)] = True
            self._masks[sampler.row] = np.packbits(allowed, bitorder="little")

    def bind(self, part: Part) -> Apply:
        places, masks = list(part.places), [self._masks[row] for row in part.rows]
        return lambda logits: self._scan.forbid(logits, places, masks)


class MinTokens(Edit):
    name = "min_tokens"

    def __init__(self, scan: Scan, state: RowState) -> None:
        super().__init__(scan, state)
        self._ends = torch.zeros_like(state.positions)  # the first position that may hold a stop
        self._columns: dict[int, NDArray[np.int64]] = {}

    def wanted(self, params: SamplingParams, prompt: int, output: int) -> bool:
        return bool(params.stop_token_ids) and _first_end(params, prompt) > prompt + output

    def take(self, part: Part) -> None:
        ends = [_first_end(sampler.params, len(sampler.prompt)) for sampler in part.samplers]
        self._ends.index_copy_(0, part.row_index, self._shard.upload(ends, np.int64))
        for sampler in part.samplers:
            self._columns[sampler.row] = self._shard.columns(sampler.params.stop_token_ids)

    def bind(self, part: Part) -> Apply:
        columns = [self._columns[row] for row in part.rows]
        index = cells(part, columns)
        rows = self._shard.upload(np.repeat(part.rows, [len(each) for each in columns]), np.int64)
        ends = self._ends.index_select(0, rows)

        def apply(logits: Tensor) -> None:
            early = self._state.positions.index_select(0, rows) < ends
            logits[index] -= torch.where(early, torch.inf, 0.0)

        return apply


def _first_end(params: SamplingParams, prompt: int) -> int:
    return min(max(prompt + params.min_tokens, params.min_length), 2**62)
