"""A process's mapping of its node's shared memory.

The arena is one anonymous file (`memfd_create`) that every process of the node maps whole. It has
no name, so nothing can be left behind, and it does not count against the size of /dev/shm. Pages
are allocated when first written.
"""

import errno
import fcntl
import io
import os
import sys
import threading
from collections.abc import Sequence

from shoal._core.protocol.messages import Block
from shoal._runtime.limits import naming_limits
from shoal._runtime.linux import mappings
from shoal._runtime.linux.portable import memfd_create
from shoal._runtime.serialization.layout import Buffer, StoredBytes
from shoal._runtime.store.huge_pages import HugePages
from shoal.exceptions import OutOfDiskError

_PARALLEL_COPY_BYTES = 2**24
_COPY_THREADS = 4
_REGION_BYTES = 2**20


def create_arena(capacity: int) -> int:
    fd = memfd_create("shoal-store")
    os.ftruncate(fd, capacity)
    return fd


class Arena:
    """Reads and writes blocks: those in the arena, and those that have overflowed to files."""

    def __init__(self, fd: int) -> None:
        self._file = open(fd, "r+b", buffering=0)
        self._mapping = mappings.SharedMapping(fd)
        self._huge_pages = HugePages(self._mapping)
        self._is_region_mapped = bytearray(len(self._mapping.memory) // _REGION_BYTES + 1)

    def __del__(self) -> None:
        self._file.close()

    def write(self, block: Block, size: int, parts: Sequence[tuple[int, Buffer]]) -> None:
        """Copies each part to its offset within the block."""
        if block.path:
            _write_file(block.path, size, parts)
        elif block.fresh:
            self._write_new_pages(block.offset, size, parts)
        else:
            _copy_all(self.writable(block, size), parts)

    def writable(self, block: Block, size: int) -> memoryview:
        self._map_regions(block.offset, size)
        return self._mapping.memory[block.offset : block.offset + size]

    def read(self, block: Block, size: int, pin: object) -> StoredBytes:
        """`pin` lives until the last buffer made from the result is gone."""
        if block.path:
            private = _map_file(block.path, size, pin)
            return StoredBytes(private.toreadonly(), lambda start, count: private[start:][:count])
        shared = self._mapping.view(block.offset, size, pin)

        def map_privately(start: int, count: int) -> memoryview:
            return mappings.map_privately(self._file.fileno(), block.offset + start, count, pin)

        return StoredBytes(shared.toreadonly(), map_privately)

    def discard_pages(self, start: int, end: int) -> None:
        if end > start:
            self._mapping.free_pages(start, end - start)

    def _write_new_pages(self, offset: int, size: int, parts: Sequence[tuple[int, Buffer]]) -> None:
        """`pwrite` makes small pages twice as fast as faults do, but for one process at a time.

        So a writer that would have to wait for another takes the slower way beside it.
        """
        self._huge_pages.allocate(offset, size)
        turn = (1, len(self._mapping.memory))  # A lock on the byte after the last block.
        try:
            has_turn = not self._huge_pages.are_in_use and _try_lock(self._file, *turn)
            if not has_turn and self._mapping.prefault_pages(offset, size):
                _copy_all(self._mapping.memory[offset : offset + size], parts)
            else:
                _write_all(self._file.fileno(), offset, parts)
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN, *turn)

    def _map_regions(self, offset: int, size: int) -> None:
        """Maps in one call the pages that another process, or `pwrite`, has made."""
        first = offset // _REGION_BYTES
        last = (offset + size - 1) // _REGION_BYTES + 1
        if 0 in self._is_region_mapped[first:last]:
            self._is_region_mapped[first:last] = b"\1" * (last - first)
            start = first * _REGION_BYTES
            end = min(last * _REGION_BYTES, len(self._mapping.memory))
            self._mapping.prefault_pages(start, end - start)


def _try_lock(file: io.FileIO, size: int, offset: int) -> bool:
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, size, offset)
    except OSError:
        return False
    return True


def _copy_all(target: memoryview, parts: Sequence[tuple[int, Buffer]]) -> None:
    for offset, part in parts:
        if len(part) < _PARALLEL_COPY_BYTES:
            target[offset : offset + len(part)] = part
        else:
            _copy_in_parallel(target[offset : offset + len(part)], part)


def _copy_in_parallel(target: memoryview, source: Buffer) -> None:
    numpy = sys.modules.get("numpy")
    thread_count = min(_COPY_THREADS, len(os.sched_getaffinity(0)))
    if thread_count < 2 or not hasattr(numpy, "copyto"):
        target[:] = source
        return
    assert numpy is not None
    # NumPy copies without the GIL, and one core cannot use all of the memory's bandwidth.
    targets = numpy.array_split(numpy.frombuffer(target, "u1"), thread_count)
    sources = numpy.array_split(numpy.frombuffer(source, "u1"), thread_count)
    own_piece, *other_pieces = zip(targets, sources, strict=True)
    threads = [threading.Thread(target=numpy.copyto, args=piece) for piece in other_pieces]
    try:
        for thread, piece in zip(threads, other_pieces, strict=True):
            try:
                thread.start()
            except RuntimeError:  # The system allows no more threads.
                numpy.copyto(*piece)
        numpy.copyto(*own_piece)
    finally:  # After Ctrl-C too: the block must not be reused while a thread writes to it.
        _join_all(threads)


def _join_all(threads: list[threading.Thread]) -> None:
    try:
        for thread in threads:
            if thread.ident is not None:
                thread.join()
    except KeyboardInterrupt:
        _join_all(threads)
        raise


def _write_all(fd: int, start: int, parts: Sequence[tuple[int, Buffer]]) -> None:
    for offset, part in parts:
        rest = memoryview(part)
        position = start + offset
        while rest:
            written = os.pwrite(fd, rest, position)
            rest = rest[written:]
            position += written


@naming_limits("write an object to disk")
def _write_file(path: str, size: int, parts: Sequence[tuple[int, Buffer]]) -> None:
    try:
        fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            _write_all(fd, 0, parts)
            os.ftruncate(fd, size)
        finally:
            os.close(fd)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OutOfDiskError(
            f"The object store has no room for {size} bytes, and neither has "
            f"{os.path.dirname(path)}: {error.strerror}. Keep fewer references, or raise "
            "object_store_memory."
        ) from None


@naming_limits("read an object from disk")
def _map_file(path: str, size: int, pin: object) -> memoryview:
    with open(path, "rb", buffering=0) as file:
        return mappings.map_privately(file.fileno(), 0, size, pin)
