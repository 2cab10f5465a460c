"""How a pickle and its out-of-band buffers lie in one run of bytes.

A value without such buffers is a plain pickle. One with buffers, such as a NumPy array's, is laid
out as the byte `B`, the number of buffers, the size of each part, and then the parts: the pickle
and the buffers, each aligned to 64 bytes. If the reader may write to some of the buffers, the first
byte is `W`, and their range follows the sizes. Detached actors' arguments are stored this way.
"""

import pickle
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

ALIGNMENT = 64

Buffer = bytes | memoryview

MapPrivately = Callable[[int, int], memoryview]
"""Given an offset in a value's bytes and a size, returns a view whose writes nobody else sees."""

_PICKLE_MARK = pickle.PROTO[0]
_WRITABLE_MARK = ord("W")
_SIZES_AT = 5
_RANGE = struct.Struct("<II")


class StoredBytes(NamedTuple):
    """A value in the store, as the arguments of `loads`."""

    data: memoryview  # Read-only.
    map_privately: MapPrivately


class ScatteredBuffer:
    """Bytes that are not joined, so that each part can be copied straight to its place."""

    __slots__ = ("parts", "size")

    def __init__(self) -> None:
        self.parts: list[tuple[int, Buffer]] = []  # Each with its offset.
        self.size = 0

    def __len__(self) -> int:
        return self.size

    def add(self, part: "Buffer | ScatteredBuffer", alignment: int = 1) -> int:
        """Appends a part, and returns its offset."""
        offset = self.size + -self.size % alignment
        if isinstance(part, ScatteredBuffer):
            self.parts += [(offset + start, inner) for start, inner in part.parts or [(0, b"")]]
        else:
            self.parts.append((offset, part))
        self.size = offset + len(part)
        return offset

    def to_bytes(self) -> bytes:
        pieces: list[Buffer] = []
        end = 0
        for offset, part in self.parts:
            if offset > end:
                pieces.append(bytes(offset - end))
            pieces.append(part)
            end = offset + len(part)
        return b"".join(pieces)


class Pickled(ScatteredBuffer):
    """A serialized value that is large, has buffers, or mentions tracked objects."""

    __slots__ = ("contained",)

    def __init__(
        self,
        chunks: list[Buffer],
        buffers: Sequence[memoryview | ScatteredBuffer],
        contained: list[Any],
        writable: range = range(0),
    ) -> None:
        super().__init__()
        self.contained = contained
        if buffers:
            sizes = [sum(map(len, chunks)), *map(len, buffers)]
            mark = b"W" if writable else b"B"
            header = struct.pack(f"<cI{len(sizes)}Q", mark, len(buffers), *sizes)
            self.add(header + _RANGE.pack(writable.start, writable.stop) if writable else header)
        for number, chunk in enumerate(chunks):
            self.add(chunk, 1 if number else ALIGNMENT)
        for buffer in buffers:
            self.add(buffer, ALIGNMENT)


def loads(data: Buffer, map_privately: MapPrivately | None = None) -> Any:
    """Buffers in the result are views of `data`. Writable ones are mapped, or else copied."""
    if data[0] == _PICKLE_MARK:
        return pickle.loads(data)
    view = memoryview(data)
    (count,) = struct.unpack_from("<I", view, 1)
    sizes = struct.unpack_from(f"<{count + 1}Q", view, _SIZES_AT)
    range_at = _SIZES_AT + 8 * len(sizes)
    has_writable = data[0] == _WRITABLE_MARK
    offset = range_at + _RANGE.size if has_writable else range_at
    extents = []
    for size in sizes:
        offset += -offset % ALIGNMENT
        extents.append((offset, offset + size))
        offset += size
    pickled, *buffers = [view[start:end] for start, end in extents]
    if has_writable:
        first, stop = _RANGE.unpack_from(view, range_at)
        buffers[first:stop] = _writable_views(view, extents[1:][first:stop], map_privately)
    return pickle.loads(pickled, buffers=buffers)


def _writable_views(
    data: memoryview, extents: list[tuple[int, int]], map_privately: MapPrivately | None
) -> list[memoryview]:
    """One mapping serves them all, because a process may have only so many."""
    base, last = extents[0][0], extents[-1][1]
    if map_privately is None or last == base:
        private = memoryview(bytearray(data[base:last]))
    else:
        private = map_privately(base, last - base)
    return [private[start - base : end - base] for start, end in extents]
