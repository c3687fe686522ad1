"""The disk tier, as one rank sees it: it saves and reads its own heads and layers of blocks."""

import logging
import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import chain

import torch
from torch import Tensor

from kvmesh.cluster.cache.key import CacheScope
from kvmesh.cluster.cache.layout import LaneKind
from kvmesh.cluster.logs import Seldom
from kvmesh.worker.cache.work import BlockRef, Report, SpanInfo
from kvmesh.worker.transfer.tiers.disk import header, names, piece, rows
from kvmesh.worker.transfer.tiers.disk.cover import Take, assemble, layers_in, receipt
from kvmesh.worker.transfer.tiers.disk.folder import CacheFolder
from kvmesh.worker.transfer.tiers.disk.header import DamagedPiece, Extent, Piece
from kvmesh.worker.transfer.tiers.disk.ledger import changing
from kvmesh.worker.transfer.tiers.disk.purge import purge
from kvmesh.worker.transfer.tiers.disk.rows import Location
from kvmesh.worker.transfer.tiers.disk.writer import Write, Writer
from kvmesh.worker.transfer.tiers.shard import CacheShard

log = logging.getLogger("kvmesh.cache")

_UNWRITABLE = "blocks are not being written to the disk cache: %s"


class DiskTier:
    """One thread saves, purges and tends; any may read. It keeps nothing for each span."""

    def __init__(
        self, folder: CacheFolder, shard: CacheShard, report: Callable[[Report], None]
    ) -> None:
        layout = shard.layout
        self._folder = folder
        self._shard = shard
        self._report = report
        self._shelf = names.shelf_name(layout.format.fingerprint, layout.block_size)
        self._own = [
            Extent(shard.heads(lane), header.layer_bits(shard.layers(lane)))
            if shard.layers(lane) or not rule.layers
            else receipt(layout)
            for lane, rule in enumerate(layout.lanes)
        ]
        name = ",".join(map(rows.extent_text, self._own))
        self._writer = Writer(folder, self._shelf, name, lambda *of: bool(self._assemble(*of)))
        self._read: deque[bytes] = deque()  # spans whose use the index has yet to hear of
        self._log = Seldom(log)

    def save(self, blocks: Sequence[tuple[BlockRef, Sequence[Tensor]]]) -> None:
        """Each with one slot's parts, on the host, or with none for a `receipt`."""
        try:
            self._note_reads()
            saved = self._writer.write([self._encode(*each) for each in blocks])
        except OSError as error:
            self._log.warning(_UNWRITABLE, error)
            self._report(Report(refused=[(block.span.hash, block.lane) for block, _ in blocks]))
        else:
            self._report(Report(found=[(each.span, each.lane) for each in saved]))

    def read(self, blocks: Sequence[BlockRef], into: Sequence[Tensor]) -> list[int]:
        """Fill a row of the parts for each block of one lane. Returns the rows that failed."""
        self._folder.migration.hurry(block.span.parent for block in blocks)
        keys = [(block.span.hash, block.lane) for block in blocks]
        with self._folder.database.reading() as index:
            stored = rows.locations(index, self._shelf, keys)
        plans = [self._plan(key[1], places) for key, places in zip(keys, stored, strict=True)]
        failed = []
        with ExitStack() as stack:
            files = self._open({place.file for place, _ in chain(*plans)}, stack)
            for row, (block, plan) in enumerate(zip(blocks, plans, strict=True)):
                parts = [part[row] for part in into]
                if plan and all(self._take(files, block, *each, parts) for each in plan):
                    self._read.append(block.span.hash)
                else:
                    failed.append(row)
        if failed:
            self._report(Report(lost=[keys[row] for row in failed]))
        return failed

    def purge(self, key: CacheScope) -> None:
        """Delete a cache key's blocks, or all, also of other models. Raises if any may be left."""
        purge(self._folder.root, key)

    def tend(self) -> bool:
        """Do a little of the folder's upkeep. False if none is left for now."""
        try:
            self._note_reads()
            return self._folder.tend()
        except OSError as error:
            self._log.warning(_UNWRITABLE, error)
            return False

    def close(self) -> None:
        self._folder.close()
        try:
            self._note_reads()
        except OSError as error:
            self._log.warning(_UNWRITABLE, error)

    def _assemble(self, lane: int, pieces: tuple[Extent, ...]) -> dict[int, list[Take]] | None:
        return assemble(self._own[lane], pieces, self._shard.layout.lanes[lane].layers)

    def _encode(self, block: BlockRef, parts: Sequence[Tensor]) -> Write:
        layout, span, extent = self._shard.layout, block.span, self._own[block.lane]
        if not parts:
            parts = [torch.zeros(1, dtype=torch.uint8)]
        elif layout.lanes[block.lane].kind is LaneKind.PAGED:
            # The rest of a short block is stale, and may be another request's.
            parts = [part[:, :, : span.length] for part in parts]
        metadata = header.describe(layout.format.fingerprint, span, block.lane, extent)
        data = piece.encode(metadata, parts)
        return Write(Piece(span, block.lane, extent, sum(map(len, data))), data)

    def _plan(self, lane: int, places: list[Location]) -> list[tuple[Location, list[Take]]]:
        """Empty if the pieces lack some of this rank's part. One that is just that part is best."""
        places = [place for place in places if place.extent == self._own[lane]] or places
        takes = self._assemble(lane, tuple(place.extent for place in places)) or {}
        return [(places[index], some) for index, some in takes.items()]

    def _open(self, wanted: set[str], stack: ExitStack) -> dict[str, int | OSError]:
        files: dict[str, int | OSError] = {}
        for name in wanted:
            try:
                file = os.open(self._folder.database.folder / self._shelf / name, os.O_RDONLY)
                stack.callback(os.close, file)
                if hasattr(os, "posix_fadvise"):  # the next blocks are read while these are checked
                    os.posix_fadvise(file, 0, 0, os.POSIX_FADV_SEQUENTIAL)
                files[name] = file
            except OSError as error:
                files[name] = error
        return files

    def _take(
        self,
        files: dict[str, int | OSError],
        block: BlockRef,
        place: Location,
        takes: list[Take],
        into: Sequence[Tensor],
    ) -> bool:
        try:
            if isinstance(file := files[place.file], OSError):
                raise file
            self._copy(file, block, place, takes, into)
        except (OSError, DamagedPiece) as error:
            self._reject(block.span, place, error)
            return False
        return True

    def _copy(
        self, file: int, block: BlockRef, place: Location, takes: list[Take], into: Sequence[Tensor]
    ) -> None:
        span, rule = block.span, self._shard.layout.lanes[block.lane]
        found = header.read_header(file, place.at)
        header.check_place(found, self._shelf, place.file)
        stored = found.piece
        if (stored.span.hash, stored.lane, stored.extent) != (span.hash, block.lane, place.extent):
            raise DamagedPiece("it is not the span, lane, heads and layers that the index says")
        shapes = [[len(place.extent.heads), *part.shape[1:]] for part in into]
        for shape in shapes:
            if rule.layers:
                shape[1] = len(layers_in(place.extent, rule.layers))
            if rule.kind is LaneKind.PAGED:
                shape[2] = span.length
        whole = all(take.source == take.target for take in takes) and all(
            part.is_contiguous() and [*part.shape] == shape == [*part[takes[0].target].shape]
            for part, shape in zip(into, shapes, strict=True)
        )
        if whole:
            piece.read_into(file, place.at, found, into)
            return
        parts = [torch.empty(size, dtype=to.dtype) for size, to in zip(shapes, into, strict=True)]
        piece.read_into(file, place.at, found, parts)
        for part, target in zip(parts, into, strict=True):
            for take in takes:
                source = part[take.source]
                target[take.target][tuple(map(slice, source.shape))] = source

    def _reject(self, span: SpanInfo, place: Location, error: Exception) -> None:
        database = self._folder.database
        try:
            with database.locking(), changing(database) as ledger:
                shelf = ledger.shelf(self._shelf)
                if not (found := ledger.find_piece(shelf, span.hash, place.file, place.at)):
                    return  # collected, by whoever last wrote to the folder
                if isinstance(error, FileNotFoundError):
                    ledger.drop_from(found[1], 0)
                else:
                    ledger.drop([found])
        except OSError as failure:
            self._log.warning(_UNWRITABLE, failure)
        log.warning("skipped a block of %s in the disk cache: %s", place.file, error)

    def _note_reads(self) -> None:
        if spans := [self._read.popleft() for _ in range(len(self._read))]:
            with self._folder.database.locking(), changing(self._folder.database) as ledger:
                ledger.touch(ledger.shelf(self._shelf), spans, time.time())
