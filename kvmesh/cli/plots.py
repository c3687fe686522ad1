"""The file that a command's `--plot` names."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from kvmesh.cluster.errors import StartupError

_PLOT_KINDS = (".png", ".svg", ".pdf")


def check_plot(path: Path) -> None:
    """Before the run, which may be long."""
    if find_spec("matplotlib") is None:
        raise StartupError("--plot needs matplotlib: pip install matplotlib")
    if path.suffix.lower() not in _PLOT_KINDS:
        raise StartupError(f"--plot needs a name that ends in {', '.join(_PLOT_KINDS)}, not {path}")
    if not path.parent.is_dir():
        raise StartupError(f"cannot write {path}: there is no folder {path.parent}")


@contextmanager
def writing_plot(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error.strerror}") from error
