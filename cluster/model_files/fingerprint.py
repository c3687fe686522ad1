"""The fingerprint of a model: equal only if the weights' content, the config and the dtype are.

It roots every prefix hash, and so is stored in disk caches: a change here empties all of them.
"""

import hashlib
import json
import logging
import os
import re
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from filelock import FileLock

from kvmesh.cluster.errors import StartupError

logger = logging.getLogger(__name__)

DUMMY_WEIGHTS = "dummy-1"  # stands for the file hashes; a new way to draw them needs a new name
_BOOKKEEPING = ("transformers_version", "_name_or_path")  # they change when a model is saved again
_SETTLED_NS = 2 * 10**9  # a younger file could change again within one tick of its timestamps


def fingerprint(model_config: Mapping[str, Any], dtype: str, weights: Sequence[str]) -> str:
    """`weights` are the files' hashes, in any order."""
    fields = {key: value for key, value in model_config.items() if key not in _BOOKKEEPING}
    text = json.dumps([fields, dtype, sorted(weights)], sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def with_drafter(model: str, drafter: str) -> str:
    """Of a model whose blocks hold a drafter's cache too: a fingerprint, or "mtp" for its head."""
    return hashlib.sha256(json.dumps([model, "drafter", drafter]).encode()).hexdigest()


def file_hashes(files: Sequence[Path], from_hub: bool) -> list[str]:
    """The SHA-256 of each file, so a folder and the hub agree about the same weights."""

    def file_hash(path: Path) -> str:
        # The hub's cache names a file by its hash, but that says nothing once it is overwritten.
        return _remembered_hash(path.resolve(), _notes_folder(path, from_hub))

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(file_hash, files))


def _notes_folder(path: Path, from_hub: bool) -> Path:
    """Not a model's own folder, which may be read-only. The hub's cache may outlast the user's."""
    if from_hub:
        repository = next(up.parent for up in path.parents if up.name == "snapshots")
        notes = repository / f"kvmesh-hashes-{os.getuid()}"
        if os.access(repository, os.W_OK):
            return notes
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "kvmesh" / "hashes"


def _remembered_hash(path: Path, notes: Path) -> str:
    note = notes / hashlib.sha256(os.fsencode(path)).hexdigest()
    digest = None
    try:
        note.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(note.with_suffix(".lock")):  # one rank reads the file, for all on the node
            status, now = path.stat(), time.time_ns()
            # The change time catches a copy that preserves both size and modification time.
            stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} "
            noted = note.read_text(errors="replace") if note.exists() else ""
            if match := re.fullmatch(re.escape(stamp) + "([0-9a-f]{64})", noted):
                return match[1]
            digest = _hash(path)
            if now - status.st_ctime_ns > _SETTLED_NS:
                note.write_text(stamp + digest)
    except OSError as error:
        logger.warning("cannot remember the hash of %s, so each start reads it: %s", path, error)
    return digest or _hash(path)


def _hash(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
