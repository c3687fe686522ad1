"""One layer's view of a paged lane, in a form that serves ordinary and latent attention alike."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Pages:
    """`keys` and `values` are contiguous [slots, B, K, size].

    A latent cache has no `values`: the first `value_dim` dimensions of a key are its value.
    """

    keys: Tensor
    values: Tensor | None
    value_dim: int
    table: Tensor  # [rows, blocks]
