"""A disk cache folder: its identity, one byte budget for all who share it, and its upkeep."""

import errno
import json
import logging
import re
import secrets
import shutil
import time
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path

from kvmesh.cluster.config.sizes import format_size
from kvmesh.worker.transfer.tiers.disk import audit, names
from kvmesh.worker.transfer.tiers.disk.database import Database, IndexDamaged
from kvmesh.worker.transfer.tiers.disk.header import VERSION
from kvmesh.worker.transfer.tiers.disk.ledger import Ledger, changing
from kvmesh.worker.transfer.tiers.disk.migration import Migration

log = logging.getLogger("kvmesh.cache")

_SPARE_BYTES, _SPARE_SHARE = 2**30, 0.05  # the smaller of these stays free on the disk
_MOST_YIELDED = 0.1  # of what the folder holds, to another program that fills its disk
_OPENING_SECONDS = 1.0
_SPANS_A_TURN = 128
# These may pass, and must not keep a group from replacing a lost one. Others mean a wrong path.
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO)


class CacheFolder:
    """Only files named as blocks are counted or deleted; anything else is left alone."""

    def __init__(self, root: Path, budget: int) -> None:
        """Takes about a second at most. `tend` does what is left of a migration or a rebuild."""
        self.root, self.budget = root, budget
        self.database = Database(root / f"v{VERSION}")
        self.migration = Migration(root, self.database)
        self.store_id = secrets.token_hex(8)
        self._chores: Generator[bool, None, None] | None = None
        self._opening = True
        try:
            with self.database.locking():
                self.store_id = self._identify()
        except OSError as error:
            if error.errno not in _DISK_FAULTS:
                raise
            with suppress(OSError):
                self.store_id = self._identify()  # one that is there can still be read
        deadline = time.monotonic() + _OPENING_SECONDS
        with suppress(OSError):  # the next turn of the upkeep meets it again, and tells of it
            while self.tend() and time.monotonic() < deadline:
                pass
        self._opening = False

    def tend(self) -> bool:
        """Do a little of the upkeep. False if none is left for now. For one thread."""
        self._chores = self._chores or self._upkeep()
        more = False
        try:
            more = next(self._chores, False)
        except IndexDamaged:
            self._chores = None
            return True
        finally:
            if not more:
                self._chores = None
        return more

    def close(self) -> None:
        """Leave the upkeep to others."""
        if self._chores is not None:
            self._chores.close()

    def make_room(self, ledger: Ledger, incoming: int) -> None:
        """For bytes that the ledger counts already. Raises if the disk is full of other things."""
        used = ledger.used()
        excess = min(
            used - self.budget, 2 * incoming
        )  # the upkeep sees to a budget that has shrunk
        disk = shutil.disk_usage(self.root)
        if disk.total:  # some network file systems do not say
            lacking = incoming + min(_SPARE_BYTES, int(disk.total * _SPARE_SHARE)) - disk.free
            # Emptying the cache would then be a loss for little gain.
            if lacking - incoming > _MOST_YIELDED * (used - incoming) or lacking >= used:
                raise OSError(errno.ENOSPC, f"only {format_size(disk.free)} of its disk is free")
            excess = max(excess, lacking)
        ledger.collect(excess)

    def _upkeep(self) -> Generator[bool, None, None]:
        database = self.database
        last = audit.audited_at(database)
        if not last:
            if self.migration.finished and not (self._opening or names.shelves(database.folder)):
                return  # someone has deleted the folder, and only a write makes it again
            with database.locking():
                self._identify()
        if not last or (audit.is_due(last) and not self._opening):
            yield from (True for _ in audit.audit(database))
        if not self.migration.finished:
            yield from (True for _ in self.migration.run())
        while self._shrink():
            yield True

    def _shrink(self) -> bool:
        """A step towards the budget, which may be less than the folder's last user had."""
        with self.database.reading() as index:
            ledger = Ledger(index, self.database.folder)
            if ledger.used() <= self.budget or ledger.empty:
                return False
        with self.database.locking(), changing(self.database) as ledger:
            ledger.collect(ledger.used() - self.budget, _SPANS_A_TURN)
        return True

    def _identify(self) -> str:
        """The id in the folder. If it has none, it gets this object's."""
        path, store_id = self.root / "kvmesh-store.json", self.store_id
        try:
            with suppress(FileNotFoundError):
                stored = json.loads(path.read_bytes())
                if not re.fullmatch(r"[0-9a-f]{16}", stored["store_id"]):
                    raise ValueError("its id is not 16 hex digits")
                store_id = stored["store_id"]
                if stored["version"] >= VERSION:
                    return store_id
        except (ValueError, KeyError, TypeError) as error:
            log.warning("%s is damaged (%r), and is written again", path, error)
        new = self.database.folder / "store.new"
        try:
            new.touch(0o600)
            new.write_text(json.dumps({"version": VERSION, "store_id": store_id}))
            new.replace(path)
        except OSError as error:
            if error.errno not in _DISK_FAULTS:
                raise
        return store_id
