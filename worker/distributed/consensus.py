"""What a group's ranks settle as they start. It passes between their hosts, never their GPUs.

So a rank may wait for hours for another's download, and hears at once if that one fails.
"""

from collections.abc import Iterable

import torch

from kvmesh.worker.distributed.collectives import Collectives


class Consensus:
    """Every method is collective."""

    def __init__(self, hosts: Collectives) -> None:
        self._hosts = hosts

    def total(self, *numbers: int) -> list[int]:
        return [sum(each) for each in zip(*self._gather(numbers), strict=True)]

    def most(self, *numbers: int) -> list[int]:
        return [max(each) for each in zip(*self._gather(numbers), strict=True)]

    def least(self, number: int) -> int:
        return min(self._gather([number]))[0]

    def texts(self, own: str) -> list[str]:
        """By rank."""
        data = own.encode(errors="replace")
        (longest,) = self.most(len(data))
        padded = self._gather([len(data), *data.ljust(longest)])
        return [bytes(rest[:size]).decode() for size, *rest in padded]

    def agree(self, text: str) -> bool:
        return len({*self.texts(text)}) == 1

    def _gather(self, numbers: Iterable[int]) -> list[list[int]]:
        return self._hosts.all_gather(torch.tensor([*numbers], dtype=torch.int64)).tolist()
