"""The types and shapes of a checkpoint's tensors, read without its weights."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import msgspec

from kvmesh.cluster.config.model import ModelSettings
from kvmesh.cluster.errors import StartupError
from kvmesh.cluster.model_files.checkpoint import indexed_tensors, locate_weights, repository

_FIRST_BYTES = 2**16  # enough for most headers, which then take one request
_LONGEST_HEADER = 10**8  # the format's own limit


class TensorHeader(msgspec.Struct, frozen=True):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def read_headers(config: ModelSettings, folder: Path) -> dict[str, TensorHeader]:
    """`folder` came from `fetch_metadata`. A file that is not there is asked of the hub in part."""
    with ThreadPoolExecutor(8) as pool:
        files = pool.map(partial(_read_file, config, folder), locate_weights(config, folder))
        return {name: header for each in files for name, header in each.items()}


def tensor_names(config: ModelSettings, folder: Path) -> list[str]:
    """From the index if there is one, which saves asking the hub about each shard."""
    return indexed_tensors(config, folder) or [*read_headers(config, folder)]


def _read_file(config: ModelSettings, folder: Path, path: Path) -> dict[str, TensorHeader]:
    def read(start: int, count: int) -> bytes:
        if not path.is_file():
            name = path.relative_to(folder).as_posix()
            return repository(config).read(folder.name, name, start, count)
        with path.open("rb") as file:
            file.seek(start)
            return file.read(count)

    try:
        data = read(0, _FIRST_BYTES)
        end = 8 + int.from_bytes(data[:8], "little")
        if end > _LONGEST_HEADER:
            raise ValueError("it has no header")
        if end > len(data) == _FIRST_BYTES:
            data += read(len(data), end - len(data))
        fields = msgspec.json.decode(data[8:end], type=dict[str, msgspec.Raw])
        fields.pop("__metadata__", None)
        found = {name: msgspec.json.decode(raw, type=TensorHeader) for name, raw in fields.items()}
        size = end + max((each.data_offsets[1] for each in found.values()), default=0)
        if path.is_file() and path.stat().st_size != size:
            raise ValueError(f"it has {path.stat().st_size} bytes, and its header says {size}")
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path} as safetensors: {error}") from error
    return found
