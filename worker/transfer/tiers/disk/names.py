"""Where files lie: `SHELF/DRAWER/ROOT-ID.blocks`. A shelf has one model's, in 256 drawers.

The names alone say whose a file is, so a clear depends neither on the index nor on any content.
"""

import os
import re
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path

from kvmesh.cluster.cache.hashing import prefix_of_digest
from kvmesh.cluster.cache.key import CacheScope

DRAWERS = [f"{number:02x}" for number in range(256)]

_SHELF = re.compile(r"[0-9a-f]{64}-\d+")
_FILE = re.compile(r"[0-9a-f]{2}/[0-9a-f]{32}-[0-9a-f]{16}\.blocks")


def shelf_name(fingerprint: str, block_size: int) -> str:
    return f"{sha256(fingerprint.encode()).hexdigest()}-{block_size}"


def block_size_of(shelf: str) -> int:
    return int(shelf.rpartition("-")[2])


def prefix_on(shelf: str, scope: CacheScope) -> bytes:
    return prefix_of_digest(bytes.fromhex(shelf.partition("-")[0]), scope)


def file_name(root: bytes, identifier: str) -> str:
    """Within its shelf. `identifier` is 16 hex digits."""
    return f"{identifier[:2]}/{root.hex()}-{identifier}.blocks"


def root_of(file: str) -> bytes:
    return bytes.fromhex(file[3:35])


def is_ours(shelf: str, file: str) -> bool:
    return bool(_SHELF.fullmatch(shelf) and _FILE.fullmatch(file))


def listing(folder: Path) -> list[str]:
    """Empty if it is no folder. One that cannot be listed is an error, as it may hold blocks."""
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def shelves(folder: Path) -> list[str]:
    return [name for name in listing(folder) if _SHELF.fullmatch(name)]


def files(shelf: Path, drawer: str, root: bytes = b"") -> Iterator[str]:
    """Those of a drawer that are named as ours, and whose roots begin with `root`."""
    prefix = root.hex()
    names = (f"{drawer}/{name}" for name in listing(shelf / drawer) if name.startswith(prefix))
    return filter(_FILE.fullmatch, names)


def make_private(folder: Path, levels: int) -> None:
    """Make a folder if it is missing. It and the `levels` above it are made for the owner alone."""
    if not folder.is_dir():
        for each in (*reversed(folder.parents[:levels]), folder):
            each.mkdir(mode=0o700, parents=True, exist_ok=True)
