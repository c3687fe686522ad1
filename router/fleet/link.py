"""One connection from the gateway to a group: framing, the silence deadline, and calls."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable
from typing import Any, cast

from kvmesh.cluster.cache.key import CacheScope
from kvmesh.cluster.clock import Clock
from kvmesh.cluster.protocol.messages import (
    PROTOCOL_VERSION,
    Clear,
    Cleared,
    DiskChanges,
    DiskCursor,
    DiskListed,
    ExpertTokens,
    Heartbeat,
    Hello,
    ListDisk,
    Snapshot,
    ToGateway,
    ToGroup,
    Update,
)
from kvmesh.cluster.protocol.wire import FrameReader, WireError, frame

_TICK_SECONDS = 0.25
_LAG_WINDOW = 120  # heartbeats; short enough that the two clocks' drift does not show


class Link(asyncio.Protocol):
    """Messages are handled as they are decoded, with no task or queue in between."""

    def __init__(
        self,
        secret: str,
        deadline: float,
        clock: Clock,
        on_message: Callable[["Link", Snapshot | Update], None],
        on_close: Callable[[str], None],
    ) -> None:
        self.silence = 0.0  # seconds for which this gateway has listened and heard nothing
        self.lag = 0.0  # how much longer the last heartbeat took to arrive than the quickest
        self.experts: ExpertTokens = {}
        self.closed = asyncio.Event()
        self._secret = secret
        self._deadline = deadline
        self._clock = clock
        self._on_message = on_message
        self._on_close = on_close
        self._reader: FrameReader[ToGateway] = FrameReader(ToGateway)
        self._transit: deque[float] = deque(maxlen=_LAG_WINDOW)
        self._call_ids = itertools.count()
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._transport: asyncio.Transport
        self._timer: asyncio.TimerHandle

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.send(Hello(self._secret, PROTOCOL_VERSION))
        self._timer = asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)

    def data_received(self, data: bytes) -> None:
        self.silence = 0.0
        self._reader.feed(data)
        try:
            while not self.closed.is_set() and (message := self._reader.next()) is not None:
                self._handle(message)
        except WireError as error:
            self.close(f"it sent a broken message ({error})")

    def connection_lost(self, exc: Exception | None) -> None:
        self.close("its connection closed" if exc is None else f"its connection broke ({exc})")

    def send(self, message: ToGroup) -> None:
        """Never raises for a dead peer: `on_close` reports that, once."""
        if not self._transport.is_closing():
            self._transport.write(frame(message))

    async def clear(self, key: CacheScope) -> Cleared:
        """Have the group drop one cache key's blocks, or all."""
        return cast(Cleared, await self._call(lambda call_id: Clear(call_id, key)))

    async def list_disk(self, after: DiskCursor) -> DiskChanges:
        """The next page of changes to the group's disk cache."""
        return cast(DiskListed, await self._call(lambda call_id: ListDisk(call_id, after))).changes

    async def _call(self, message: Callable[[int], ToGroup]) -> object:
        if self.closed.is_set():
            raise ConnectionError("its connection closed")
        call_id = next(self._call_ids)
        answer = self._calls[call_id] = asyncio.get_running_loop().create_future()
        self.send(message(call_id))
        try:
            return await answer
        finally:
            del self._calls[call_id]

    def close(self, reason: str) -> None:
        if self.closed.is_set():
            return
        self.closed.set()
        self._timer.cancel()
        self._transport.abort()
        for answer in self._calls.values():
            if not answer.done():
                answer.set_exception(ConnectionError(reason))
        self._on_close(reason)

    def _handle(self, message: ToGateway) -> None:
        if isinstance(message, Heartbeat):
            # The clocks differ by an unknown constant, which the quickest transit stands for.
            self._transit.append(self._clock.monotonic() - message.sent)
            self.lag = self._transit[-1] - min(self._transit)
            self.experts = message.experts or self.experts
        elif isinstance(message, Cleared | DiskListed):
            answer = self._calls.get(message.call_id)
            if answer is not None and not answer.done():
                answer.set_result(message)
        elif isinstance(message, Snapshot | Update):
            self._on_message(self, message)

    def _tick(self) -> None:
        # Ticks are counted, and no clock is read: however long this process stalls, that is one
        # tick, and the loop reads its sockets before the next.
        self.silence += _TICK_SECONDS
        if self.silence > self._deadline:
            self.close(f"it was silent for {self._deadline:g} s")
        else:
            self._timer = asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)
