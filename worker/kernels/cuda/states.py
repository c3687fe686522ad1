"""One layer's view of a state lane: where a sequence's recurrent state rests."""

import triton
import triton.language as tl

# As `softmax.VARYING`. With `positions` first, these are the arguments of `state_place`.
VARYING = ["positions", "places", "places_stride", "table", "table_stride", "ring"]


@triton.jit
def state_place(
    row: tl.tensor,
    position: tl.tensor,
    key_head: tl.tensor,
    places: tl.tensor,
    places_stride: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    ring: tl.tensor,
) -> tl.tensor:
    """Where this layer's cell for a key head is, in the slot of a row's state after `position`."""
    slot = tl.load(table + row.to(tl.int64) * table_stride + tl.maximum(position, 0) % ring)
    return tl.load(places + key_head * places_stride + slot).to(tl.int64)
