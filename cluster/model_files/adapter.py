"""What gateways and groups call one version of a LoRA adapter. Names are the gateways' business."""

from msgspec import Struct


class Adapter(Struct, frozen=True, omit_defaults=True):
    digest: str  # of all that decides its results
    rank: int  # the largest
    source: str  # a folder, or a name on the hub
    commit: str | None = None  # on the hub
