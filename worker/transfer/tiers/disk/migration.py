"""Takes in a format 1 folder, which has a file for each piece. No byte is copied.

A file is entered in the index, and then renamed into format 2. A kill between the two leaves it
where it was, and its new name is made from the old, so doing both again is harmless.
"""

import logging
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from kvmesh.cluster.cache.hashing import root_hash
from kvmesh.cluster.cache.key import CacheScope, WholeTenant
from kvmesh.worker.transfer.tiers.disk import names
from kvmesh.worker.transfer.tiers.disk.database import Database
from kvmesh.worker.transfer.tiers.disk.header import (
    NAME_1,
    DamagedPiece,
    Piece,
    check_place,
    read_header,
)
from kvmesh.worker.transfer.tiers.disk.ledger import Ledger, changing

log = logging.getLogger("kvmesh.cache")

_PARTIAL = ".kvmesh-partial-"
_FILES_A_TURN = 128


class _OldFile(NamedTuple):
    start: int
    hash: str
    parent: str
    path: str


class _Move(NamedTuple):
    source: str
    shelf: str
    file: str
    piece: Piece
    fingerprint: str
    used: float


class Migration:
    """Any thread may use it, and any number of processes may migrate one folder at once."""

    def __init__(self, root: Path, database: Database) -> None:
        self._root = root
        self._database = database
        self._lock = threading.Lock()
        # By the parent's hash, nearest the root first. None until the folder has been listed.
        self._left: dict[str, list[str]] | None = None if (root / "v1").is_dir() else {}
        self.finished = self._left is not None

    def hurry(self, parents: Iterable[bytes]) -> None:
        """Take in these spans' children now, since they are being looked for."""
        if not self.finished:
            with suppress(OSError):  # `run` will meet it too, and others' blocks can be read
                self._take([parent.hex() for parent in parents])

    def run(self) -> Iterator[None]:
        """Yields after each small part of the work."""
        with self._lock:
            left = self._listed()
            parents = [*reversed(left)]
        while parents:
            turn, count = [], 0
            while parents and count < _FILES_A_TURN:
                turn.append(parents.pop())
                count += len(left.get(turn[-1], ()))
            while self._take(turn, _FILES_A_TURN):
                yield
        self.finished = True
        _tidy(self._root)

    def _listed(self) -> dict[str, list[str]]:
        if self._left is None:
            left: dict[str, list[str]] = {}
            for file in _old_files(self._root):
                left.setdefault(file.parent, []).append(file.path)
            self._left = left
        return self._left

    def _take(self, parents: list[str], most: int | None = None) -> bool:
        """False if none of their children was left."""
        with self._lock:
            left = self._listed()
            paths = [(parent, path) for parent in parents for path in left.get(parent, ())][:most]
            for first in range(0, len(paths), _FILES_A_TURN):
                turn = paths[first : first + _FILES_A_TURN]
                self._move([move for _, path in turn if (move := _plan(path))])
                for parent, path in turn:
                    left[parent].remove(path)
                    if not left[parent]:
                        del left[parent]
        return bool(paths)

    def _move(self, moves: list[_Move]) -> None:
        database = self._database
        if not moves:
            return
        with database.locking():
            with changing(database) as ledger:
                moves = [m for m in moves if os.path.exists(m.source) and _enter(ledger, m)]
            for move in moves:
                target = database.folder / move.shelf / move.file
                names.make_private(target.parent, 1)
                with suppress(FileNotFoundError):  # a clear has taken it, and will take its row
                    os.replace(move.source, target)


