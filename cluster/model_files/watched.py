"""Reads a model's text from this node's files, and notices when any of its files changes."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from kvmesh.cluster.config.model import ModelSettings
from kvmesh.cluster.errors import StartupError
from kvmesh.cluster.model_files.adapter import Adapter
from kvmesh.cluster.model_files.checkpoint import (
    fetch_metadata,
    fetch_tokenizer,
    is_folder,
    tokenizer_files,
)
from kvmesh.cluster.model_files.model_text import GIVEN_DEFAULTS, ModelText, served_settings
from kvmesh.cluster.model_files.sentence_files import sentence_files

Stamps = dict[Path, tuple[int, ...] | None]

_OWN_FILES = ("config.json", "generation_config.json")


class ModelFiles:
    def __init__(self, config: ModelSettings, adapters: dict[str, Adapter] | None = None) -> None:
        self._stamps: Stamps = {}
        self.weights: list[Path] = []  # once a rank has found them
        if is_folder(config):  # as given, since it may be a link that comes to point elsewhere
            self.watch([Path(config.model).expanduser() / "config.json"])
        self.folder = fetch_metadata(config)
        tokenizer = fetch_tokenizer(config)
        own = *_OWN_FILES, *sentence_files(self.folder)
        self._paths = {name: self.folder / name for name in own} | {
            path.relative_to(tokenizer).as_posix(): path for path in tokenizer_files(tokenizer)
        }
        if config.generation_config not in ("auto", "vllm"):
            given = Path(config.generation_config).expanduser() / "generation_config.json"
            if not given.is_file():
                raise StartupError(
                    f"--generation-config must be auto, vllm or a folder: no {given}"
                )
            self._paths[GIVEN_DEFAULTS] = given
        self.watch(self._paths.values())
        files = {name: _read(path) for name, path in self._paths.items() if path.is_file()}
        self.text = ModelText(files, served_settings(config), adapters or {})

    def watch(self, paths: Iterable[Path]) -> None:
        """Call it before they are read."""
        self._stamps = _stamps(paths) | self._stamps

    def changed(self) -> list[Path]:
        return [path for path, now in _stamps(self._stamps).items() if now != self._stamps[path]]

    @contextmanager
    def naming_originals(self, copy: Path) -> Iterator[None]:
        """An error about a file in the private `copy` names the file that the user can mend."""
        try:
            yield
        except StartupError as error:
            message = str(error)
            for name, path in self._paths.items():
                message = message.replace(str(copy / name), str(path))
            raise StartupError(message.replace(str(copy), str(self.folder))) from error


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error


def _stamps(paths: Iterable[Path]) -> Stamps:
    stamps: Stamps = {}
    for path in paths:
        try:
            status = path.stat()
            stamps[path] = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        except OSError:
            stamps[path] = None
    return stamps
