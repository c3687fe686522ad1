"""The names of cached blocks, and of the ranks and tiers that hold them."""

import secrets
from enum import IntEnum, StrEnum
from typing import Self

from msgspec import Struct


class CacheRepresentation(StrEnum):
    """What a block's bytes are. Blocks sort in the order of these members."""

    KEY_VALUE = "key_value"
    COMPRESSED_LATENT_ROTARY = "compressed_latent_rotary"
    RECURRENT_STATE = "recurrent_state"


_REPRESENTATION_ORDER = {member: place for place, member in enumerate(CacheRepresentation)}


class Tier(IntEnum):
    """Where a block rests, fastest first."""

    DEVICE = 0
    HOST = 1
    DISK = 2


class _Ordered(Struct, frozen=True):
    """A struct's own ordering cannot compare None with a number."""

    def _key(self) -> tuple[int, ...]:
        raise NotImplementedError

    def __lt__(self, other: Self) -> bool:
        return self._key() < other._key() if type(other) is type(self) else NotImplemented

    def __le__(self, other: Self) -> bool:
        return self._key() <= other._key() if type(other) is type(self) else NotImplemented


class CacheRankIdentity(_Ordered, frozen=True):
    """The rank whose shard a block is. Rank 0 of 1 and rank 0 of 2 hold different bytes."""

    pipeline_rank: int | None = None
    tensor_parallel_rank: int | None = None
    expert_parallel_rank: int | None = None
    tensor_parallel_size: int | None = None

    def _key(self) -> tuple[int, ...]:
        fields = (
            self.pipeline_rank,
            self.tensor_parallel_rank,
            self.expert_parallel_rank,
            self.tensor_parallel_size,
        )
        return tuple(-1 if field is None else field for field in fields)


class CacheBlockId(_Ordered, frozen=True):
    """The stable identity of one sealed block: one layer's positions [start, end) on one rank.

    `rank` is None for a block that is the same on every rank, and has only `pipeline_rank` for one
    that is the same throughout a stage. Ids round-trip through msgspec's msgpack and JSON.
    """

    session_id: int
    global_layer: int
    representation: CacheRepresentation
    start: int
    end: int
    rank: CacheRankIdentity | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.session_id < 2**64:
            raise ValueError(f"session_id must fit in 64 unsigned bits, not {self.session_id}")
        if not 0 <= self.start < self.end:
            raise ValueError(f"a block needs 0 <= start < end, not [{self.start}, {self.end})")

    def _key(self) -> tuple[int, ...]:
        representation = _REPRESENTATION_ORDER[self.representation]
        rank = () if self.rank is None else self.rank._key()
        return (self.session_id, self.global_layer, representation, self.start, self.end, *rank)


def new_session_id() -> int:
    """Random, so that processes and restarts need no coordination to stay distinct."""
    return secrets.randbits(64)
