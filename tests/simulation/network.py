"""What lies between simulated gateways and groups: delays, partitions and broken connections."""

import asyncio
from collections import deque

from kvmesh.cluster.protocol.messages import ToGroup
from kvmesh.cluster.protocol.wire import FrameReader, frame


class Network:
    def __init__(self, chance):
        self._chance, self._loop = chance, asyncio.get_running_loop()
        self.groups, self.connections = {}, []  # the first by id, the dead among them
        self.faulty = True
        self._cut_until = {}  # by the names of two ends

    def cut(self, one, other, seconds):
        self._cut_until[one, other] = self._cut_until[other, one] = self._loop.time() + seconds

    def delay(self, one, other):
        """Nothing is lost in a partition, as TCP sends it again."""
        delay = self._chance.uniform(0.0005, 0.003)
        if self.happens(0.01):
            delay += self._chance.uniform(0, 0.5)
        return delay + max(0.0, self._cut_until.get((one, other), 0.0) - self._loop.time())

    def happens(self, probability):
        return self.faulty and self._chance.random() < probability

    async def connect(self, gateway, protocol, host, port):
        await asyncio.sleep(self.delay(gateway, host))
        if not self.groups[host].alive:
            raise ConnectionRefusedError
        self.connections.append(Connection(self, gateway, self.groups[host], protocol))


class _Way:
    """One direction of a connection. It keeps the order."""

    def __init__(self, delay, deliver):
        self._delay, self._deliver, self._loop = delay, deliver, asyncio.get_running_loop()
        self._queue, self._last = deque(), 0.0

    def put(self, data):
        self._queue.append(data)
        self._last = max(self._last, self._loop.time() + self._delay())
        self._loop.call_at(self._last, lambda: self._deliver(self._queue.popleft()))


class Connection(asyncio.Transport):
    """To the gateway a transport, and to the group a `Connection`."""

    def __init__(self, network, gateway, group, protocol):
        super().__init__()
        self.gateway, self.group, self._protocol = gateway, group, protocol
        self._network, self._reader = network, FrameReader(ToGroup)
        self._closing = self.ended = False  # as the gateway knows, and as the group does
        self._up = _Way(
            lambda: network.delay(gateway, group.id), lambda d: group.now(self._read, d)
        )
        self._down = _Way(lambda: network.delay(gateway, group.id), self._receive)
        protocol.connection_made(self)

    def write(self, data):
        self._up.put(bytes(data))

    def is_closing(self):
        return self._closing

    def abort(self):
        if not self._closing:
            self._closing = True
            self._up.put(None)

    def send(self, message):
        if getattr(message, "events", None) and self._network.happens(0.01):
            return self._down.put(frame(self.group.without_events(message)))
        return self._down.put(frame(message))

    def reset(self):
        self._down.put(None)
        self._up.put(None)

    def _read(self, data):
        if self.ended:
            return
        if data is None:
            self.ended = True
            self.group.deliver(self, None)
            return
        self._reader.feed(data)
        while (message := self._reader.next()) is not None:
            self.group.deliver(self, message)

    def _receive(self, data):
        if self._closing:
            return
        if data is None:
            self._protocol.connection_lost(None)
        else:
            self._protocol.data_received(data)
