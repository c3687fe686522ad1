"""One connection between ranks of two groups: messages, and bytes straight to and from tensors.

The socket blocks and the kernel keeps the time. So a run of blocks is one system call, and the
thread asks for the interpreter lock once, where a socket with Python's timeout would for each read.
"""

import hmac
import socket
import struct
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar, cast

import msgspec

from kvmesh.cluster.protocol.messages import PROTOCOL_VERSION
from kvmesh.cluster.protocol.wire import UNDECODABLE, WireError, frame
from kvmesh.worker.transfer.transport.messages import Greeting, Message, Refusal

T = TypeVar("T")

IDLE_SECONDS = 300.0  # after which a rank hangs up on a caller
_MOST_MESSAGE_BYTES = 2**27  # the offers of two million spans
_GREETING_BYTES = 256
_PIECE = 2**20  # a long message takes memory only as it arrives
_MOST_VIEWS = 1024  # that one system call takes
_DECODER = msgspec.msgpack.Decoder(Message)


class Refused(Exception):
    """The peer said why it would not answer."""


def seconds_until(deadline: float) -> float:
    if (left := deadline - time.monotonic()) <= 0:
        raise TimeoutError("it took too long")
    return left


class Channel:
    """One thread uses it at a time. Deadlines are on the monotonic clock."""

    def __init__(self, sock: socket.socket) -> None:
        sock.settimeout(None)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = sock
        self.peer_form = ""  # from its greeting

    def greet(self, secret: str, calling: bool, deadline: float, form: str = "") -> None:
        """The caller checks too: the port of a group that has ended may be a stranger's by now."""
        ours, theirs = (
            hmac.digest(secret.encode(), bytes([side]), "sha256") for side in (calling, not calling)
        )
        if calling:
            self.send(Greeting(PROTOCOL_VERSION, ours), deadline)
        greeting: Greeting = self.receive(Greeting, deadline, _GREETING_BYTES)
        if not hmac.compare_digest(greeting.proof, theirs):
            raise WireError("it does not know the group's secret")
        if greeting.version != PROTOCOL_VERSION:
            raise WireError(f"it speaks version {greeting.version}, not {PROTOCOL_VERSION}")
        self.peer_form = greeting.form
        if not calling:
            self.send(Greeting(PROTOCOL_VERSION, ours, form), deadline)

    def send(self, message: Message, deadline: float, payload: Sequence[memoryview] = ()) -> None:
        views = [memoryview(frame(message)), *payload]
        self._move(views, self._socket.sendmsg, socket.SO_SNDTIMEO, deadline)

    def receive(self, kind: type[T] | Any, deadline: float, most: int = _MOST_MESSAGE_BYTES) -> T:
        size = int.from_bytes(self._take(4, deadline), "little")
        if size > most:
            self.hang_up()
            raise WireError(f"a message of {size} bytes is over the limit of {most}")
        body = bytearray()
        while len(body) < size:
            body += self._take(min(size - len(body), _PIECE), deadline)
        try:
            message = _DECODER.decode(body)
        except UNDECODABLE as error:
            raise WireError(str(error)) from error
        if isinstance(message, Refusal):
            raise Refused(f"{message.reason!r:.300}")
        if not isinstance(message, kind):
            raise WireError(f"a {type(message).__name__} came out of turn")
        return cast(T, message)

    def receive_into(self, views: Sequence[memoryview], deadline: float) -> None:
        def receive(views: list[memoryview]) -> int:
            return self._socket.recvmsg_into(views, 0, socket.MSG_WAITALL)[0]

        self._move(list(views), receive, socket.SO_RCVTIMEO, deadline)

    def is_quiet(self) -> bool:
        """Whether it is still open, with nothing to read."""
        try:
            self._socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def hang_up(self) -> None:
        """From any thread. It wakes the one that is blocked on the socket."""
        with suppress(OSError):  # the other side was first
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

    def _take(self, size: int, deadline: float) -> bytearray:
        data = bytearray(size)
        self.receive_into([memoryview(data)], deadline)
        return data

    def _move(
        self,
        views: list[memoryview],
        move: Callable[[list[memoryview]], int],
        timer: int,
        deadline: float,
    ) -> None:
        """A failure may leave half a message behind, so it ends the connection."""
        try:
            while views:
                # Linux's timers may be an eighth late, and to them zero means no limit.
                limit = divmod(int(0.85e6 * seconds_until(deadline)) + 1, 10**6)
                self._socket.setsockopt(socket.SOL_SOCKET, timer, struct.pack("ll", *limit))
                with suppress(BlockingIOError):
                    if not (count := move(views[:_MOST_VIEWS])):
                        raise ConnectionError("the other side hung up")
                    views = _after(views, count)
        except OSError:
            self.hang_up()
            raise


def _after(views: list[memoryview], count: int) -> list[memoryview]:
    for index, view in enumerate(views):
        if count < len(view):
            return [view[count:], *views[index + 1 :]]
        count -= len(view)
    return []
