"""One running sequence's blocks: those it shares with the cache, and those it is writing.

A sequence writes only slots of its own. Sealing gives such a slot to a span, and from then on it is
shared and never written again: a sequence that goes on from the middle of a sealed block, or from a
sealed recurrent state, first copies it.

Reserving runs ahead of sealing, by the steps in flight. They write only past what is sealed, since
the scheduler lets no step start at a checkpoint until that is sealed.
"""

from kvmesh.cluster.cache.hashing import PrefixHashes
from kvmesh.cluster.cache.identity import new_session_id
from kvmesh.cluster.cache.layout import CacheLayout, LaneKind
from kvmesh.worker.cache.blocks import Block, BlockCache
from kvmesh.worker.cache.drafts import LateLanes, SpareStates
from kvmesh.worker.cache.match import PrefixMatch
from kvmesh.worker.cache.resume_points import ResumePoints
from kvmesh.worker.cache.spans import Span
from kvmesh.worker.cache.work import Copy, RecurrentStateHandle, SpanInfo, TableWrite


class _Columns:
    """A sequence's slots in one lane: one for each block, or just one for a state."""

    __slots__ = ("first", "slots", "spans", "unsent")

    def __init__(self) -> None:
        self.slots: list[int] = []
        self.spans: list[Span | None] = []  # the leased owner of each slot; None if it is our own
        self.first = 0  # columns before this one are behind the window, and let go
        self.unsent = 0  # the ranks have not seen the columns from this one on


