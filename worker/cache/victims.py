"""The cached blocks of a pool, over all its lanes, and which of them go next.

A window or a state is of no use without the blocks before it, so a span's lanes go together. The
exception is a window or state that its sequence has passed. Only a new branch from just there
would need it, and a long prompt leaves very many. Those go first, but for a small share.

Each tenant has an order of its own, so that one's flood of prompts pushes out only its own.
"""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field

from kvmesh.worker.cache.eviction import EvictionOrder
from kvmesh.worker.cache.spans import Span
from kvmesh.worker.cache.tenancy import Tenancy

Block = tuple[Span, int]  # a span and a lane

_PASSED_SHARE = 1 / 16  # of the pool, for the latest passed blocks
_TENANTS_A_CHOICE = 4  # among many, one choice stands for several spans


@dataclass(eq=False, slots=True)
class _Part:
    """One tenant's."""

    owner: bytes
    order: EvictionOrder[Span] = field(default_factory=EvictionOrder)
    passed: OrderedDict[Block, float] = field(default_factory=OrderedDict)  # with their last uses
    passed_pages: int = 0
    pages: int = 0  # those too

    @property
    def next_used(self) -> float:
        """When the block that would go next was last used."""
        return self.order.peek().last_used if self.order else next(iter(self.passed.values()))


class Victims:
    def __init__(
        self, costs: Mapping[int, int], total: int, resumes_anywhere: bool, tenancy: Tenancy
    ) -> None:
        """Unless a sequence `resumes_anywhere`, use earns a span a head start only at a junction.

        The start of a long chat has had many uses, and is worth nothing once its end has gone.
        """
        self.pages = 0
        self._costs = costs
        self._resumes_anywhere = resumes_anywhere
        self._total, self._tenancy = total, tenancy
        self._parts: dict[bytes, _Part] = {}  # by owner
        self._part_of: dict[Span, _Part] = {}
        self._giving: tuple[_Part, int] | None = None  # and for how many more spans
        self._lanes: dict[Span, int] = {}  # bit masks, of the spans in the order
        self._passed: dict[Block, _Part] = {}
        self._passed_limit = total * _PASSED_SHARE

    def add(self, span: Span, lane: int) -> None:
        """Again when the span's fields change; but `discard` it before it is marked as passed."""
        if (span, lane) in self._passed:
            return
        lanes, cost = self._lanes.get(span, 0), self._costs[lane]
        if not lanes >> lane & 1:
            self.pages += cost
            if span.passed >> lane & 1:
                part = self._passed[span, lane] = self._part(span)
                part.passed[span, lane] = span.last_used
                part.pages, part.passed_pages = part.pages + cost, part.passed_pages + cost
                return
            self._lanes[span] = lanes | 1 << lane
            if not lanes:
                self._part_of[span] = self._part(span)
            self._part_of[span].pages += cost
        self._part_of[span].order.add(span, counts_uses=self._resumes_anywhere or span.junction)

    def discard(self, span: Span, lane: int) -> None:
        lanes, cost = self._lanes.get(span, 0), self._costs[lane]
        if lanes >> lane & 1:
            self.pages -= cost
            self._part_of[span].pages -= cost
            if others := lanes & ~(1 << lane):
                self._lanes[span] = others
            else:
                del self._lanes[span]
                self._part_of.pop(span).order.discard(span)
        elif part := self._passed.pop((span, lane), None):
            del part.passed[span, lane]
            self.pages -= cost
            part.pages, part.passed_pages = part.pages - cost, part.passed_pages - cost

    def pop(self) -> list[Block]:
        """Remove and return the blocks that are worth least."""
        part = self._next_to_give()
        if part.passed:
            oldest, used = next(iter(part.passed.items()))
            if part.passed_pages > self._passed_limit or used <= part.next_used:
                self.discard(*oldest)
                return [oldest]
        del self._part_of[span := part.order.pop()]
        held = self._lanes.pop(span)
        lanes = [lane for lane in self._costs if held >> lane & 1]
        pages = sum(self._costs[lane] for lane in lanes)
        self.pages, part.pages = self.pages - pages, part.pages - pages
        return [(span, lane) for lane in lanes]

    def pages_of(self, owner: bytes) -> int:
        return part.pages if (part := self._parts.get(owner)) else 0

    def _part(self, span: Span) -> _Part:
        if (owner := self._tenancy.owner(span.root)) not in self._parts:
            self._parts[owner] = _Part(owner)
        return self._parts[owner]

    def _next_to_give(self) -> _Part:
        """The tenant that has most for its weight, unless an idle one has something older."""
        if self._giving and self._giving[1] and self._giving[0].pages:
            self._giving = self._giving[0], self._giving[1] - 1
            return self._giving[0]
        parts, tenancy = [part for part in self._parts.values() if part.pages], self._tenancy
        if len(parts) == 1:
            return parts[0]

        def held(part: _Part) -> float:
            holder = tenancy.holders[part.owner]
            return (part.pages / self._total + holder.leased) / holder.weight

        idle = [part for part in parts if not tenancy.is_active(part.owner)]
        largest = sorted((part for part in parts if part not in idle), key=held)[-1:]
        part = min([*idle, *largest], key=lambda part: part.next_used)
        self._giving = part, len(parts) // _TENANTS_A_CHOICE
        return part
