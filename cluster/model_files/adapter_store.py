"""A node's private copies of adapters, named by their content. Its processes share them.

So a version outlasts whatever happens to the folder that it came from. A copy that nobody has
touched for a while is deleted: gateways touch those that are loaded or in use.
"""

import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from kvmesh.cluster.config.group import GroupSettings
from kvmesh.cluster.errors import StartupError
from kvmesh.cluster.model_files.adapter import Adapter
from kvmesh.cluster.model_files.adapter_files import ADAPTER_WEIGHTS, AdapterConfig, read_factors
from kvmesh.cluster.model_files.agreement import Agree
from kvmesh.cluster.model_files.checkpoint import ADAPTER_CONFIG
from kvmesh.cluster.model_files.hub import Repository, Wanted

_FILES = ADAPTER_CONFIG, ADAPTER_WEIGHTS
_WANTED = Wanted(names=(ADAPTER_CONFIG,), pattern=ADAPTER_CONFIG, essential=((ADAPTER_CONFIG,),))
_IDLE_SECONDS = 600.0

# Gives the files of the copy with a digest from some other node, if any has it.
FindCopy = Callable[[str], dict[str, bytes] | None]


def no_copy(digest: str) -> None:
    return None


class AdapterStore:
    """Its methods block, and raise `StartupError` with what is wrong with "it"."""

    def __init__(
        self, scratch: Path, download_dir: str | None = None, elsewhere: FindCopy = no_copy
    ) -> None:
        self._folder = scratch / "adapters"
        self._download_dir = download_dir
        self._elsewhere = elsewhere

    def add(self, source: str, most_rank: int, commit: str | None = None) -> Adapter:
        """What a folder or a name on the hub holds now."""
        folder, commit = self._original(source, commit)
        rank = _check_rank(folder, most_rank)  # before anything is copied
        with self._new_copy() as copy:
            for name in _FILES:
                shutil.copyfile(folder / name, copy / name)
            rank = _check_rank(copy, rank)
            return Adapter(self._file_away(copy), rank, source, commit)

    def folder_of(self, adapter: Adapter) -> Path:
        folder, cause = self._folder / adapter.digest, "its files have changed"
        with suppress(FileNotFoundError):
            os.utime(folder)
            return folder
        try:
            self.add(adapter.source, adapter.rank, adapter.commit)
        except StartupError as error:
            cause = str(error)
        if not folder.is_dir() and (files := self._elsewhere(adapter.digest)):
            with self._new_copy() as copy:
                for name in _FILES:
                    (copy / name).write_bytes(files[name])
                self._file_away(copy)
        if not folder.is_dir():
            raise StartupError(f"no node has a copy of this version, and {cause}; load it again")
        return folder

    def read(self, digest: str) -> dict[str, bytes] | None:
        """For another node's `FindCopy`."""
        with suppress(FileNotFoundError):
            return {name: (self._folder / digest / name).read_bytes() for name in _FILES}
        return None

    def sweep(self) -> None:
        for folder in self._folder.glob("*"):
            with suppress(OSError):  # another process was first
                if time.time() - folder.stat().st_mtime > _IDLE_SECONDS:
                    # Renamed first, so that nobody finds half of it.
                    shutil.rmtree(folder.rename(folder.with_suffix(".gone")))

    def keep(self, adapters: Iterable[Adapter]) -> None:
        """Call it every few minutes. Those that are missing here are fetched, if they can be."""
        for adapter in adapters:
            with suppress(StartupError):  # a request that needs it gets the cause
                self.folder_of(adapter)
        self.sweep()

    def _original(self, source: str, commit: str | None) -> tuple[Path, str | None]:
        if (folder := Path(source).expanduser()).is_dir():
            if not (folder / ADAPTER_CONFIG).is_file():
                raise StartupError(f"the folder {source} has no {ADAPTER_CONFIG}")
            commit, found = None, (folder / ADAPTER_WEIGHTS).is_file()
        elif source.startswith(("/", ".", "~")):
            raise StartupError(f"{source} is not a folder")
        else:
            hub = Repository(source, self._download_dir, "adapter")
            folder = hub.snapshot(commit, _WANTED)
            AdapterConfig.read(folder)  # before the weights are downloaded
            commit, found = folder.name, (folder / ADAPTER_WEIGHTS).is_file()
            found = found or hub.download(commit, ADAPTER_WEIGHTS, "", lambda _: None)
        if not found:
            raise StartupError(f"{source} has no {ADAPTER_WEIGHTS}; only safetensors are read")
        return folder, commit

    @contextmanager
    def _new_copy(self) -> Iterator[Path]:
        try:
            self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._folder.mkdir(mode=0o700, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._folder) as partial:
                yield Path(partial)
        except OSError as error:
            raise StartupError(f"it cannot be copied to {self._folder}: {error}") from error

    def _file_away(self, copy: Path) -> str:
        with (copy / ADAPTER_WEIGHTS).open("rb") as file:
            content = hashlib.file_digest(file, "sha256")
        # Disk caches are rooted in this, so it never changes.
        for module, factors in sorted(read_factors(copy).items()):
            content.update(f"{module} {factors.scale.hex()}\n".encode())
        folder = self._folder / (digest := content.hexdigest()[:32])
        try:
            copy.rename(folder)
        except OSError:
            os.utime(folder)  # it is there already
        return digest


def listed_adapters(config: GroupSettings, store: AdapterStore, agree: Agree) -> dict[str, Adapter]:
    """Those of `lora_modules` by name, as the deployment's first process found them."""

    def read() -> str:
        found = {}
        for module in config.lora_modules:
            with naming_adapter(module.name):
                found[module.name] = store.add(module.path, config.max_lora_rank)
        return msgspec.json.encode(found).decode()

    agreed = agree("adapters", read) if config.lora_modules else "{}"
    return msgspec.json.decode(agreed, type=dict[str, Adapter])


@contextmanager
def naming_adapter(name: str) -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        raise StartupError(f"the adapter {name!r} cannot be loaded: {error}") from error


def _check_rank(folder: Path, most: int) -> int:
    rank = max(each.rank for each in read_factors(folder).values())
    if rank > most:
        raise StartupError(f"its rank is {rank}, above --max-lora-rank {most}")
    return rank
