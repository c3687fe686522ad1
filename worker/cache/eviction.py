"""Which cached block goes first. The block cache's tiers and the simulator share this."""

from collections import OrderedDict
from typing import Generic, Protocol, TypeVar


class Evictable(Protocol):
    """A span. It is used whenever one that continues it is, so it should outlive those."""

    start: int  # its first position
    uses: int  # requests that computed or reused it
    last_used: float  # seconds, on one clock
    spare: bool  # another group holds it too


T = TypeVar("T", bound=Evictable)


class EvictionOrder(Generic[T]):
    """The unleased spans of one pool. When a span's fields change, `add` it again."""

    def __init__(self) -> None:
        self._spans: OrderedDict[T, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._spans)

    def add(self, span: T) -> None:
        self._spans[span] = None
        self._spans.move_to_end(span)

    def discard(self, span: T) -> None:
        self._spans.pop(span, None)

    def pop(self) -> T:
        """Remove and return the span that is worth least."""
        return self._spans.popitem(last=False)[0]


def worth(span: Evictable) -> tuple[float, ...]:
    """A sort key: the higher, the later a span is evicted."""
    return (span.last_used, -span.start)
