"""The gated delta rule and its convolution, a chunk of tokens at a time, in float32.

For one token, with a state S of [key_dim, value_dim]:
    S <- decay * S;  u = beta * (v - k S);  S <- S + outer(k, u);  out = q S
"""

from collections import defaultdict

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kvmesh.worker.kernels.batch import Batch
from kvmesh.worker.kernels.interface import DeltaOp, RecurrentStore
from kvmesh.worker.uploads import upload

CHUNK = 64
_STATES_AT_ONCE = 2**24  # elements


def gated_delta(
    qkv: Tensor, a: Tensor, b: Tensor, op: DeltaOp, store: RecurrentStore, batch: Batch
) -> Tensor:
    inputs = _by_key_head(qkv.float(), op)
    log_decay = -op.a_log.exp() * F.softplus(a.float() + op.dt_bias)
    beta = b.float().sigmoid()
    table, starts = batch.tables[op.lane], batch.query_starts.long()
    firsts, lasts = batch.positions[starts[:-1]], batch.positions[starts[1:] - 1]

    def places(sequences: Tensor, positions: Tensor) -> Tensor:
        slots = table[batch.rows[sequences], positions % table.shape[1]]
        return store.places[op.layer][:, slots.long()].T.contiguous()

    out = qkv.new_empty(len(qkv), op.value_heads * op.value_dim)
    most = max(1, _STATES_AT_ONCE // (op.value_heads * op.key_dim * op.value_dim))
    for members in _waves(batch, most):
        wave, length = upload(members, np.int64, qkv.device), batch.feeds.new[members[0]]
        first, last = firsts[wave], lasts[wave]
        fresh = first == 0
        tokens = starts[wave, None] + torch.arange(length, device=starts.device)
        sources, targets = places(wave, torch.where(fresh, last, first - 1)), places(wave, last)
        past, state = store.conv[sources], store.state[sources]
        past.masked_fill_(fresh[:, None, None, None], 0)
        state.masked_fill_(fresh[:, None, None, None, None], 0)
        x, past = _convolve(inputs[tokens], past, op)
        result, state = _recur(x, log_decay[tokens], beta[tokens], state, op)
        store.conv[targets] = past.to(store.conv.dtype)
        store.state[targets] = state
        out[tokens.flatten()] = result.to(out.dtype)
    return out


def _waves(batch: Batch, most: int) -> list[list[int]]:
    """Sequences that go together: each run's first token, its second…, and each chunk alone."""
    rows, lengths, _ = batch.feeds
    waves: defaultdict[int, list[int]] = defaultdict(list)
    depth = 0
    for i in range(batch.decodes):
        continues = i > 0 and (rows[i], lengths[i]) == (rows[i - 1], lengths[i - 1] + 1)
        depth = depth + 1 if continues else 0
        waves[depth].append(i)
    cut = (wave[n : n + most] for wave in waves.values() for n in range(0, len(wave), most))
    return [*cut, *([i] for i in range(batch.decodes, len(rows)))]


def _by_key_head(channels: Tensor, op: DeltaOp) -> Tensor:
    """[n, C] -> [n, key_heads, C / key_heads], in the order of `RecurrentStore.conv`."""
    keys = op.key_heads * op.key_dim
    parts = channels.split([keys, keys, op.value_heads * op.value_dim], 1)
    return torch.cat([part.unflatten(1, (op.key_heads, -1)) for part in parts], 2)


def _convolve(x: Tensor, past: Tensor, op: DeltaOp) -> tuple[Tensor, Tensor]:
    """[S, n, key_heads, c] after [S, key_heads, c, width - 1] -> the same two, moved on."""
    length = x.shape[1]
    line = torch.cat([past.permute(0, 3, 1, 2).float(), x], 1)
    total = torch.zeros_like(x)
    for lag, tap in enumerate(_by_key_head(op.conv.T, op)):
        total.addcmul_(line[:, lag : lag + length], tap)
    return F.silu(total), line[:, length:].permute(0, 2, 3, 1)


def _recur(
    x: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor, op: DeltaOp
) -> tuple[Tensor, Tensor]:
    """The outputs [S * n, value_heads * value_dim], and the state after them."""
    q, k, v = x.tensor_split([op.key_dim, 2 * op.key_dim], -1)
    q, k = (part * (part.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for part in (q, k))
    # Each becomes [S, key_heads, G or 1, n, its size].
    parts = (
        part.reshape(*x.shape[:3], -1, size).permute(0, 2, 3, 1, 4)
        for part, size in (
            (q * op.key_dim**-0.5, op.key_dim),
            (k, op.key_dim),
            (v, op.value_dim),
            (log_decay, 1),
            (beta, 1),
        )
    )
    outputs = []
    for chunk in zip(*(part.split(CHUNK, 3) for part in parts), strict=True):
        output, state = _chunk(state, *chunk)
        outputs.append(output)
    return torch.cat(outputs, 3).permute(0, 3, 1, 2, 4).flatten(2).flatten(0, 1), state


def _chunk(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """Each token's u depends linearly on the earlier ones, so one triangular solve finds all."""
    since_start = log_decay.cumsum(-2)
    between = (since_start - since_start.mT).tril().exp().tril()  # [i, j]: the decay from j to i
    from_start = since_start.exp()
    updates = torch.linalg.solve_triangular(
        beta * between * (k @ k.mT),
        beta * (v - from_start * (k @ state)),
        upper=False,
        unitriangular=True,
    )
    output = from_start * (q @ state) + (between * (q @ k.mT)) @ updates
    return output, from_start[..., -1:, :] * state + (k * between[..., -1, :, None]).mT @ updates
