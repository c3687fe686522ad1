"""A rank's part in new weights: it finds their files, checks them, and takes a trainer's.

Its refusals are `StartupError`s. None of this touches the model that is being served.
"""

import os
import secrets
import shutil
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from kvmesh.cluster.config.group import GroupSettings
from kvmesh.cluster.errors import StartupError
from kvmesh.cluster.model_files.checkpoint import fetch_metadata, fetch_weights, is_folder
from kvmesh.cluster.state.orders import Announced, Trainer, Weights
from kvmesh.cluster.state.weight_copies import WeightCopies
from kvmesh.worker.distributed.collectives import TorchCollectives
from kvmesh.worker.distributed.placement import RankPlacement
from kvmesh.worker.distributed.trainer_link import join_link, link_device, reach_trainer
from kvmesh.worker.models.loader import inspect_model
from kvmesh.worker.models.replacement import check_fit, check_same_model, shapes_of
from kvmesh.worker.models.weight_sources import is_beside_the_text, unwrapped
from kvmesh.worker.quant.stored import DTYPES
from kvmesh.worker.rank.legacy import Legacy

_FILE_BYTES = 2**27  # of tensors in hand at a time. Several files are also hashed at once
_TIED = {"embed_tokens.weight", "lm_head.weight"}
_BY_NAME = {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES.values()}


@dataclass
class _Link:
    group: TorchCollectives
    device: torch.device
    folder: Path  # for what has come of the next weights
    names: set[str] = field(default_factory=set)
    lock: threading.Lock = field(default_factory=threading.Lock)

    def forget(self) -> None:
        self.names.clear()
        shutil.rmtree(self.folder, ignore_errors=True)


class Updates:
    def __init__(
        self, config: GroupSettings, placement: RankPlacement, legacy: Legacy, copies: WeightCopies
    ) -> None:
        self._config, self._placement = config, placement
        self._legacy, self._copies = legacy, copies
        self._links: dict[str, _Link] = {}

    def files_of(self, weights: Weights) -> list[Path]:
        """Empty for the model's own."""
        if weights.source is not None:
            config = self._settings_for(weights.source, weights.revision)
            return fetch_weights(config, fetch_metadata(config), lambda _: None)
        return sorted(self._copies.folder(weights.id).iterdir()) if weights.id else []

    def check(self, source: str, revision: str | None) -> str | None:
        """Returns the commit of a name on the hub, whose files this node then has."""
        config = self._settings_for(source, revision)
        check_same_model(self._config, config)
        commit = None if is_folder(config) else fetch_metadata(config).name
        self._check_fit(self.files_of(Weights("", source, commit)))
        return commit

    def join(self, trainer: Trainer, rank: int) -> None:
        if trainer.backend == "nccl" and self._placement.device != "cuda":
            raise StartupError("the groups run on CPUs, so the backend must be gloo")
        self.leave(name := trainer.group_name)
        try:
            store = reach_trainer(trainer.master_address, trainer.master_port, trainer.world_size)
            size, host = trainer.world_size, self._placement.host
            group = join_link(store, name, link_device(trainer.backend), rank, size, host)
        except RuntimeError as error:
            raise StartupError(f"the trainer was not reached: {_first_line(error)}") from None
        folder = self._copies.root / f".receiving-{secrets.token_hex(8)}"
        self._links[name] = _Link(group, link_device(trainer.backend), folder)

    def leave(self, name: str) -> None:
        if link := self._links.pop(name, None):
            link.group.close()
            link.forget()

    def receive(
        self, name: str, tensors: list[Announced], last: bool, served: Weights
    ) -> Weights | None:
        """Rank 0 keeps them, and after the last ones returns the weights that they make."""
        if (link := self._links.get(name)) is None:
            raise StartupError(f"the process group {name!r} has ended; join it again")
        with link.lock:
            try:
                if not link.names.isdisjoint(unwrapped(each.name) for each in tensors):
                    link.forget()  # the trainer has begun anew
                received = self._broadcast(link, tensors)
                if self._placement.rank != 0:
                    for _ in received:
                        pass
                    return None
                self._write(link, received)
            except (RuntimeError, OSError, SafetensorError, StartupError) as error:
                self.leave(name)  # or the trainer would wait in a broadcast
                raise StartupError(
                    f"the process group has ended, since receiving failed: {_first_line(error)}"
                ) from None
            if not (last or (self._legacy.shapes and not self._lacking(link, self._legacy.shapes))):
                return None
            try:
                return self._complete(link, served)
            except (OSError, SafetensorError) as error:
                raise StartupError(f"cannot keep the weights in {link.folder}: {error}") from None
            finally:
                link.forget()

    def _settings_for(self, source: str, revision: str | None) -> GroupSettings:
        other = {"model": source, "revision": revision, "load_format": "auto"}
        return self._config.model_copy(update=other)

    def _check_fit(self, files: list[Path]) -> None:
        check_fit(self._config, self._placement.device, shapes_of(files), self._legacy.shapes)

    def _broadcast(self, link: _Link, tensors: list[Announced]) -> Iterator[tuple[str, Tensor]]:
        for each in tensors:
            if (dtype := _BY_NAME.get(each.dtype.removeprefix("torch."))) is None:
                raise StartupError(f"{each.name} has the unknown type {each.dtype}")
            link.group.broadcast(tensor := torch.empty(each.shape, dtype=dtype, device=link.device))
            yield each.name, tensor.cpu()

    def _write(self, link: _Link, tensors: Iterable[tuple[str, Tensor]]) -> None:
        link.folder.mkdir(parents=True, exist_ok=True)
        held: dict[str, Tensor] = {}

        def flush() -> None:
            save_file(held, link.folder / f"{len(link.names):06}.safetensors")
            link.names.update(map(unwrapped, held))
            held.clear()

        size = 0
        for name, tensor in tensors:
            held[name] = tensor
            if (size := size + tensor.nbytes) >= _FILE_BYTES:
                size = 0
                flush()
        if held:
            flush()

    def _lacking(self, link: _Link, served: Iterable[str]) -> set[str]:
        """Of those names. One copy of tied embeddings stands for both."""
        have = link.names
        if have & _TIED and inspect_model(self._config).family.tie_word_embeddings:
            have = have | _TIED
        return {
            n for n in served if unwrapped(n) not in have and not is_beside_the_text(unwrapped(n))
        }

    def _complete(self, link: _Link, served: Weights) -> Weights:
        """Tensors that were not sent stay as they are."""
        known = self._legacy.shapes
        if not known or (
            self._lacking(link, known) and link.names <= {*map(unwrapped, known), *_TIED}
        ):
            self._write(link, self._unsent(link, served))
        self._check_fit([*link.folder.iterdir()])
        weights = Weights(secrets.token_hex(8))
        os.rename(link.folder, self._copies.root / weights.id)
        return weights

    def _unsent(self, link: _Link, served: Weights) -> Iterator[tuple[str, Tensor]]:
        files, loaded, config = self.files_of(served), self._legacy.files, self._config
        if not files and config.load_format != "dummy":
            files = fetch_weights(config, fetch_metadata(config), lambda _: None)
        if loaded and loaded.weights == files and {*loaded.changed()} & {*files}:
            raise StartupError(
                "some tensors were not sent, and the files that had them have changed"
            )
        for file in files:
            with safe_open(file, "pt") as stored:
                for name in sorted(self._lacking(link, stored.keys())):
                    yield name, stored.get_tensor(name)


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
