"""Which heads and layers to take from which pieces, to make up what a rank holds of a lane."""

from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from kvmesh.cluster.cache.layout import CacheLayout
from kvmesh.worker.transfer.tiers.disk.header import ALL_LAYERS, Extent, layer_bits
from kvmesh.worker.transfer.tiers.shard import cover, within

Window = tuple[slice, ...]  # into a part's heads and layers


class Take(NamedTuple):
    source: Window  # in the piece
    target: Window  # in the rank's part


def receipt(layout: CacheLayout) -> Extent:
    """That of a piece with no layer of its lane, which rank 0 writes if its stage has none.

    The other stages may have folders of their own, so this is all that tells it of their pieces.
    Any piece with the first head makes up this extent.
    """
    return Extent(range(1), layer_bits(layout.cuts[-1:]))


def layers_in(extent: Extent, lane_layers: tuple[int, ...]) -> list[int]:
    """In the order of a part's second dimension."""
    return [n for n in lane_layers if extent.layers == ALL_LAYERS or extent.layers >> n & 1]


@lru_cache(maxsize=1024)
def assemble(
    wanted: Extent, pieces: tuple[Extent, ...], lane_layers: tuple[int, ...]
) -> dict[int, list[Take]] | None:
    """By the index of each piece that is needed. None if some head of some layer is missing."""
    held = [layers_in(piece, lane_layers) for piece in pieces]
    layers = layers_in(wanted, lane_layers)

    def holders(layer: int) -> list[tuple[int, int]]:
        """Each piece that has it, and how much further on than in the rank's part."""
        at = layers.index(layer)
        return [(n, own.index(layer) - at) for n, own in enumerate(held) if layer in own]

    # Neighbouring layers that the same pieces hold are copied together. The hidden lane has none.
    runs = [(key, len([*run])) for key, run in groupby(layers, holders)]
    takes: dict[int, list[Take]] = {}
    first = 0
    for able, count in runs or [([(n, 0) for n in range(len(pieces))], 0)]:
        if (chosen := cover(wanted.heads, [pieces[n].heads for n, _ in able])) is None:
            return None
        for choice, heads in chosen:
            index, shift = able[choice]
            source: Window = (within(heads, pieces[index].heads),)
            target: Window = (within(heads, wanted.heads),)
            if count:
                source += (slice(first + shift, first + shift + count),)
                target += (slice(first, first + count),)
            takes.setdefault(index, []).append(Take(source, target))
        first += count
    return takes