def old_files_of(root: Path, key: CacheScope) -> list[Path]:
    """For a clear. With a key's files go those that do not say whose they are, as it may be its."""
    if isinstance(key, WholeTenant):  # this format had none
        return []
    chosen = [path for path in _all_paths(root) if path.name.startswith(_PARTIAL)]
    owned: set[str] = set()  # the cache key's roots and spans
    for file in _old_files(root):
        try:
            if key is not None:
                move = _read(file.path)
                owned.add(root_hash(move.fingerprint, key).hex())
                # The name also leads to the root, in case the header's has a flipped bit.
                if not owned & {move.piece.span.root.hex(), file.parent}:
                    continue
        except (OSError, DamagedPiece):
            if file.parent not in owned:
                chosen.append(Path(file.path))
                continue
        owned.add(file.hash)
        chosen.append(Path(file.path))
    return chosen


def _all_paths(root: Path) -> Iterator[Path]:
    for shelf in names.listing(root / "v1"):
        yield from ((root / "v1" / shelf / name) for name in names.listing(root / "v1" / shelf))


def _old_files(root: Path) -> list[_OldFile]:
    """Parents before their children."""
    files = []
    for shelf in names.listing(root / "v1"):
        folder = root / "v1" / shelf
        for found in filter(None, map(NAME_1.fullmatch, names.listing(folder))):
            files.append(_OldFile(int(found[1]), found[2], found[3], f"{folder}/{found[0]}"))
    return sorted(files)


def _read(path: str) -> _Move:
    *_, old_shelf, name = path.rsplit("/", 2)
    with open(path, "rb", buffering=0) as opened:
        header, status = read_header(opened.fileno(), 0), os.fstat(opened.fileno())
    piece, fingerprint = header.piece, header.metadata["fingerprint"]
    model, _, block_size = old_shelf.partition("-")
    shelf = names.shelf_name(fingerprint, int(block_size) if block_size.isdecimal() else 0)
    if not (model and shelf.startswith(model) and names.block_size_of(shelf)):
        raise DamagedPiece("its fingerprint is not that of its folder")
    if header.metadata.get("name") != name or f"-{piece.span.hash.hex()}-" not in name:
        raise DamagedPiece("its header does not match its name")
    if piece.size != status.st_size:
        raise DamagedPiece("its size is not what its header says")
    file = names.file_name(piece.span.root, sha256(name.encode()).hexdigest()[:16])
    check_place(header, shelf, file)
    return _Move(path, shelf, file, piece, fingerprint, status.st_mtime)


def _plan(path: str) -> _Move | None:
    try:
        return _read(path)
    except FileNotFoundError:
        pass  # another process has moved it
    except DamagedPiece as error:
        _reject(path, error)
    except OSError as error:
        log.warning("skipped %s in the disk cache: %s", path, error)
    return None


def _enter(ledger: Ledger, move: _Move) -> bool:
    shelf, span = ledger.shelf(move.shelf), move.piece.span
    query = """
        SELECT name FROM spans JOIN pieces ON span = spans.id JOIN files ON files.id = file
        WHERE spans.shelf = ? AND hash = ?"""
    # Under a wrong root, the file would escape its own key's clear.
    if (parents := ledger.one(query, shelf, span.parent)) and names.root_of(*parents) != span.root:
        _reject(move.source, DamagedPiece("its root is not its parent's"))
        return False
    if earlier := ledger.find_file(shelf, move.file):
        ledger.drop_from(earlier[0], 0)
    file = ledger.new_file(shelf, move.file)
    ledger.publish(shelf, ledger.add(shelf, file, 0, move.piece, move.used))
    return True


def _reject(path: str, error: DamagedPiece) -> None:
    log.warning("skipped %s in the disk cache: %s", path, error)
    with suppress(OSError):
        os.unlink(path)


def _tidy(root: Path) -> None:
    """Whatever is not ours stays, and so do the folders that hold it."""
    for path in _all_paths(root):
        if path.name.startswith(_PARTIAL):
            path.unlink(missing_ok=True)
    for folder in (*(root / "v1" / shelf for shelf in names.listing(root / "v1")), root / "v1"):
        with suppress(OSError):
            folder.rmdir()
    for name in ("kvmesh.usage", "kvmesh.lock"):
        (root / name).unlink(missing_ok=True)
