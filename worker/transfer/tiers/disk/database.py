"""The index, in SQLite. It holds nothing that the files do not, so a damaged one is replaced.

The folder may be on NFS, where SQLite's write-ahead log cannot work and its locks are not promised
to. So it has a rollback journal, and each use takes a lock file, opens the database and closes it:
NFS shows a file's changes to whoever opens it after its writer has closed it.

It holds no tokens, since SQLite can leave copies of a deleted row in pages that it has rearranged.
"""

import errno
import fcntl
import logging
import os
import secrets
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from sqlite3 import Connection

from kvmesh.worker.transfer.tiers.disk.names import make_private

log = logging.getLogger("kvmesh.cache")

_LOCK_SECONDS = 30.0
_DAMAGE = {
    sqlite3.SQLITE_CORRUPT,
    sqlite3.SQLITE_NOTADB,
    sqlite3.SQLITE_ERROR,  # such as a missing table
    sqlite3.SQLITE_CONSTRAINT,
}

# A column with no type cannot be joined through its index.
_SCHEMA = """
-- `epoch` differs in each index that a folder has had. `changes` numbers the changes to spans.
CREATE TABLE state (epoch INTEGER, bytes INTEGER, changes INTEGER, audited_at REAL);
CREATE TABLE shelves (id INTEGER PRIMARY KEY, name TEXT UNIQUE, spans INTEGER);
-- `writer` tells which ranks may append. `size` is where the last piece ends.
CREATE TABLE files (
    id INTEGER PRIMARY KEY, shelf INTEGER, name TEXT, writer TEXT, size INTEGER,
    UNIQUE (shelf, name)
);
-- `changed` is null until a piece is ready. A `leaf` is a span that none here continues.
CREATE TABLE spans (
    id INTEGER PRIMARY KEY, shelf INTEGER, hash BLOB, parent BLOB, marks BLOB,
    start INTEGER, length INTEGER, session INTEGER, used REAL, leaf INTEGER, changed INTEGER,
    UNIQUE (shelf, hash)
);
CREATE INDEX children ON spans (shelf, parent, marks);
CREATE INDEX leaves ON spans (used) WHERE leaf;
CREATE INDEX changes ON spans (shelf, changed);
CREATE TABLE pieces (
    span INTEGER, file INTEGER, at INTEGER, size INTEGER, lane INTEGER, extent TEXT, ready INTEGER,
    PRIMARY KEY (span, file, at)
) WITHOUT ROWID;
CREATE INDEX places ON pieces (file, at);
-- The spans that were deleted last, for those who follow the changes.
CREATE TABLE gone (id INTEGER PRIMARY KEY, shelf INTEGER, hash BLOB);
"""


class IndexDamaged(OSError):
    """The index has been deleted for it, and the next use finds an empty one."""


@contextmanager
def locked(path: Path, shared: bool = False, seconds: float = _LOCK_SECONDS) -> Iterator[None]:
    """Raises `TimeoutError` if others hold it for that long."""
    descriptor = os.open(path, (os.O_RDONLY if shared else os.O_RDWR) | os.O_CREAT, 0o600)
    try:
        began, kind = time.monotonic(), fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
                break
            if (waited := time.monotonic() - began) >= seconds:
                raise TimeoutError(errno.ETIMEDOUT, f"another process holds {path}")
            time.sleep(0.0003 + waited / 50)
        yield
    finally:
        os.close(descriptor)


class Database:
    """Any thread may use it. Every failure is an `OSError`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._path = folder / "index.sqlite"
        self._lock = folder / "index.lock"

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """Makes nothing: with no index, it reads an empty one of epoch 0."""
        if not self._path.exists():
            with closing(_connect(":memory:")) as empty:
                _begin(empty, 0)
                yield empty
            return
        with self._guarded(), locked(self._lock, shared=True), closing(self._open()) as index:
            index.execute("BEGIN")
            yield index

    @contextmanager
    def locking(self) -> Iterator[None]:
        """Keeps everyone else from the index, and from making and moving files."""
        make_private(self.folder, 1)  # someone may have deleted the folder, to clear it
        with self._guarded(), locked(self._lock):
            yield

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        """Within `locking`. It is committed unless the block raises."""
        if not self._path.exists():
            self._create()
        with closing(self._open()) as index:
            index.execute("BEGIN IMMEDIATE")
            yield index
            index.execute("COMMIT")

    def delete(self) -> None:
        """Within `locking`."""
        for suffix in ("", "-journal", "-new"):
            Path(f"{self._path}{suffix}").unlink(missing_ok=True)

    def _open(self) -> Connection:
        return _connect(f"{self._path.absolute().as_uri()}?mode=rw")

    def _create(self) -> None:
        self.delete()
        new = Path(f"{self._path}-new")
        new.touch(0o600)
        with closing(_connect(new.absolute().as_uri())) as index:
            index.execute("PRAGMA journal_mode = OFF")
            _begin(index, 1 + secrets.randbits(62))
        new.replace(self._path)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, TypeError, ValueError, KeyError) as error:
            # SQLite has no checksums. An error with no code is about a value that cannot be right.
            if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF not in _DAMAGE:
                raise OSError(errno.EIO, f"its index failed: {error}") from error
            log.warning("%s is damaged (%r), and is made again from the files", self._path, error)
            with locked(self._lock):
                self.delete()
            raise IndexDamaged(errno.EIO, f"its index was damaged: {error}") from error


def _connect(uri: str) -> Connection:
    index = sqlite3.connect(uri, uri=True, isolation_level=None)
    try:
        # Lookups would wait for each sync. What a power cut tears, the audit mends.
        index.executescript("PRAGMA synchronous = OFF; PRAGMA secure_delete = ON")
    except BaseException:
        index.close()
        raise
    return index


def _begin(index: Connection, epoch: int) -> None:
    index.executescript(f"BEGIN; {_SCHEMA} INSERT INTO state VALUES ({epoch}, 0, 0, 0); COMMIT")
