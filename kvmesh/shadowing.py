"""Guards `cluster`, `router` and `worker` against a user's own modules of those names."""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

_PACKAGES = ("cluster", "router", "worker")
_ROOT = Path(__file__).resolve().parent.parent


def refuse_shadows() -> None:
    """Raise ImportError, naming the file, if one of the packages would not be ours."""
    for name in _PACKAGES:
        # By the path alone: an editable install's own finder would settle the clash in silence.
        module = sys.modules.get(name)
        spec = PathFinder.find_spec(name) if module is None else getattr(module, "__spec__", None)
        if spec is not None and _is_shadow(spec):
            raise ImportError(
                f"{spec.origin} hides kvmesh's own package `{name}`. Rename it, or keep its folder "
                "off the import path (python -P). The `kvmesh` command is not affected."
            )


def avoid_shadows() -> None:
    """Take folders that hold a shadow off the import path, here and in child processes."""
    sys.path[:] = [entry for entry in sys.path if not _holds_shadow(entry)]
    if entries := os.environ.get("PYTHONPATH"):
        # Made absolute, because the cluster's processes run in another folder.
        folders = [os.path.abspath(entry) for entry in entries.split(os.pathsep)]
        os.environ["PYTHONPATH"] = os.pathsep.join(f for f in folders if not _holds_shadow(f))


def _holds_shadow(folder: str) -> bool:
    specs = (PathFinder.find_spec(name, [folder]) for name in _PACKAGES)
    return any(spec is not None and _is_shadow(spec) for spec in specs)


def _is_shadow(spec: ModuleSpec) -> bool:
    # A plain folder has no origin, and loses to a real package wherever it is on the path.
    ours = _ROOT / spec.name / "__init__.py"
    return spec.origin is not None and Path(spec.origin).resolve() != ours.resolve()
