"""Framing for kvmesh's TCP streams: a 4-byte little-endian length, then a msgpack message."""

from typing import Any, Generic, TypeVar

import msgspec

T = TypeVar("T")

_HEADER = 4
MAX_FRAME = 2**31
UNDECODABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)  # what a decoder raises


class WireError(Exception):
    """The other side sent something that is not a message of this protocol."""


def frame(message: object) -> bytes:
    body = msgspec.msgpack.encode(message, enc_hook=list)  # a range travels as a list
    return len(body).to_bytes(_HEADER, "little") + body


class FrameReader(Generic[T]):
    """Turns received bytes, cut anywhere, into typed messages."""

    def __init__(self, message_type: Any, limit: int = MAX_FRAME) -> None:
        self.limit = limit
        self._decoder: msgspec.msgpack.Decoder[T] = msgspec.msgpack.Decoder(message_type)
        self._buffer = bytearray()

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def next(self) -> T | None:
        """The next whole message, if one has arrived."""
        buffer = self._buffer
        if len(buffer) < _HEADER:
            return None
        size = int.from_bytes(buffer[:_HEADER], "little")
        if size > self.limit:
            raise WireError(f"a frame of {size} bytes is over the limit of {self.limit}")
        if len(buffer) < _HEADER + size:
            return None
        body = buffer[_HEADER : _HEADER + size]
        del buffer[: _HEADER + size]
        try:
            return self._decoder.decode(body)
        except UNDECODABLE as error:
            raise WireError(str(error)) from error
