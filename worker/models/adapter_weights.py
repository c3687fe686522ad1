"""Matches an adapter's factors to a model's layers, and reads those that this rank needs."""

from collections.abc import Callable
from pathlib import Path

from safetensors import safe_open
from torch import Tensor

from kvmesh.cluster.errors import StartupError
from kvmesh.cluster.model_files.adapter_files import ADAPTER_WEIGHTS, Factors, read_factors
from kvmesh.worker.kernels.low_rank import Pair
from kvmesh.worker.models.adapter_bank import AdapterBank
from kvmesh.worker.models.family import Family
from kvmesh.worker.models.weight_sources import is_beside_the_text, renamed


class AdapterWeights:
    """Its methods raise `StartupError` with what is wrong with the adapter, as "it"."""

    def __init__(self, bank: AdapterBank, family: Family, is_held: Callable[[str], bool]) -> None:
        """`is_held` says whether a tensor of that name would belong to this rank's stage."""
        self.bank = bank
        self._family = family
        self._is_held = is_held

    def check(self, folder: Path) -> dict[str, Factors]:
        """This rank's layers, by their usual names."""
        own, in_use = {}, False
        for module, factors in read_factors(folder).items():
            name = renamed(f"{module}.weight", self._family.renames)
            if is_beside_the_text(name) or name.startswith(self._family.unused()):
                continue
            in_use, shape = True, self.bank.shapes.get(name)
            if shape is None and self._is_held(name):
                what = "a routed expert, which is not supported"
                what = what if ".experts." in name else "not a linear layer of this model"
                raise StartupError(f"it adapts {module:.200}, which is {what}")
            if shape is not None and shape != factors.shape:
                tokens = "; added tokens are not supported" * (name == "lm_head.weight")
                raise StartupError(
                    f"it is for a model whose {module} is {[*factors.shape]}, and this one's is "
                    f"{[*shape]}{tokens}"
                )
            if factors.rank > self.bank.rank:
                raise StartupError(
                    f"its rank is {factors.rank}, above --max-lora-rank {self.bank.rank}"
                )
            if shape is not None:
                own[name] = factors
        if not in_use:
            raise StartupError("it adapts no layer that text passes through")
        return own

    def load(self, slot: int, folder: Path) -> None:
        pairs, own = {}, self.check(folder)
        with safe_open(folder / ADAPTER_WEIGHTS, "pt") as file:
            for name, factors in own.items():
                (down, first), (up, second) = (
                    _normalized(each, file.get_tensor(each)) for each in (factors.down, factors.up)
                )
                pairs[name] = Pair(down, up, factors.scale * first * second)
        self.bank.write(slot, pairs)


def _normalized(name: str, values: Tensor) -> tuple[Tensor, float]:
    """With the largest magnitude made 1, and what that stands for."""
    values = values.float()
    peak = values.abs().max()
    if not peak.isfinite():
        raise StartupError(f"its tensor {name} has values that are not finite")
    return (values / peak if peak else values), peak.item()
