"""What a folder holds for a group: the spans of one prompt, or all of them, change by change."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import groupby
from operator import attrgetter
from sqlite3 import Connection
from typing import Any, NamedTuple

from kvmesh.cluster.cache.hashing import HASH_BYTES, TOKEN_BYTES, PrefixHashes
from kvmesh.cluster.cache.identity import Tier
from kvmesh.cluster.cache.layout import CacheLayout, LaneKind, coordinates
from kvmesh.cluster.protocol.messages import DiskChanges, DiskCursor, Place, SpanRecord
from kvmesh.worker.cache.spans import common_tokens
from kvmesh.worker.cache.work import SpanInfo, Stored
from kvmesh.worker.transfer.tiers.disk import header, names, rows
from kvmesh.worker.transfer.tiers.disk.cover import assemble, receipt
from kvmesh.worker.transfer.tiers.disk.folder import CacheFolder
from kvmesh.worker.transfer.tiers.disk.header import DamagedPiece, Extent

_NEIGHBOURS = 8  # on each side
_HASHES_A_QUERY = 500
_CHANGES_A_PAGE = 256

_PIECES = "(SELECT group_concat(lane || ':' || extent) FROM pieces WHERE span = spans.id AND ready)"
# A damaged row must reach neither the scheduler nor a gateway.
_SOUND = f"""
    typeof(hash) || typeof(parent) || typeof(session) || typeof(start) || typeof(length)
    = 'blobblobintegerintegerinteger' AND length(hash) = {HASH_BYTES} AND start >= 0 AND length > 0
