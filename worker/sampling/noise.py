"""The randomness of a draw, as a function of (seed, choice, position, token id) and nothing else.

A token is drawn by a race: the largest logit / temperature + Gumbel noise wins, which samples the
softmax exactly. Any rank can compute any token's noise, so shards race on their own and compare
winners, and no generator state has to follow a sequence through preemption or failover.

A token's 32 random bits are (code XOR key.flip) * key.factor, where the code is a fixed scrambling
of its id. Few bits set means large noise, so the tail that decides races keeps all its precision
in float32.
"""

import struct
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

_COUNTER = struct.Struct("<QQQ")
_HALVES = struct.Struct(">ii")
_SPAN = 2.0**32


class Key(NamedTuple):
    """Both are signed 32-bit numbers, since torch has no unsigned arithmetic."""

    flip: int
    factor: int  # odd, so that no two tokens get the same bits


def draw_key(seed: int, choice: int, position: int) -> Key:
    flip, factor = _HALVES.unpack(xxhash.xxh3_64_digest(_COUNTER.pack(seed, choice, position)))
    return Key(flip, factor | 1)


def token_codes(vocab_size: int) -> NDArray[np.int32]:
    """A distinct, well-mixed code for each id: MurmurHash3's finaliser, which is a bijection."""
    codes = np.arange(1, vocab_size + 1, dtype=np.uint32)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        codes = (codes ^ (codes >> shift)) * np.uint32(factor)
    return codes.view(np.int32)


def gumbel(codes: Tensor, keys: Tensor) -> Tensor:
    """int32 codes [n or 1, tokens] and keys [n, 2] -> float32 noise [n, tokens]."""
    bits = (codes ^ keys[:, :1]).mul_(keys[:, 1:]).float()
    uniform = torch.where(bits < 0, bits + _SPAN, bits).add_(0.5).div_(_SPAN)
    # Rounding may reach 1, whose noise of -inf would lose even to a forbidden token.
    return uniform.clamp_(max=1 - 2**-24).neg_().log1p_().neg_().log_().neg_()


def random_bits(codes: NDArray[np.int32], key: Key) -> NDArray[np.uint32]:
    bits = codes ^ key.flip
    bits *= key.factor
    return bits.view(np.uint32)


def gumbel_of_bits(bits: NDArray[np.uint32]) -> NDArray[np.float64]:
    """The same noise as `gumbel`, in numpy. It falls as `bits` rise."""
    return -np.log(-np.log1p((bits + 0.5) / -_SPAN))
