"""Frames: a four-byte length, then a msgpack array of messages.

The last frame of a connection may instead be a refusal, in plain text so that anyone can read it.
"""

import functools
import operator
import struct

import msgspec

from shoal.wire.messages import MESSAGE_TYPES, Message

MAX_FRAME_BYTES = 2**29

_HEADER = struct.Struct("<I")
_REFUSAL = b"REFUSED frame "
_LONGEST_REFUSAL = 400
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[functools.reduce(operator.or_, MESSAGE_TYPES)]).decode  # type: ignore[misc]


class BadFrame(ConnectionError):
    pass


def encode_refusal(why: str) -> bytes:
    body = _REFUSAL + why.encode(errors="replace")[:_LONGEST_REFUSAL] + b"\n"
    return _HEADER.pack(len(body)) + body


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
            text = bytes(data[start + 4 : min(end, start + 2 * _LONGEST_REFUSAL)])
            if text.startswith(_REFUSAL):
                why = text.removeprefix(_REFUSAL).decode(errors="replace").strip()
                raise BadFrame(f"the other side refused what was sent to it: {why}") from None
            raise BadFrame(f"a frame is malformed: {error}") from None
        start = end
    return messages, start
