"""How kernels divide their work, as plain arithmetic on shapes and on the card's limits.

Every distinct `Tiles` is a compilation of seconds, so tiles depend on the model, and at most
coarsely on the batch. Nothing is autotuned: ranks must not stall in mid-service to try variants.
"""

from dataclasses import dataclass, replace

MAX_SPLITS = 32
MOST_SPLIT_TILES = 512
_SMALLEST_DOT = 16  # no side of a `tl.dot` may be shorter


@dataclass(frozen=True)
class Card:
    multiprocessors: int
    shared_bytes: int  # the most shared memory that one program may ask for
    capability: int  # 89 for 8.9


@dataclass(frozen=True)
class Reading:
    """What the tiles of an attention layer depend on."""

    head_dim: int
    itemsize: int  # of the queries
    narrow: bool  # the cache has 8-bit elements
    looked_up: bool  # a slot's place is in a table

    def stages(self, in_flight: int) -> int:
        """Attention loads a slot, perhaps its place, and then keys. Triton shares the stages
        among the links of that chain, so it takes this many to have those tiles in flight."""
        return 1 + in_flight * (2 + self.looked_up)


@dataclass(frozen=True)
class Tiles:
    """A program's share of a product: `rows` by `columns`, and `depth` of the inner dimension."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    # For each thread. Left to itself, the assembler may spill a few to fit one more program.
    registers: int | None = None


@dataclass(frozen=True)
class Splits:
    """Each decoding sequence's keys go to at most `count` programs, `least` or more to each."""

    count: int
    least: int


@dataclass(frozen=True)
class Sharing:
    """How the prefixes that decodes share are read. `prefix_plan` explains the words."""

    heads: int  # of each sequence in a tile. A larger group takes several tiles
    team: int  # the most sequences in a tile
    programs: int  # among which the work is divided, for each such tile of heads
    least_saved: int  # sharing that saves the reading of fewer tiles is not worth its latency
    least_share: int = 4  # with fewer tiles, a program would write about as much as it reads


def power_of_two(size: int) -> int:
    """The smallest that holds `size`. Triton's own helper costs microseconds a call."""
    return 1 << max(size - 1, 0).bit_length()


def dot_side(size: int) -> int:
    return max(_SMALLEST_DOT, power_of_two(size))


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def prefill_tiles(card: Card, reading: Reading) -> Tiles:
    """Rows are (token, query head) pairs, and columns are keys."""
    depth, deep = dot_side(reading.head_dim), reading.stages(2)
    if reading.itemsize == 4:  # true float32 runs on scalar units, and takes far more registers
        return Tiles(16, 16 if depth > 128 else 32, depth, 8, 1)
    roomy, hopper = card.shared_bytes >= 160 * 1024, card.shared_bytes >= 200 * 1024
    if depth <= 128:
        return Tiles(128, 64, depth, 8, deep if roomy or reading.narrow else 2)
    if depth <= 256 and reading.narrow:  # the scales and the widening take registers of their own
        return Tiles(64 if hopper else 32, 32, depth, 8, deep)
    if depth <= 256:  # cards before Hopper would keep the queries in registers
        return Tiles(128, 32, depth, 8, deep) if hopper else Tiles(32, 32, depth, 4, 2)
    if hopper or (roomy and not reading.narrow):
        return Tiles(32, 32, depth, 8, deep)
    return Tiles(32, 16, depth, 8, deep if reading.narrow else 2)


def expanded_tiles(card: Card, width: int, itemsize: int) -> Tiles:
    """Rows are tokens, and columns are keys, each of which has `width` elements with its value."""
    if itemsize == 4:
        return Tiles(16, 16, width, 8, 1)
    if card.capability >= 90 and card.shared_bytes >= 200 * 1024:
        return Tiles(128, 64, width, 8, 3) if width <= 320 else Tiles(64, 32, width, 8, 2)
    return Tiles(64, 32, width, 4 if width <= 320 else 8, 2)


