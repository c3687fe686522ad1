"""How kernels divide their work, as plain arithmetic on shapes and on the card's limits.

Every distinct `Tiles` is a compilation of seconds, so tiles depend on the model, and at most
coarsely on the batch. Nothing is autotuned: ranks must not stall in mid-service to try variants.
"""

from dataclasses import dataclass

MAX_SPLITS = 32
_SMALLEST_DOT = 16  # no side of a `tl.dot` may be shorter


@dataclass(frozen=True)
class Card:
    multiprocessors: int
    shared_bytes: int  # the most shared memory that one program may ask for


@dataclass(frozen=True)
class Tiles:
    """A program's share of a product: `rows` by `columns`, and `depth` of the inner dimension."""

    rows: int
    columns: int
    depth: int
    warps: int
    # Attention loads a slot and then its keys, and Triton shares the stages between the two: it
    # takes 5 to have two tiles of keys in flight.
    stages: int


@dataclass(frozen=True)
class Splits:
    """Each decoding sequence's keys go to at most `count` programs, `least` or more to each."""

    count: int
    least: int


def power_of_two(size: int) -> int:
    """The smallest that holds `size`. Triton's own helper costs microseconds a call."""
    return 1 << max(size - 1, 0).bit_length()


def dot_side(size: int) -> int:
    return max(_SMALLEST_DOT, power_of_two(size))


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def prefill_tiles(card: Card, head_dim: int, itemsize: int) -> Tiles:
    """Rows are (token, query head) pairs, and columns are keys."""
    depth = dot_side(head_dim)
    if itemsize == 4:  # true float32 runs on scalar units, and takes far more registers
        return Tiles(16, 16 if depth > 128 else 32, depth, 8, 1)
    roomy = card.shared_bytes >= 160 * 1024
    if depth <= 128:
        return Tiles(128, 64, depth, 8, 5 if roomy else 2)
    if depth <= 256:
        hopper = card.shared_bytes >= 200 * 1024  # older cards would keep the queries in registers
        return Tiles(128, 32, depth, 8, 5) if hopper else Tiles(32, 32, depth, 4, 2)
    return Tiles(32, 32, depth, 8, 5) if roomy else Tiles(32, 16, depth, 8, 2)


def decode_tiles(card: Card, head_dim: int, itemsize: int) -> Tiles:
    """Rows are the query heads of one token that share a KV head, and columns are keys."""
    depth = dot_side(head_dim)
    if itemsize == 4:
        return prefill_tiles(card, head_dim, itemsize)
    if depth <= 256:
        return Tiles(16, 64 if depth <= 128 else 32, depth, 4, 5)
    return Tiles(16, 32, depth, 8, 5)


def decode_splits(card: Card, programs: int, columns: int) -> Splits:
    """For `programs` before splitting. Lengths play no part: a graph's grid cannot follow them."""
    wanted = ceil_div(4 * card.multiprocessors, programs)
    if wanted > 1:
        return Splits(min(max(wanted, 4), MAX_SPLITS), columns)
    # The card is full already. Split only a sequence so long that all would wait for it.
    return Splits(4, 2048)


def expert_tiles(card: Card, choices: int, experts: int, itemsize: int) -> Tiles:
    """Rows are the tokens that chose one expert, and columns are its outputs."""
    if itemsize == 4:
        return Tiles(16, 32, 32, 4, 2)
    if choices <= 16 * experts:  # bound by reading the weights
        return Tiles(16, 64, 128, 4, 3)
    return Tiles(128, 64, 64, 8, 4 if card.shared_bytes >= 160 * 1024 else 3)
