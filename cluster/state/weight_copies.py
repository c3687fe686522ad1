"""Weights that a trainer has sent: a folder on each node that needs them, copied between nodes."""

import logging
import os
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

import ray
from filelock import FileLock
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kvmesh.cluster.errors import StartupError
from kvmesh.cluster.state.app_state import scratch_folder

log = logging.getLogger(__name__)

_PIECE_BYTES = 2**26
_PIECES_IN_FLIGHT = 4
_ANSWER_SECONDS = 120.0


class WeightCopies:
    """One model's, on this node. A folder that has an id for its name is whole."""

    def __init__(self, scope: str) -> None:
        self._scope = scope
        self.root = scratch_folder() / "weights" / scope

    def folder(self, weights: str) -> Path:
        """Fetched if need be."""
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            with FileLock(self.root / ".lock"):
                if not (self.root / weights).is_dir():
                    self._fetch(weights)
        except OSError as error:
            raise StartupError(f"cannot keep the weights in {self.root}: {error}") from error
        return self.root / weights

    def drop_before(self, kept: Collection[str]) -> None:
        """Later ones stay, since they may be about to be ordered."""
        made = {each: each.stat().st_mtime_ns for each in self.root.glob("[!.]*")}
        oldest = min((at for each, at in made.items() if each.name in kept), default=0)
        for folder in (each for each, at in made.items() if at < oldest):
            shutil.rmtree(folder, ignore_errors=True)

    def _fetch(self, weights: str) -> None:
        here, partial = ray.get_runtime_context().get_node_id(), self.root / ".fetching"
        for node in (n["NodeID"] for n in ray.nodes() if n["Alive"] and n["NodeID"] != here):
            try:
                if self._copy(node, Path(self._scope, weights), partial):
                    os.rename(partial, self.root / weights)
                    return
            except (RayError, TimeoutError) as error:
                log.warning("node %s did not give the weights: %r", node[-8:], error)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
        raise StartupError("no node has the weights that the trainer sent; send them again")

    def _copy(self, node: str, name: Path, target: Path) -> bool:
        there = NodeAffinitySchedulingStrategy(node, soft=False)
        remote: Any = ray.remote(num_cpus=0)
        list_, read = (remote(f).options(scheduling_strategy=there) for f in (_sizes, _piece))
        if not (sizes := ray.get(list_.remote(name), timeout=_ANSWER_SECONDS)):
            return False
        target.mkdir(exist_ok=True)
        for file, size in sizes.items():
            starts = range(0, size, _PIECE_BYTES)
            with (target / file).open("wb") as copy:
                for at in range(0, len(starts), _PIECES_IN_FLIGHT):
                    asked = [read.remote(name / file, n) for n in starts[at:][:_PIECES_IN_FLIGHT]]
                    copy.writelines(ray.get(asked, timeout=_ANSWER_SECONDS))
        return True


def _sizes(name: Path) -> dict[str, int]:
    return {
        each.name: each.stat().st_size for each in (scratch_folder() / "weights" / name).glob("*")
    }


def _piece(name: Path, start: int) -> bytes:
    with (scratch_folder() / "weights" / name).open("rb") as file:
        file.seek(start)
        return file.read(_PIECE_BYTES)