def slots_to_reach(layout: CacheLayout, start: int, end: int, chunk: int) -> list[int]:
    """The most new slots in each lane that a sequence holds as it writes [start, end) in chunks."""
    block = layout.block_size
    needed = []
    for rule in layout.lanes:
        if end == start or rule.kind is LaneKind.HIDDEN:
            needed.append(0)
        elif rule.kind is LaneKind.STATE:
            needed.append(1)
        else:
            last = min(end, start + chunk) if rule.window else end
            needed.append((last - 1) // block - start // block + 1)
    return needed


class BlockTable:
    def __init__(
        self,
        cache: BlockCache,
        hashes: PrefixHashes,
        match: PrefixMatch,
        row: int,
        resume_at: int | None,
        checkpoints: set[int],
    ) -> None:
        """Lease the blocks of `match`, which are all on the device."""
        self.row = row
        self.private = False  # what it seals is found by nobody, and goes when it lets go
        self._resume_at = resume_at or 0
        self._for_next_turn: list[Block] = []  # what `resume_at` needs, and this has moved on from
        self.sealed = match.matched_len  # positions that the cache has been given
        self.changed = True  # `writes` may have something to say
        # Most decode steps stay inside a block, and these let them skip all the bookkeeping.
        self.writable = 0  # positions before this one are reserved
        self.state: RecurrentStateHandle | None = None  # the slots that `reserve` made writable
        self._hidden_at = match.matched_len  # the position of the hidden state that it holds
        self.next_event = 0  # before this position, only a checkpoint needs `advance`
        self._cache = cache
        self._hashes = hashes
        self._block = cache.layout.block_size
        self._session_id = new_session_id()
        self._lanes = [_Columns() for _ in cache.layout.lanes]
        self._paged, self._states = (
            [lane for lane, rule in enumerate(cache.layout.lanes) if rule.kind is kind]
            for kind in (LaneKind.PAGED, LaneKind.STATE)
        )
        self._hidden = len(self._lanes) - 1
        self._spares = SpareStates(cache, self._states)
        self.late = LateLanes(cache, hashes, row, match.matched_len)
        for lane in self._paged:
            columns = self._lanes[lane]
            columns.first = cache.layout.lanes[lane].first_needed(self.sealed) // self._block
            columns.slots, columns.spans = [0] * columns.first, [None] * columns.first
        for span, lane in match.blocks(cache.layout):
            cache.lease(span, lane)
            cache.disk.want(span, lane)
            self._lanes[lane].slots.append(span.device[lane])
            self._lanes[lane].spans.append(span)
        self._forgetful = [lane for lane, rule in enumerate(cache.layout.lanes) if rule.forgets]
        points = {self._resume_at, len(hashes), *checkpoints}
        self._points = ResumePoints(cache, hashes, match, points)
        if self._forgetful:
            self._points.pass_earlier(match, self._forgetful)
        now = cache.clock.time()
        for cached in match.kv_caches:
            if cached.span and cached.span.end == cached.end:
                cached.span.uses += 1
                cached.span.last_used = now

    @property
    def hidden_slot(self) -> int:
        slots = self._lanes[self._hidden].slots
        return slots[0] if slots else 0

    def own_pages(self) -> int:
        """The room that closing it would make: that of the blocks that nobody else leases."""
        costs = self._cache.device[0].costs
        return sum(
            cost
            for lane, cost in costs.items()
            for slot, span in zip(self._lanes[lane].slots, self._lanes[lane].spans, strict=True)
            if slot and (span is None or span.leases[lane] == 1)
        )

    def reserve(self, start: int, end: int) -> bool:
        """Make positions [start, end) writable. If there is no room, change nothing and say so."""
        if end <= self.writable:
            return True
        wanted = [(lane, start // self._block, (end - 1) // self._block) for lane in self._paged]
        wanted += [(lane, 0, 0) for lane in self._states]
        pool, pages = self._cache.device[0], 0
        for lane, first, last in wanted:
            columns = self._lanes[lane]
            needed = last + 1 - len(columns.slots)
            # A copy frees its source, if nobody else holds that.
            if first < len(columns.slots) and (shared := columns.spans[first]):
                needed += shared.leases[lane] > 1
            pages += needed * pool.costs[lane]
        if pages > pool.available:
            return False
        for lane, first, last in wanted:
            columns = self._lanes[lane]
            if first < len(columns.slots) and columns.spans[first]:
                self._copy_on_write(lane, first)
            while len(columns.slots) <= last:
                self._append(lane)
        self.writable = -(-end // self._block) * self._block
        self._name_states()
        self.changed = True
        return True

    def reserve_drafts(self, start: int, drafts: int) -> int:
        """Make room for as many of that many drafts from `start` on as it can, and count them."""
        if not self.reserve(start, start + drafts):
            drafts = self.writable - start
        if drafts := self._spares.room(drafts):
            self._spares.take(drafts)
            self._name_states()
        else:
            self.settle_drafts(start, 0)
        return drafts

    def settle_drafts(self, position: int, accepted: int) -> None:
        """Give back what the others took. `position` follows the accepted ones."""
        for lane in self._states:
            slots = self._lanes[lane].slots
            slots[0] = self._spares.settle(lane, slots[0], accepted)
        self._name_states()
        keep = -(-position // self._block)
        self.writable = min(self.writable, keep * self._block)
        for lane in self._paged:
            columns = self._lanes[lane]
            for column in range(keep, len(columns.slots)):
                self._let_go(lane, column)
            del columns.slots[keep:], columns.spans[keep:]
            columns.unsent = min(columns.unsent, keep)

    def reserve_hidden(self, checkpoint: int) -> int:
        """A slot in which to keep the hidden state there; 0 if there is none to spare."""
        if self._cache.device[self._hidden].available:
            self._append(self._hidden)
            self._hidden_at = checkpoint
        return self.hidden_slot

    def writes(self) -> list[TableWrite]:
        """The changes to the ranks' copy of this table."""
        writes, self.changed = [], False
        for lane in self._paged:
            columns = self._lanes[lane]
            if columns.unsent < len(columns.slots):
                column = columns.unsent
                writes.append(TableWrite(lane, self.row, column, columns.slots[column:]))
                columns.unsent = len(columns.slots)
        return writes

    def advance(self, position: int, checkpoint: bool) -> None:
        """The ranks have written up to `position`: seal the blocks that this filled.

        At a `checkpoint`, also seal the short last block and the states, so that another sequence
        can go on from exactly here.
        """
        block = self._block
        self.late.catch_up(position, self.state)
        self.next_event = (position // block + 1) * block
        for column in range(self.sealed // block, position // block):
            self._seal(column, (column + 1) * block)
        if checkpoint and position:
            self._checkpoint(position)
        if self.hidden_slot and position >= self._hidden_at:
            self._let_go(self._hidden, 0)
            self._lanes[self._hidden] = _Columns()
        for lane in self._paged:
            columns, rule = self._lanes[lane], self._cache.layout.lanes[lane]
            while columns.first < rule.first_needed(position) // block:
                self._leave_window(lane, columns.first)
                columns.first += 1
            if rule.window:
                leaves_window = (columns.first + 1) * block + rule.window - 1
                self.next_event = min(self.next_event, leaves_window)

    def close(self, position: int, written: int) -> None:
        """Seal up to `position`, and let go of everything. Steps have written up to `written`."""
        if written != position:  # a recurrent state has taken in a token that was dropped
            for lane in self._states:
                self._let_go(lane, 0)
                self._lanes[lane] = _Columns()
        self.advance(position, checkpoint=True)
        now = self._cache.clock.time()
        for lane, columns in enumerate(self._lanes):
            for column in reversed(range(columns.first, len(columns.slots))):
                if span := columns.spans[column]:
                    span.last_used = now
                    if lane in self._forgetful:
                        self._points.leave(span, lane, ends_here=True)
                self._let_go(lane, column)
        self._lanes = []
        for span, _ in self._for_next_turn:
            span.last_used = now
        self.give_up_next_turn()

    def give_up_next_turn(self) -> bool:
        """Make the blocks that it holds only for the next turn evictable. False if it has none."""
        blocks, self._for_next_turn = self._for_next_turn, []
        self._cache.release_all(blocks)
        return bool(blocks)

    def _name_states(self) -> None:
        if self._states:
            slots = [(lane, self._lanes[lane].slots[0]) for lane in self._states]
            self.state = RecurrentStateHandle(slots, dict(self._spares.slots))

    def _hold_for_next_turn(self, span: Span, lane: int) -> None:
        """Or it would age during a long reply, and go before blocks that nobody will need."""
        self._cache.lease(span, lane)
        self._for_next_turn.append((span, lane))

    def _leave_window(self, lane: int, column: int) -> None:
        if span := self._lanes[lane].spans[column]:
            self._points.leave(span, lane)
            if self._points.needs(self._resume_at, span, lane):
                self._hold_for_next_turn(span, lane)
        self._let_go(lane, column)

    def _checkpoint(self, position: int) -> None:
        column = (position - 1) // self._block
        self.writable = 0
        if self.sealed < position:
            self._seal(column, position)
        span = self._lanes[0].spans[column]
        if span is not None and span.end == position:
            for lane in (*self._states, self._hidden):
                if self._lanes[lane].spans == [None]:
                    self._donate(span, lane, 0)
            if position == self._resume_at and self._states:
                for lane in (*self._paged, *self._states):
                    self._hold_for_next_turn(span, lane)

    def _append(self, lane: int) -> None:
        self._lanes[lane].slots.append(self._cache.allocate(lane))
        self._lanes[lane].spans.append(None)

    def _copy_on_write(self, lane: int, column: int) -> None:
        columns = self._lanes[lane]
        source = columns.slots[column]
        if (span := columns.spans[column]) and lane in self._states:
            self._points.leave(span, lane)
        self._let_go(lane, column)
        # In a full pool this may evict the source itself, and then its bytes are already in place.
        target = columns.slots[column] = self._cache.allocate(lane)
        if target != source:
            self._cache.work.copies.append(Copy(lane, source, target))
        columns.unsent = min(columns.unsent, column)

    def _seal(self, column: int, end: int) -> None:
        hashes, start = self._hashes, column * self._block
        info = SpanInfo(
            hashes.ending_at(end),
            hashes.parent_of(column),
            hashes.root,
            start,
            hashes.between(start, end),
            self._session_id,
        )
        span = self._cache.spans.unlisted(info) if self.private else self._cache.spans.obtain(info)
        span.uses += 1
        span.last_used = self._cache.clock.time()
        for lane in self._paged:
            self._donate(span, lane, column)
        self.sealed = end

    def _donate(self, span: Span, lane: int, column: int) -> None:
        columns = self._lanes[lane]
        assert columns.spans[column] is None
        self._cache.lease(span, lane)
        columns.spans[column] = span
        kept = self._cache.install(span, lane, columns.slots[column])
        if kept != columns.slots[column]:
            columns.slots[column] = kept
            self.changed = True
            columns.unsent = min(columns.unsent, column)

    def _let_go(self, lane: int, column: int) -> None:
        columns = self._lanes[lane]
        if span := columns.spans[column]:
            self._cache.release(span, lane)
        else:
            self._cache.device[lane].give_back(lane, columns.slots[column])
        columns.slots[column], columns.spans[column] = 0, None
