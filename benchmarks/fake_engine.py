"""A group that computes nothing: every 10 ms it gives each sequence a token.

Everything round it is real, so a benchmark on it measures what the cluster itself costs.
"""

import os
import secrets
import threading
import time
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

from kvmesh.cluster.cache.format import CacheFormat
from kvmesh.cluster.cache.identity import CacheRepresentation
from kvmesh.cluster.cache.layout import HIDDEN_LANE, CacheLayout, Lane, LaneKind
from kvmesh.cluster.config.group import GroupSettings
from kvmesh.cluster.model_files.model_text import ModelText
from kvmesh.cluster.model_files.served_model import ServedModel
from kvmesh.cluster.protocol.messages import (
    Cancel,
    GroupInfo,
    Hello,
    Load,
    RankInfo,
    Snapshot,
    Submit,
    ToGroup,
    Update,
    WantSnapshot,
)
from kvmesh.cluster.protocol.request import Delta, Finish
from kvmesh.worker.distributed.placement import RankPlacement
from kvmesh.worker.engine.stream import Connection, StreamServer
from kvmesh.worker.serve.actor import RankActor
from kvmesh.worker.serve.replica import GroupReplica

STEP_SECONDS = 0.01
_WORD = 260  # " the" in SmolLM2's vocabulary


@dataclass
class Gateway:
    left: dict[str, int]  # tokens that each request still gets
    new: set[str]
    submits: int = 0


class FakeRank:
    def __init__(self, config: GroupSettings, placement: RankPlacement) -> None:
        self._config, self._placement = config, placement
        self._inbox: SimpleQueue[tuple[Connection, ToGroup | None]] = SimpleQueue()
        self._gateways: dict[Connection, Gateway] = {}

    def rendezvous(self) -> int:
        return 0

    def start(self, host: str, port: int) -> GroupInfo:
        secret = secrets.token_hex(32)
        text = ModelText({}, "{}")
        self._stream = StreamServer(host, secret, text, lambda *message: self._inbox.put(message))
        threading.Thread(target=self._loop, daemon=True).start()
        lane = Lane(LaneKind.PAGED, CacheRepresentation("key_value"), (0,), 1)
        return GroupInfo(
            id=self._placement.group_id,
            host=host,
            port=self._stream.port,
            secret=secret,
            model=ServedModel(self._config.model_name, "fake"),
            layout=CacheLayout(
                CacheFormat("fake", self._config.block_size), (lane, HIDDEN_LANE), 1
            ),
            ranks=(RankInfo(0, os.getpid(), self._placement.node, (0,)),),
            vocab_size=49152,
            max_model_len=8192,
            pool_tokens=2**24,
            pool_bytes=0,
            max_num_seqs=self._config.max_num_seqs,
            device="cpu",
            dtype="float32",
            kernels="none",
        )

    def check(self) -> None:
        """It cannot fail."""

    def load(self) -> Load:
        return Load(running=sum(len(gateway.left) for gateway in list(self._gateways.values())))

    def warm_up(self, peers: list[str], timeout: float) -> int:
        return 0

    def drain(self, peers: list[str], timeout: float) -> None:
        """It has no cache to hand over."""

    def stop(self) -> None:
        self._stream.close()

    def _loop(self) -> None:
        due = 0.0
        while True:
            while not self.load().running:
                self._handle(*self._inbox.get())
                due = time.monotonic()
            for _ in range(self._inbox.qsize()):
                self._handle(*self._inbox.get())
            due = max(due + STEP_SECONDS, time.monotonic())
            time.sleep(max(0.0, due - time.monotonic()))
            for connection, gateway in self._gateways.items():
                deltas = [self._step(gateway, request) for request in list(gateway.left)]
                gateway.new.clear()
                connection.send(Update(0, [], deltas, self.load(), gateway.submits))

    def _step(self, gateway: Gateway, request: str) -> Delta:
        gateway.left[request] -= 1
        finish = None if gateway.left[request] else Finish.LENGTH
        if finish:
            del gateway.left[request]
        cached = 0 if request in gateway.new else None
        return Delta(request, 0, [_WORD], finish, cached_tokens=cached)

    def _handle(self, connection: Connection, message: ToGroup | None) -> None:
        gateway = self._gateways.setdefault(connection, Gateway({}, set()))
        match message:
            case Hello() | WantSnapshot():
                connection.send(Snapshot(0, [], self.load()))
            case Submit(request=request):
                gateway.submits += 1
                gateway.left[request.request_id] = request.sampling.max_tokens
                gateway.new.add(request.request_id)
            case Cancel():
                gateway.left.pop(message.request_id, None)
            case None:
                del self._gateways[connection]


class FakeRankActor(RankActor):
    def _new_rank(self, config: GroupSettings, placement: RankPlacement, weights: Any) -> Any:
        return FakeRank(config, placement)


class FakeGroup(GroupReplica):
    rank_actor = FakeRankActor
