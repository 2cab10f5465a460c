"""Files that are mapped into memory."""

import ctypes
import errno
import mmap
import os
from functools import partial
from typing import Any

from shoal._runtime.linux.libc import LIBC, last_error
from shoal._support.finalizers import Finalizer

HUGE_PAGE_BYTES = 2**21

_MADV_POPULATE_READ = 22
_MADV_COLLAPSE = 25
_MAP_FIXED = 0x10
_PROT_NONE = 0
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_MAP_FAILED = ctypes.c_void_p(-1).value
# A quarter of the usual vm.max_map_count. The rest is for threads, libraries and `malloc`.
_MOST_MAPPINGS = 16_384

LIBC.mmap.restype = ctypes.c_void_p
LIBC.mmap.argtypes = (
    ctypes.c_void_p,  # address
    ctypes.c_size_t,  # length
    ctypes.c_int,  # protection
    ctypes.c_int,  # flags
    ctypes.c_int,  # descriptor
    ctypes.c_long,  # offset
)
LIBC.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
LIBC.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)

_mapped_addresses: set[int] = set()


class SharedMapping:
    """A whole file, at an address that allows huge pages. It is unmapped with its last view."""

    def __init__(self, fd: int) -> None:
        size = os.fstat(fd).st_size
        reserved_size = size + HUGE_PAGE_BYTES
        reserved = _map(
            None, reserved_size, _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0
        )
        self._unmap = Finalizer(partial(LIBC.munmap, reserved, reserved_size))
        aligned = reserved + -reserved % HUGE_PAGE_BYTES
        self._address = _map(aligned, size, _READ_WRITE, mmap.MAP_SHARED | _MAP_FIXED, fd, 0)
        self.memory = self.view(0, size, None)

    def view(self, offset: int, size: int, holder: object) -> memoryview:
        return view_memory(self._address + offset, size, (self._unmap, holder))

    def free_pages(self, offset: int, size: int) -> None:
        """Gives pages back to the system, unless a sandbox forbids it. They then read as zeros."""
        LIBC.madvise(self._address + offset, size, mmap.MADV_REMOVE)

    def prefault_pages(self, offset: int, size: int) -> bool:
        """Maps the pages in one call, and returns whether it worked. It needs Linux 5.14."""
        return not LIBC.madvise(self._address + offset, size, _MADV_POPULATE_READ)

    def make_huge_page(self, offset: int) -> bool:
        """Keeps the range's contents, and returns whether it worked. It needs Linux 6.1."""
        return not LIBC.madvise(self._address + offset, HUGE_PAGE_BYTES, _MADV_COLLAPSE)


class _Memory(ctypes.c_char * 2**46):  # type: ignore[misc]
    """Before Python 3.12, only a ctypes object can both export a buffer and hold an attribute."""


def view_memory(address: int, size: int, holder: object) -> memoryview:
    """A writable view. `holder` lives until the last buffer made from the view is gone."""
    memory: Any = _Memory.from_address(address)
    memory.holder = holder
    return memoryview(memory).cast("B")[:size]


def map_privately(fd: int, offset: int, size: int, holder: object) -> memoryview:
    """A copy-on-write view of part of a file. Unlike `mmap.mmap`, it keeps no descriptor.

    `holder` must keep that part from changing, and lives for as long as the mapping does. A process
    that has too many mappings gets a copy.
    """
    if len(_mapped_addresses) >= _MOST_MAPPINGS:
        return _read(fd, offset, size)
    lead = offset % mmap.PAGESIZE
    try:
        address = _map(None, lead + size, _READ_WRITE, mmap.MAP_PRIVATE, fd, offset - lead)
    except OSError as error:
        if error.errno != errno.ENOMEM:
            raise
        return _read(fd, offset, size)
    unmap = Finalizer(
        partial(_mapped_addresses.discard, address), partial(LIBC.munmap, address, lead + size)
    )
    _mapped_addresses.add(address)
    return view_memory(address + lead, size, (unmap, holder))


def _map(address: int | None, size: int, access: int, flags: int, fd: int, offset: int) -> int:
    mapped: int = LIBC.mmap(address, size, access, flags, fd, offset)
    if mapped == _MAP_FAILED:
        raise last_error()
    return mapped


def _read(fd: int, offset: int, size: int) -> memoryview:
    copy = memoryview(bytearray(size))
    done = 0
    while done < size:
        count = os.preadv(fd, [copy[done:]], offset + done)
        if not count:
            raise EOFError(f"a file ends {size - done} bytes too early")
        done += count
    return copy
