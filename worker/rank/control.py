"""The links between rank 0 and the other ranks: plans go out, reports and heartbeats come back.

They are plain TCP, apart from the collectives. So an idle rank sleeps in `recv`, however long, and
a dead or frozen one is noticed even while rank 0 is stuck in a collective that waits for it.
"""

import hmac
import logging
import os
import select
import socket
import threading
import time
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Any, TypeVar

from msgspec import Struct

from kvmesh.cluster.protocol.messages import HEARTBEAT_SECONDS, ExpertTokens
from kvmesh.cluster.protocol.wire import FrameReader, WireError, frame
from kvmesh.worker.cache.work import Report
from kvmesh.worker.scheduler.plan import StepPlan

T = TypeVar("T")
log = logging.getLogger("kvmesh.group")

# Longer than rank 0 takes between two steps. Linux tends to wake a sleeper on the sender's core,
# where the two ranks would then take turns.
_AWAKE_SECONDS = 0.003


class RankLost(Exception):
    """Another rank of this group has died or stopped answering."""


class _Join(Struct):
    secret: str
    rank: int


class _News(Struct, array_like=True):
    progress: int  # as `Kernels.progress`
    report: Report | None = None
    experts: ExpertTokens | None = None


def _messages(sock: socket.socket, reader: FrameReader[T], awake: float = 0.0) -> Iterator[T]:
    """After each message it stays `awake` for that many seconds, before it sleeps for the next."""
    while True:
        while (message := reader.next()) is not None:
            yield message
        if awake:
            _poll(sock, time.monotonic() + awake)
        if not (data := sock.recv(2**18)):
            return
        reader.feed(data)


def _poll(sock: socket.socket, until: float) -> None:
    readable = select.poll()
    readable.register(sock, select.POLLIN)
    while time.monotonic() < until and not readable.poll(0):
        os.sched_yield()


def _hang_up(sock: socket.socket) -> None:
    """Unlike `close` alone, this wakes a thread that is blocked on the socket."""
    try:
        sock.shutdown(socket.SHUT_RDWR)
    except OSError:
        return  # the other side was first
    finally:
        sock.close()


class FollowerLinks:
    """Rank 0's end."""

    def __init__(self, host: str, secret: str) -> None:
        self._secret = secret
        self._listener = socket.create_server((host, 0))
        self.port: int = self._listener.getsockname()[1]
        self._sockets: dict[int, socket.socket] = {}
        self._progress: dict[int, int] = {}

    def gather(self, size: int, timeout: float) -> None:
        self._listener.settimeout(timeout)
        while len(self._sockets) < size - 1:
            sock = self._listener.accept()[0]
            if (rank := self._identify(sock)) is None:
                sock.close()
                continue
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.settimeout(timeout)
            self._sockets[rank], self._progress[rank] = sock, 0
            sock.sendall(b".")
        self._listener.close()

    def listen(
        self,
        hear: Callable[[int, Report], None],
        hear_experts: Callable[[ExpertTokens], None],
        fail: Callable[[BaseException], None],
        deadline: float,
    ) -> None:
        def follow(rank: int, sock: socket.socket) -> None:
            reader: FrameReader[_News] = FrameReader(_News)
            try:
                for news in _messages(sock, reader):
                    self._progress[rank] = news.progress
                    if news.report is not None:
                        hear(rank, news.report)
                    if news.experts is not None:
                        hear_experts(news.experts)
                fail(RankLost(f"rank {rank} has died"))
            except TimeoutError:
                fail(RankLost(f"rank {rank} has been silent for {deadline:g} s"))
            except (OSError, WireError) as error:
                fail(RankLost(f"rank {rank} is lost: {error}"))

        for rank, sock in self._sockets.items():
            sock.settimeout(deadline)
            name = f"kvmesh-rank-{rank}"
            threading.Thread(target=follow, args=(rank, sock), name=name, daemon=True).start()

    def progress(self) -> int:
        """As of their last heartbeats. Rank 0 makes none while it waits for an earlier stage."""
        return sum(self._progress.values())

    def send(self, plan: StepPlan) -> None:
        if self._sockets:
            data = frame(plan)
            for sock in self._sockets.values():
                sock.sendall(data)

    def close(self) -> None:
        self._listener.close()
        for sock in self._sockets.values():
            _hang_up(sock)

    def _identify(self, sock: socket.socket) -> int | None:
        sock.settimeout(30)
        reader: FrameReader[_Join] = FrameReader(_Join, limit=1024)
        try:
            join: Any = next(_messages(sock, reader), None)
        except (OSError, WireError):
            return None
        known = join is not None and hmac.compare_digest(
            join.secret.encode(), self._secret.encode()
        )
        return join.rank if known else None


class LeaderLink:
    """The end that every other rank has."""

    def __init__(
        self,
        host: str,
        port: int,
        secret: str,
        rank: int,
        timeout: float,
        progress: Callable[[], int],
    ) -> None:
        self._progress = progress
        self._socket = socket.create_connection((host, port), timeout)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.sendall(frame(_Join(secret, rank)))
        if not self._socket.recv(1):
            raise RankLost("rank 0 has died")
        self._socket.settimeout(None)
        self._lock = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(target=self._beat, name="kvmesh-heartbeat", daemon=True).start()

    def plans(self) -> Iterator[StepPlan]:
        """Ends when rank 0 hangs up."""
        reader: FrameReader[StepPlan] = FrameReader(StepPlan)
        return _messages(self._socket, reader, _AWAKE_SECONDS)

    def plans_read_ahead(self) -> Iterator[StepPlan]:
        """For a pipeline, where rank 0 sends plans while this rank waits for it."""
        plans: SimpleQueue[StepPlan | None] = SimpleQueue()

        def read() -> None:
            reader: FrameReader[StepPlan] = FrameReader(StepPlan)
            try:
                for plan in _messages(self._socket, reader):
                    plans.put(plan)
            except (OSError, WireError) as error:
                log.debug("the link to rank 0 has ended: %s", error)
            finally:
                plans.put(None)

        threading.Thread(target=read, name="kvmesh-plans", daemon=True).start()
        return iter(plans.get, None)

    def report(self, report: Report | None, experts: ExpertTokens | None = None) -> None:
        with self._lock:
            try:
                self._socket.sendall(frame(_News(self._progress(), report, experts)))
            except OSError:
                self._closed.set()  # `plans` ends too, and that is where it is dealt with

    def close(self) -> None:
        self._closed.set()
        _hang_up(self._socket)

    def _beat(self) -> None:
        while not self._closed.wait(HEARTBEAT_SECONDS):
            self.report(None)
