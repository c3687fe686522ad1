"""The group's end of its streams to the gateways.

An event loop on a thread of its own accepts, authenticates, reads and sends heartbeats. The step
loop writes directly, without blocking, since handing each message to that thread would make it wait
for the interpreter lock. The event loop flushes what a slow gateway has not taken, up to a bound.
"""

import asyncio
import hmac
import logging
import socket
import threading
import time
from collections.abc import Callable
from typing import cast

from kvmesh.cluster.model_files.model_text import ModelText
from kvmesh.cluster.protocol.messages import (
    HEARTBEAT_SECONDS,
    PROTOCOL_VERSION,
    ExpertTokens,
    Heartbeat,
    Hello,
    ModelTextReply,
    ToGroup,
)
from kvmesh.cluster.protocol.wire import MAX_FRAME, FrameReader, WireError, frame

log = logging.getLogger("kvmesh.stream")

_HELLO_BYTES = 1024
_HELLO_SECONDS = 30.0
_MOST_UNSENT = 2**29


class Connection:
    """The writing side of one stream. Any thread may `send`."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._loop = asyncio.get_running_loop()
        self._socket: socket.socket = transport.get_extra_info("socket").dup()
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._lock = threading.Lock()
        self._unsent = bytearray()
        self._broken = False

    def send(self, message: object) -> None:
        data = frame(message)
        with self._lock:
            if self._broken:
                return
            backlog = len(self._unsent)
            self._unsent += data
            if backlog > _MOST_UNSENT:
                self._break("it has stopped reading")
            elif not backlog and not self._write():
                self._loop.call_soon_threadsafe(self._flush)

    def close(self) -> None:
        """On the event loop, once the transport has ended."""
        with self._lock:
            if self._unsent and not self._broken:
                self._write()
            self._broken = True
            self._unsent.clear()
            self._loop.remove_writer(self._socket)
            self._socket.close()

    def _flush(self) -> None:
        with self._lock:
            if self._broken:
                return
            if self._write():
                self._loop.remove_writer(self._socket)
            else:
                self._loop.add_writer(self._socket, self._flush)

    def _write(self) -> bool:
        """As much as the socket takes now. True if nothing is left."""
        try:
            del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            return False
        except OSError as error:
            self._break(str(error))
        return not self._unsent

    def _break(self, reason: str) -> None:
        log.info("a gateway's stream broke: %s", reason)
        self._broken = True
        self._unsent.clear()
        self._loop.call_soon_threadsafe(self._transport.abort)


Deliver = Callable[[Connection, ToGroup | None], None]


class _Reception(asyncio.Protocol):
    """The reading side of one stream."""

    def __init__(
        self,
        secret: str,
        text: ModelText,
        deliver: Deliver,
        experts: Callable[[], ExpertTokens],
        streams: set[asyncio.Transport],
    ) -> None:
        self._secret, self._text, self._deliver, self._streams = secret, text, deliver, streams
        self._reader: FrameReader[ToGroup] = FrameReader(ToGroup, limit=_HELLO_BYTES)
        self._loop = asyncio.get_running_loop()
        self._trusted = False
        self._experts, self._told = experts, ExpertTokens()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._streams.add(self._transport)
        self._timer = self._loop.call_later(_HELLO_SECONDS, self._transport.abort)
        self._connection = Connection(self._transport)

    def data_received(self, data: bytes) -> None:
        self._reader.feed(data)
        try:
            while (message := self._reader.next()) is not None:
                if not self._trusted:
                    self._greet(message)
                if self._trusted:
                    self._deliver(self._connection, message)
        except WireError as error:
            log.warning("refused a stream: %s", error)
            self._transport.abort()

    def connection_lost(self, error: Exception | None) -> None:
        if error is not None:
            log.info("a gateway's stream broke: %s", error)
        self._timer.cancel()
        self._streams.remove(self._transport)
        self._connection.close()
        if self._trusted:
            self._deliver(self._connection, None)

    def _greet(self, message: ToGroup) -> None:
        if not isinstance(message, Hello) or not hmac.compare_digest(
            message.secret.encode(), self._secret.encode()
        ):
            raise WireError("it does not know this group's secret")
        if message.version != PROTOCOL_VERSION:
            raise WireError(f"it speaks version {message.version}, not {PROTOCOL_VERSION}")
        if message.only_text:
            self._connection.send(ModelTextReply(self._text))
        else:
            self._trusted, self._reader.limit = True, MAX_FRAME
            self._timer.cancel()
            self._timer = self._loop.call_later(HEARTBEAT_SECONDS, self._beat)

    def _beat(self) -> None:
        told, self._told = self._told, self._experts()
        news = self._told if self._told is not told else None
        self._connection.send(Heartbeat(time.monotonic(), news or None))
        self._timer = self._loop.call_later(HEARTBEAT_SECONDS, self._beat)


class StreamServer:
    """Calls `deliver` with each message of a gateway that knows the secret, and None at its end."""

    def __init__(
        self,
        host: str,
        secret: str,
        text: ModelText,
        deliver: Deliver,
        experts: Callable[[], ExpertTokens] = dict,
    ) -> None:
        listener = socket.create_server((host, 0))
        self.port: int = listener.getsockname()[1]
        self._loop = asyncio.SelectorEventLoop()  # not the uvloop that Ray may have installed
        self._closing = asyncio.Event()
        self._streams: set[asyncio.Transport] = set()
        serving = self._serve(
            listener, lambda: _Reception(secret, text, deliver, experts, self._streams)
        )
        self._thread = threading.Thread(
            target=self._loop.run_until_complete, args=(serving,), name="kvmesh-stream", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._closing.set)
            self._thread.join()
            self._loop.close()

    async def _serve(self, listener: socket.socket, receive: Callable[[], _Reception]) -> None:
        server = await self._loop.create_server(receive, sock=listener)
        await self._closing.wait()
        self._loop.remove_reader(listener)
        while len(asyncio.all_tasks()) > 1:  # streams that were accepted, and are being set up
            await asyncio.sleep(0)
        server.close()
        while self._streams:
            for stream in self._streams:
                stream.abort()
            await asyncio.sleep(0)
