"""Where parameters come from: a checkpoint, read a slice at a time, or a seeded generator."""

import math
import re
import zlib
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from kvmesh.cluster.errors import StartupError
from kvmesh.worker.kernels.quantized import Matrix, widened
from kvmesh.worker.quant.checkpoint import Checkpoint
from kvmesh.worker.quant.request import Format, Layout, Request, StoredMatrix
from kvmesh.worker.quant.source import WeightSource
from kvmesh.worker.quant.stored import Part, StoredTensors

_WRAPPERS = re.compile(r"^(model\.|language_model\.)+")
# Towers for images and sound, and the rope tables and masks of old checkpoints.
_SKIPPED = re.compile(
    r"^(visual|vision_tower|vision_model|audio_tower|embed_vision|embed_audio"
    r"|vision_embedder|multi_modal_projector|mm_projector)\."
    r"|\brotary_emb\.|\.(self_)?attn\.(masked_)?bias$"
)
# What calibration for an 8-bit cache leaves in an attention layer. No model needs it to run.
_OPTIONAL = re.compile(
    r"\bself_attn\.(([qkv]_proj\.)?(q|k|v|kv|prob)_(scale|zero_point)|[qkv]_proj\.output_scale)$"
)
_LAYER = re.compile(r"layers\.(\d+)\.")


def unwrapped(stored: str) -> str:
    return _WRAPPERS.sub("", stored)


def renamed(stored: str, renames: Mapping[str, str]) -> str:
    name = unwrapped(stored)
    for old, new in renames.items():
        name = name.replace(old, new)
    return name


def is_beside_the_text(name: str) -> bool:
    return bool(_SKIPPED.search(name))


class _Unquantized(WeightSource):
    def unit(self, name: str) -> int:
        return 1

    def matrix(
        self, name: str, shape: tuple[int, ...], part: Part, dtype: torch.dtype, transposed: bool
    ) -> Matrix:
        if not transposed:
            return self.read(name, shape, part, dtype)
        *stack, outputs, inputs = *part, *[slice(None)] * (len(shape) - len(part))
        stored = *shape[:-2], shape[-1], shape[-2]
        return self.read(name, stored, (*stack, inputs, outputs), dtype).mT


class CheckpointWeights(_Unquantized):
    def __init__(
        self,
        stored: StoredTensors,
        layers: int,
        renames: Mapping[str, str],
        weight_format: Format | None = None,
        unused: tuple[str, ...] = (),
        head: tuple[str, ...] = (),
    ) -> None:
        """`unused` and `head` are how names begin: of what is skipped, and of a head to be read."""
        self._unused, self._head = unused, head
        self._layers, self._renames, self._format = layers, renames, weight_format
        self._checkpoint = Checkpoint(stored, self.usual_name)

    def usual_name(self, stored: str) -> str | None:
        name = renamed(stored, self._renames)
        if name.startswith(self._unused):
            return None
        layer = _LAYER.match(name)  # DeepSeek stores its draft head as one more layer
        beyond = name.startswith("mtp.") or (layer and int(layer[1]) >= self._layers)
        skipped = is_beside_the_text(name) or (beyond and not name.startswith(self._head))
        return None if skipped else name

    def has(self, name: str) -> bool:
        matrix = StoredMatrix(self._checkpoint, name)
        return name in self._checkpoint.entries or matrix.codes is not None

    def shape(self, name: str) -> tuple[int, ...] | None:
        entry = self._checkpoint.entries.get(name)
        return entry.shape if entry else None

    def unit(self, name: str) -> int:
        layout = self._layout(StoredMatrix(self._checkpoint, name))
        return layout.unit if layout else 1

    def matrix(
        self, name: str, shape: tuple[int, ...], part: Part, dtype: torch.dtype, transposed: bool
    ) -> Matrix:
        matrix = StoredMatrix(self._checkpoint, name)
        if (layout := self._layout(matrix)) is None:
            return super().matrix(name, shape, part, dtype, transposed)
        matrix.skip_activation_scales()
        return layout.read(matrix, Request.of(shape, part, transposed))

    def read(self, name: str, shape: tuple[int, ...], part: Part, dtype: torch.dtype) -> Tensor:
        if len(shape) > 1 and StoredMatrix(self._checkpoint, name).codes:  # such as a router's
            return widened(self.matrix(name, shape, part, dtype, False)).to(dtype).contiguous()
        return self._checkpoint.read(name, shape, part, dtype=dtype)

    def _layout(self, matrix: StoredMatrix) -> Layout | None:
        """None for plain numbers, whatever the config says: they can mean nothing else."""
        if (codes := matrix.codes) is None:
            return None
        if self._format and (layout := self._format.layout(matrix)):
            return layout
        cause = "leaves it out" if self._format else "is missing"
        raise StartupError(
            f"the tensor {codes.name} is {codes.dtype}, but the quantization_config {cause}"
        )

    def check_all_read(self, is_held: Callable[[str], bool] | None = None) -> None:
        """A tensor left over is a part of the model that would silently not run.

        `is_held` leaves out those of other stages and expert ranks.
        """
        unread = filter(is_held, self._checkpoint.unread)
        if left := [name for name in unread if not _OPTIONAL.search(name)]:
            raise StartupError(
                f"the checkpoint has {len(left)} tensor(s) that its config.json has no "
                f"place for, such as {self._checkpoint.entry(min(left)).name}"
            )


class DummyWeights(_Unquantized):
    """Random values that depend on name and position alone, so all rank counts see one model.

    Each row is a window on one short random series, a step further than the row before. Making a
    matrix thus costs only a copy. Changing the values needs a new `DUMMY_WEIGHTS`.
    """

    def __init__(self, meta: bool = False) -> None:
        self._meta = meta

    def has(self, name: str) -> bool:
        return name != "lm_head.weight"  # asked only of a tied model, which then stays tied

    def shape(self, name: str) -> tuple[int, ...] | None:
        return None

    def read(self, name: str, shape: tuple[int, ...], part: Part, dtype: torch.dtype) -> Tensor:
        if self._meta:
            return torch.empty(shape, dtype=dtype, device="meta")[part].clone()
        if name.endswith("norm.weight"):
            return torch.ones(shape, dtype=dtype)[part].clone()
        rows, width = math.prod(shape[:-1]), shape[-1]
        # NumPy promises that this generator's stream never changes.
        series = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(rows + width - 1)
        values = torch.from_numpy(series / math.sqrt(width)).to(dtype).unfold(0, width, 1)
        return values.view(shape)[part].clone(memory_format=torch.contiguous_format)
