"""Deletes a cache key's blocks from a disk cache, whatever model, block size or format they have.

Files go by their names, before any row does. So the prompts are gone even if the index is damaged,
or the disk too full to change it.
"""

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from kvmesh.cluster.cache.key import CacheScope
from kvmesh.worker.transfer.tiers.disk import names, rows
from kvmesh.worker.transfer.tiers.disk.database import Database, IndexDamaged
from kvmesh.worker.transfer.tiers.disk.ledger import changing
from kvmesh.worker.transfer.tiers.disk.migration import old_files_of

_FILES_A_TURN = 32
_PAUSE_SECONDS = 0.002  # for lookups to get the lock


def purge(root: Path, key: CacheScope) -> None:
    """With None, everyone's. Deletes all that it can, and then raises if any may be left."""
    database = Database(root / "v2")
    # Format 1 first, so that a file which is migrated meanwhile is met in one place or the other.
    failures = _unlink(old_files_of(root, key)) + _unlink(_files_of(database.folder, key))
    if key is not None:
        with suppress(IndexDamaged):  # then it has been deleted, rows and all
            _forget(database, key)
    elif database.folder.is_dir():
        with database.locking():
            failures += _unlink(_files_of(database.folder, None))  # those begun meanwhile
            database.delete()
            with changing(database) as ledger:
                ledger.index.execute("UPDATE state SET audited_at = ?", (time.time(),))
    if failures:
        raise failures[0]


def purge_idle(path: str, key: CacheScope) -> None:
    """The same on a node where no group runs, and where none may ever have."""
    purge(Path(path).expanduser(), key)


def _files_of(folder: Path, key: CacheScope) -> Iterator[Path]:
    for shelf in names.shelves(folder):
        root = names.prefix_on(shelf, key)
        for drawer in names.listing(folder / shelf):
            yield from (folder / shelf / file for file in names.files(folder / shelf, drawer, root))


def _unlink(paths: Iterable[Path]) -> list[OSError]:
    failures = []
    for path in paths:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            failures.append(error)
    return failures


def _forget(database: Database, key: CacheScope) -> None:
    query = "SELECT name FROM files WHERE shelf = ?1 AND name > ?2 AND name < ?2 || 'g'"
    for shelf in names.shelves(database.folder):
        root = names.prefix_on(shelf, key).hex()
        with database.reading() as index:
            number = rows.shelf_id(index, shelf)
            drawers = (index.execute(query, (number, f"{each}/{root}")) for each in names.DRAWERS)
            files = [file for drawer in drawers for (file,) in drawer]
        for first in range(0, len(files), _FILES_A_TURN):
            with database.locking(), changing(database) as ledger:
                for file in files[first : first + _FILES_A_TURN]:
                    if found := ledger.find_file(ledger.shelf(shelf), file):
                        ledger.drop_from(found[0], 0)
            time.sleep(_PAUSE_SECONDS)