"""


class _Neighbour(NamedTuple):
    """A span that begins like a block of a prompt, and where a header has its tokens."""

    marks: int  # that the two share
    hash: bytes
    lanes: int
    file: str
    at: int


class Catalog:
    """Any thread may use it."""

    def __init__(self, folder: CacheFolder, layout: CacheLayout, ranks: Sequence[int]) -> None:
        """A lane counts as held if the folder has the part of each of these `ranks`.

        The others may have folders of their own, so their parts are found missing only by a read.
        """
        self._folder = folder
        self._layout = layout
        self._shelf = names.shelf_name(layout.format.fingerprint, layout.block_size)
        self._wanted = [_extents(layout, lane, ranks) for lane in range(len(layout.lanes))]
        self._paged = layout.mask_of(LaneKind.PAGED)
        self._states = layout.mask_of(LaneKind.STATE)
        # A drafter's full lane may follow its target's windows.
        full = (n for n, rule in enumerate(layout.lanes) if not rule.forgets and rule.layers)
        self._longest_kept = 1 << next(full, 0)
        self._lanes = lru_cache(1024)(self._lanes_of)
        self._places = lru_cache(1024)(self._places_of)

    def find(self, prompt: PrefixHashes, known: Callable[[bytes], bool]) -> list[Stored]:
        """The spans that a match could use, less the whole blocks that are `known`."""
        blocks, size = prompt.blocks, prompt.block_size
        self._folder.migration.hurry([prompt.root, *blocks])
        ends = range(size, len(prompt) + 1, size)
        held = [self._paged if known(block) else 0 for block in blocks]
        with self._folder.database.reading() as index:
            shelf = rows.shelf_id(index, self._shelf)
            unknown = [end for end, lanes in zip(ends, held, strict=True) if not lanes]
            found = self._ending_at(index, shelf, prompt, unknown)
            for span, lanes in found:
                held[span.start // size] = lanes
            edges = self._edges(held)
            near = [self._closest(index, shelf, prompt, block) for block in edges]
            for block in edges:
                found += self._short_spans(index, shelf, prompt, block)
            if self._states:
                found += self._last_state(index, shelf, prompt, held[: max(edges)])
        return found + [stored for some in near for stored in self._furthest(prompt, some)]

    def end(self) -> DiskCursor:
        """From here on, `changes` gives only what is still to happen."""
        with self._folder.database.reading() as index:
            return _end(index)

    def changes(self, after: DiskCursor) -> DiskChanges:
        """Some spans that have changed since, as they are now. Too old a cursor begins anew."""
        columns = f"hash, parent, start, length, session, {_PIECES}"
        with self._folder.database.reading() as index:
            shelf, end = rows.shelf_id(index, self._shelf), _end(index)
            if anew := after.epoch != end.epoch or after.gone < end.gone - rows.GONE_KEPT:
                after = DiskCursor(end.epoch, 0, end.gone)
            page = f"shelf = {shelf} AND changed > ? AND {_SOUND} ORDER BY changed LIMIT ?"
            query = f"SELECT changed, {columns} FROM spans WHERE {page}"
            changed = index.execute(query, (after.changed, _CHANGES_A_PAGE)).fetchall()
            # A span that has been written again since is among the changed.
            query = """
                SELECT id, hash FROM gone WHERE id > ? AND shelf = ? AND typeof(hash) = 'blob'
                AND NOT EXISTS (
                    SELECT 1 FROM spans WHERE (shelf, hash) = (gone.shelf, gone.hash) AND changed
                ) ORDER BY id LIMIT ?"""
            gone = index.execute(query, (after.gone, shelf, _CHANGES_A_PAGE)).fetchall()
            count = index.execute("SELECT spans FROM shelves WHERE id = ?", (shelf,)).fetchone()
            records = [self._record(*row) for row in changed]
        cursor = DiskCursor(
            end.epoch,
            changed[-1][0] if len(changed) == _CHANGES_A_PAGE else end.changed,
            gone[-1][0] if len(gone) == _CHANGES_A_PAGE else end.gone,
        )
        spans = int(count[0]) if count else 0
        return DiskChanges(cursor, anew, cursor != end, records, [row[1] for row in gone], spans)

    def _record(self, _: int, *row: Any) -> SpanRecord:
        own, parent, start, length, session, pieces = row
        session += rows.SESSION_SHIFT
        return SpanRecord(own, parent, start, start + length, session, self._places(pieces))

    def _places_of(self, pieces: str | None) -> tuple[Place, ...]:
        lanes = self._lanes(pieces)
        return tuple(Place(n, Tier.DISK, -1) for n in range(lanes.bit_length()) if lanes >> n & 1)

    def _lanes_of(self, pieces: str | None) -> int:
        """The bit mask of the lanes that are whole."""
        listed = [piece.partition(":") for piece in pieces.split(",")] if pieces else []
        lanes = 0
        for lane, rule in enumerate(self._layout.lanes):
            extents = tuple(rows.parse_extent(text) for of, _, text in listed if of == str(lane))
            lanes |= all(assemble(own, extents, rule.layers) for own in self._wanted[lane]) << lane
        return lanes

    def _ending_at(
        self, index: Connection, shelf: int, prompt: PrefixHashes, ends: Sequence[int]
    ) -> list[Stored]:
        """The prompt's own spans. It has their tokens, so no file is opened."""
        size, found = prompt.block_size, []
        for first in range(0, len(ends), _HASHES_A_QUERY):
            by_hash = {prompt.ending_at(end): end for end in ends[first : first + _HASHES_A_QUERY]}
            query = f"""
                SELECT hash, session, CAST(used AS REAL), {_PIECES} FROM spans
                WHERE shelf = ? AND hash IN ({",".join("?" * len(by_hash))}) AND {_SOUND}"""
            for own, session, used, pieces in index.execute(query, (shelf, *by_hash)).fetchall():
                start = (by_hash[own] - 1) // size * size
                parent, tokens = (
                    prompt.parent_of(start // size),
                    prompt.between(start, by_hash[own]),
                )
                session += rows.SESSION_SHIFT
                span = SpanInfo(own, parent, prompt.root, start, tokens, session, 1, used or 0.0)
                found.append(Stored(span, self._lanes(pieces)))
        return found

    def _edges(self, held: list[int]) -> set[int]:
        """The blocks that a match may end in, after whole ones that have these lanes."""
        size, some = self._layout.block_size, [n + 1 for n, lanes in enumerate(held) if lanes]
        ends, edges = range(size, size * len(held) + 1, size), {max(some, default=0)}
        for also in {self._states, ~self._longest_kept}:  # the second finds where prompts branch
            edges.add(self._layout.resumable(ends, [lanes | also for lanes in held]))
        return edges

    def _last_state(
        self, index: Connection, shelf: int, prompt: PrefixHashes, held: list[int]
    ) -> list[Stored]:
        """A recurrent state is kept where a prompt ended, which may be in any block before."""
        layout, found = self._layout, []
        ends = range(layout.block_size, layout.block_size * len(held) + 1, layout.block_size)
        before_its_end = (len(prompt) - 1) // layout.block_size
        whole = layout.resumable(ends[:before_its_end], held)
        for block in reversed(range(whole, len(held))):
            for span, lanes in self._short_spans(index, shelf, prompt, block):
                found.append(Stored(span, lanes))
                end = span.start + span.length
                chain = [*ends[:block], end], [*held[:block], lanes]
                if end < len(prompt) and layout.resumable(*chain) > block:
                    whole = block
            if whole == block:
                break
        return found

    def _short_spans(
        self, index: Connection, shelf: int, prompt: PrefixHashes, block: int
    ) -> list[Stored]:
        """Those of a block that the prompt goes through, or ends with."""
        start = block * prompt.block_size
        ends = range(start + 1, min(start + prompt.block_size, len(prompt) + 1))
        return self._ending_at(index, shelf, prompt, ends)

    def _closest(
        self, index: Connection, shelf: int, prompt: PrefixHashes, block: int
    ) -> list[_Neighbour]:
        """The spans that go furthest into a block, by their marks, the furthest first."""
        start, parent = block * prompt.block_size, prompt.parent_of(block)
        tokens = prompt.between(start, start + prompt.block_size)
        marks, near = rows.marks_of(parent, tokens), []
        # Less than a mark's tokens are worth fetching only if they are the prompt's last but one.
        least = len(tokens) > rows.MARK_TOKENS * TOKEN_BYTES
        place = (
            "SELECT name, at FROM pieces JOIN files ON id = file WHERE span = ? AND ready LIMIT 1"
        )
        for side, order in ((">=", "ASC"), ("<", "DESC")) if tokens else ():
            query = f"""
                SELECT id, hash, marks, {_PIECES} FROM spans
                WHERE shelf = ? AND parent = ? AND marks {side} ? AND typeof(marks) = 'blob'
                ORDER BY marks {order} LIMIT {_NEIGHBOURS}"""
            for span, own, theirs, pieces in index.execute(query, (shelf, parent, marks)):
                if (shared := rows.common_marks(marks, theirs)) < least:
                    break
                for file, at in index.execute(place, (span,)):
                    file = rows.checked_file(self._shelf, file)
                    near.append(_Neighbour(shared, own, self._lanes(pieces), file, at))
        return sorted(near, key=attrgetter("marks"), reverse=True)

    def _furthest(self, prompt: PrefixHashes, near: list[_Neighbour]) -> Iterator[Stored]:
        """Marks can agree by chance, so it reads on until tokens have borne them out."""
        for marks, equals in groupby(near, attrgetter("marks")):
            borne_out = False
            for neighbour in equals:
                if span := self._read(neighbour):
                    yield Stored(span, neighbour.lanes)
                    own = prompt.between(span.start, span.start + span.length)
                    far = common_tokens(own, span.tokens) >= marks * rows.MARK_TOKENS
                    borne_out |= far and neighbour.lanes & self._paged == self._paged
            if borne_out:
                return

    def _read(self, neighbour: _Neighbour) -> SpanInfo | None:
        """A fault is dealt with if the block is ever fetched."""
        path = self._folder.database.folder / self._shelf / neighbour.file
        with suppress(OSError, DamagedPiece), open(path, "rb", buffering=0) as opened:
            found = header.read_header(opened.fileno(), neighbour.at)
            header.check_place(found, self._shelf, neighbour.file)
            if found.piece.span.hash == neighbour.hash:
                return found.piece.span
        return None


def _extents(layout: CacheLayout, lane: int, ranks: Sequence[int]) -> set[Extent]:
    """What those ranks, of which one is rank 0, write of a lane."""
    extents = set()
    for rank in {*ranks} & {*layout.keepers(lane)}:
        stage, share = coordinates(rank, layout.tensor_ranks, layout.stages)
        heads = layout.lanes[lane].head_range(share, layout.tensor_ranks)
        extents.add(Extent(heads, header.layer_bits(layout.layers_of(lane, stage))))
    return extents or {receipt(layout)}


def _end(index: Connection) -> DiskCursor:
    query = "SELECT epoch, changes, (SELECT coalesce(max(id), 0) FROM gone) FROM state"
    return DiskCursor(*map(int, index.execute(query).fetchone()))
