"""Which lines of a batch are left, and in what order. It takes no memory for each.

The output is the only record of what is done. The index is made anew by each run, in a temporary
SQLite database.
"""

import fcntl
import sqlite3
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import BinaryIO

import msgspec

from kvmesh.batch.rows import Answer, BadRow, Line, Row, read_line, read_lines
from kvmesh.cluster.errors import StartupError

_SCHEMA = """CREATE TABLE lines (
    id TEXT PRIMARY KEY, number INT, offset INT, custom_id TEXT, prefix BLOB, done INT DEFAULT 0
); CREATE INDEX by_name ON lines (custom_id, number)"""
_ANSWER_START = b'{"id":"batch_req_'


class Ledger:
    def __init__(self, source: BinaryIO, target: BinaryIO, index: sqlite3.Connection) -> None:
        self.total = self.done = self.failed = 0
        self._source, self._target, self._index = source, target, index

    def read(self, advance: Callable[[int], None]) -> None:
        """Index the input, and strike out what the output has. `advance` gets bytes of input."""
        self._index.executescript(_SCHEMA)
        for line in read_lines(self._source):
            try:
                name, prefix = (row := line.row()).custom_id, row.prefix_key()
            except BadRow:
                name, prefix = None, b""
            entry = line.id, line.number, line.offset, name, prefix
            self._index.execute("INSERT INTO lines VALUES (?, ?, ?, ?, ?, 0)", entry)
            self.total += 1
            advance(len(line.data))
        if not self.total:
            raise StartupError(f"{self._source.name} has no rows")
        self._resume()

    def left(self) -> Iterator[tuple[Line, Row]]:
        """Those with one prefix follow each other. Bad ones are answered on the way."""
        ordered = "SELECT id, number, offset FROM lines WHERE NOT done ORDER BY prefix, number"
        for name, number, offset in self._index.execute(ordered):
            self._source.seek(offset)
            if (line := read_line(self._source, number)) is None or line.id != name:
                raise StartupError(f"{self._source.name} has changed during the run")
            try:
                row = line.row()
                earliest = "SELECT min(number) FROM lines WHERE custom_id = ?"
                (first,) = self._index.execute(earliest, (row.custom_id,)).fetchone()
                if first != number:
                    raise BadRow(f"line {first} has this custom_id too", row.custom_id)
            except BadRow as bad:
                self.write(Answer.failed(line, bad.custom_id, "invalid_row", str(bad)))
            else:
                yield line, row

    def write(self, answer: Answer) -> None:
        self._target.write(msgspec.json.encode(answer) + b"\n")
        self._target.flush()
        self.done += 1
        self.failed += answer.error is not None

    def _resume(self) -> None:
        target, kept = self._target, 0
        target.seek(0)
        for number, data in enumerate(target, 1):
            torn = not data.endswith(b"\n")
            if torn and _ANSWER_START.startswith(data[: len(_ANSWER_START)].rstrip(b"\0")):
                break  # the run before was killed as it wrote this
            try:
                answer = msgspec.json.decode(data, type=Answer)
                strike = "UPDATE lines SET done = 1 WHERE id = ? AND NOT done"
                known = self._index.execute(strike, (answer.id,)).rowcount
            except (ValueError, msgspec.DecodeError):
                known = 0
            if not known:
                raise StartupError(
                    f"line {number} of {target.name} answers no row of {self._source.name}; "
                    "remove that line, or choose another output"
                )
            kept += len(data)
            self.done += 1
            self.failed += answer.error is not None
        target.truncate(kept)


@contextmanager
def open_ledger(source: Path, target: Path) -> Iterator[Ledger]:
    try:
        with ExitStack() as files:
            for path in (source, target):
                if path.exists() and not path.is_file():
                    raise StartupError(f"{path} must be a regular file, since it is read twice")
            reading = files.enter_context(source.open("rb"))
            if reading.peek(2).startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
                raise StartupError(f"{source} is in UTF-16; save it as UTF-8")
            if reading.peek(64).removeprefix(BOM_UTF8).lstrip().startswith(b"["):
                raise StartupError(f"{source} is a JSON array; write one object on each line")
            if target.exists() and target.samefile(source):
                raise StartupError("the output must be another file than the input")
            writing = files.enter_context(target.open("a+b"))
            try:
                fcntl.flock(writing, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StartupError(f"another run is writing {target}") from None
            yield Ledger(reading, writing, files.enter_context(closing(sqlite3.connect(""))))
    except OSError as error:
        raise StartupError(f"cannot use {error.filename or target}: {error.strerror}") from None
    except sqlite3.OperationalError as error:
        raise StartupError(f"cannot keep an index in TMPDIR: {error}") from None