def shared_tiles(card: Card, reading: Reading) -> Tiles:
    """Rows are the query heads of the sequences that share a prefix, and columns are its keys."""
    tiles = prefill_tiles(card, reading)
    if reading.itemsize == 4 or tiles.depth <= 128:
        return tiles
    if tiles.depth > 256 and card.capability == 90 and not reading.narrow:
        # Twice the team, on Hopper's faster products. It spills a little, but only between runs.
        return replace(tiles, rows=64)
    return replace(tiles, warps=8, stages=reading.stages(2)) if tiles.depth == 256 else tiles


def decode_tiles(card: Card, reading: Reading) -> Tiles:
    """Rows are the query heads of one token that share a KV head, and columns are keys."""
    depth, deep = dot_side(reading.head_dim), reading.stages(2)
    if reading.itemsize == 4:
        return prefill_tiles(card, reading)
    if reading.narrow and depth <= 256:
        # What a warp pays for each tile must not outlast the half as many bytes: each takes 4 KiB.
        return Tiles(16, 64 if depth <= 128 else 32, depth, 2 if depth <= 64 else 4, deep, 168)
    if depth <= 256:
        return Tiles(16, 64 if depth <= 128 else 32, depth, 4, deep)
    return Tiles(16, 32, depth, 8, deep)


def decode_splits(card: Card, programs: int, columns: int) -> Splits:
    """For `programs` before splitting. Lengths play no part: a graph's grid cannot follow them."""
    wanted = ceil_div(4 * card.multiprocessors, programs)
    if wanted > 1:
        return Splits(min(max(wanted, 4), MAX_SPLITS), columns)
    # The card is full already. Split only a sequence so long that all would wait for it.
    return Splits(4, 2048)


def sharing(card: Card, tiles: Tiles, kv_heads: int, group: int) -> Sharing:
    """As many programs as run at once: these tiles leave no registers for a second."""
    slices = ceil_div(group, min(_SMALLEST_DOT, tiles.rows // 2))
    heads = ceil_div(group, slices)
    programs = max(1, card.multiprocessors // (kv_heads * slices))
    return Sharing(heads, tiles.rows // heads, programs, 2 * programs)


def expert_tiles(card: Card, choices: int, experts: int, itemsize: int) -> Tiles:
    """Rows are the tokens that chose one expert, and columns are its outputs."""
    if itemsize == 4:
        return Tiles(16, 32, 32, 4, 2)
    if choices <= 16 * experts:  # bound by reading the weights
        return Tiles(16, 64, 128, 4, 3)
    return Tiles(128, 64, 64, 8, 4 if card.shared_bytes >= 160 * 1024 else 3)


def coded_tiles(card: Card, tokens: int, bits: int, itemsize: int, narrow: bool) -> Tiles:
    """Rows are the `tokens` of one quantised matrix, and columns are its outputs.

    Each warp widens outputs of its own, and uses them for all rows. `narrow` inputs are bytes.
    """
    roomy = card.shared_bytes >= 160 * 1024
    if itemsize == 4:
        return Tiles(16, 32, 128, 4, 2)
    if tokens <= 32:  # bound by reading the weights, of which a step takes 8 KiB
        return Tiles(dot_side(tokens), 512 // bits, 128, 4, 4)
    if tokens <= 256 or not (roomy or narrow):
        return Tiles(64, 128, 128, 8, 4 if roomy else 3)
    return Tiles(128, 128, 128, 8, 4 if narrow and roomy else 3)


def product_splits(card: Card, tiles: Tiles, count: int, runs: int) -> int:
    """Among how many programs each of `count` tiles is divided, for as many as run at once.

    Under four runs each, they would spend more on filling the pipeline than on running it.
    """
    if count > MOST_SPLIT_TILES:
        return 1
    at_once = card.multiprocessors * (3 if tiles.warps <= 4 else 1)
    return max(1, min(at_once // count, runs // 4, 8))
