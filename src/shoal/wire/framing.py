"""Frames: a four-byte length, then a msgpack array of messages."""

import functools
import operator
import struct

import msgspec

from shoal.wire.messages import MESSAGE_TYPES, Message

MAX_FRAME_BYTES = 2**29

_HEADER = struct.Struct("<I")
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[functools.reduce(operator.or_, MESSAGE_TYPES)]).decode  # type: ignore[misc]


class BadFrame(Exception):
    pass


def encode(messages: list[Message]) -> bytes:
    """One frame, or several if one would be too large."""
    body = _encode(messages)
    if len(body) > MAX_FRAME_BYTES and len(messages) > 1:
        half = len(messages) // 2
        return encode(messages[:half]) + encode(messages[half:])
    return _HEADER.pack(len(body)) + body


class FrameReader:
    def __init__(self) -> None:
        self._partial = bytearray()

    def feed(self, data: bytes | memoryview) -> list[Message]:
        """The messages that these bytes complete."""
        partial = self._partial
        if not partial:
            messages, used = _read_frames(data)
            if used < len(data):
                partial += data[used:]
            return messages
        partial += data
        with memoryview(partial) as view:
            messages, used = _read_frames(view)
        del partial[:used]
        return messages


def _read_frames(data: bytes | memoryview) -> tuple[list[Message], int]:
    messages: list[Message] = []
    start, length = 0, len(data)
    while length - start >= 4:
        (size,) = _HEADER.unpack_from(data, start)
        end = start + 4 + size
        if end > length:
            if size > MAX_FRAME_BYTES:
                raise BadFrame(f"a frame of {size} bytes is over the limit of {MAX_FRAME_BYTES}")
            break
        try:
            messages += _decode(data[start + 4 : end])
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise BadFrame(f"a frame is malformed: {error}") from None
        start = end
    return messages, start
