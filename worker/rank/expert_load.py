"""Reads how many tokens each expert has had, beside the steps, and gathers that on rank 0."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor

from kvmesh.cluster.protocol.messages import HEARTBEAT_SECONDS, ExpertTokens
from kvmesh.worker.transfer.tiers.side_stream import SideStream


class ExpertMeter:
    """Make it before the first step: what the trial steps counted is dropped."""

    def __init__(self, counts: dict[int, Tensor], tell: Callable[[ExpertTokens], None]) -> None:
        """`counts` are `Model.expert_counts`, and `tell` hears of them when they have changed."""
        self._counts, self._tell = counts, tell
        device = next(iter(counts.values())).device
        self._side = SideStream(device)
        self._copies = {
            layer: torch.zeros(len(each), dtype=each.dtype, pin_memory=device.type == "cuda")
            for layer, each in counts.items()
        }
        for each in counts.values():
            each.zero_()
        self._zeroed = self._side.mark()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="kvmesh-experts", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _run(self) -> None:
        told = None
        while not self._closed.wait(HEARTBEAT_SECONDS):
            # Plain copies on a stream of their own, which neither wait for a step nor delay one.
            with self._side.after(self._zeroed):
                for layer, copy in self._copies.items():
                    copy.copy_(self._counts[layer], non_blocking=True)
            if (tokens := {layer: copy.tolist() for layer, copy in self._copies.items()}) != told:
                self._tell(told := tokens)


class ExpertLoad:
    """The whole group's. Any thread may use it."""

    def __init__(self) -> None:
        self._tokens: ExpertTokens = {}
        self._lock = threading.Lock()

    def hear(self, tokens: ExpertTokens) -> None:
        """From one stage."""
        with self._lock:
            self._tokens = self._tokens | tokens

    def latest(self) -> ExpertTokens:
        """The same object, until a stage has news."""
        return self._tokens
