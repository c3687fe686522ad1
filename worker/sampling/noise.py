"""The randomness of a sample, as a function of (seed, choice, position, token id) and nothing else.

A token is sampled by a race: the largest logit / temperature + Gumbel noise wins, which samples the
softmax exactly. Any rank can compute any token's noise, so shards race on their own and compare
winners, and no generator state has to follow a sequence through preemption or failover.

A token's 32 random bits are (code XOR flip) * factor, where the code is a fixed scrambling
of its id. Few bits set means large noise, so the tail that decides races keeps all its precision
in float32.
"""

import struct
from collections.abc import Sequence

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

_COUNTER = struct.Struct("<QQQ")
_HALVES = struct.Struct(">ii")
_SPAN = 2.0**32

# XXH3's constants, as far as an input of 24 bytes meets them.
_SECRET = (0xBE4BA423396CFEB8, 0x1CAD21F72C81017C, 0xDB979083E96DD4DE, 0x1F67B3B7A4A44072)
_LENGTH_FACTOR = 0x9E3779B185EBCA87
AVALANCHE_FACTOR = 0x165667919E3779F9
_POSITION_BITS = 2**31 - 1  # so few that a product with 32 more stays positive in int64

POSITION_FLIP = _SECRET[3] & _POSITION_BITS
STREAM_WORDS = 8

# (flip, factor). Both are signed 32-bit numbers, since torch has no unsigned arithmetic. The factor
# is odd, so that no two tokens get the same bits.
Key = Sequence[int]


def host_key(seed: int, choice: int, position: int) -> Key:
    flip, factor = _HALVES.unpack(xxhash.xxh3_64_digest(_COUNTER.pack(seed, choice, position)))
    return flip, factor | 1


def stream(seed: int, choice: int) -> tuple[int, ...]:
    """All of `host_key`'s hash that does not depend on the position, as unsigned 64-bit words.

    XXH3 sums two 128-bit products, each folded to 64 bits: of the first two words of its input, and
    of the last two. The second is `factor * (the position's bits) + offset`.
    """
    high, low = divmod((seed ^ _SECRET[0]) * (choice ^ _SECRET[1]), 2**64)
    first = (_COUNTER.size * _LENGTH_FACTOR + (high ^ low)) % 2**64
    factor = choice ^ _SECRET[2]
    high, low = divmod(factor * (_SECRET[3] & ~_POSITION_BITS), 2**64)
    return factor, *divmod(factor, 2**32), low, *divmod(low, 2**32), high, first


def device_keys(streams: Tensor, positions: Tensor) -> Tensor:
    """int64 [n, STREAM_WORDS] and [n] -> int32 [n, 2], bit for bit what `host_key` gives."""
    factors, offsets, high, first = streams.split([3, 3, 1, 1], 1)
    varying = positions[:, None] ^ POSITION_FLIP
    # The product's low word, which wraps, and the same in two halves, to find what it carries.
    low, upper, lower = torch.addcmul(offsets, factors, varying).split(1, 1)
    carry = (upper + (lower >> 32)) >> 32
    mixed = ((high + carry) ^ low) + first
    mixed ^= (mixed >> 37) & (2**27 - 1)
    bottom, top = (mixed * AVALANCHE_FACTOR).view(torch.int32).split(1, 1)
    return torch.cat([top, (bottom ^ top) | 1], 1)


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
    bits = codes ^ key[0]
    bits *= key[1]
    return bits.view(np.uint32)


def gumbel_of_bits(bits: NDArray[np.uint32]) -> NDArray[np.float64]:
    """The same noise as `gumbel`, in numpy. It falls as `bits` rise."""
    return -np.log(-np.log1p((bits + 0.5) / -_SPAN))
