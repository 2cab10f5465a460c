"""Files that are mapped into memory."""

import contextlib
import ctypes
import errno
import mmap
import os
from functools import partial
from typing import Any

from shoal._runtime.linux.libc import LIBC, last_error
from shoal._support.finalizers import Finalizer

_MADV_POPULATE_READ = 22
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

_mapped_addresses: set[int] = set()


def free_pages(mapping: mmap.mmap, offset: int, size: int) -> None:
    """Gives shared pages back to the system. Every process then reads them as zeros."""
    mapping.madvise(mmap.MADV_REMOVE, offset, size)


def prefault_pages(mapping: mmap.mmap, offset: int, size: int) -> None:
    """Maps the pages in one call, which is faster than a page fault for each."""
    with contextlib.suppress(OSError):  # Before Linux 5.14. Faults will map them.
        mapping.madvise(_MADV_POPULATE_READ, offset, size)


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
    access = mmap.PROT_READ | mmap.PROT_WRITE
    address = LIBC.mmap(None, lead + size, access, mmap.MAP_PRIVATE, fd, offset - lead)
    if address == _MAP_FAILED:
        error = last_error()
        if error.errno != errno.ENOMEM:
            raise error
        return _read(fd, offset, size)
    unmap = Finalizer(
        partial(_mapped_addresses.discard, address), partial(LIBC.munmap, address, lead + size)
    )
    _mapped_addresses.add(address)
    return view_memory(address + lead, size, (unmap, holder))


def _read(fd: int, offset: int, size: int) -> memoryview:
    copy = memoryview(bytearray(size))
    done = 0
    while done < size:
        count = os.preadv(fd, [copy[done:]], offset + done)
        if not count:
            raise EOFError(f"a file ends {size - done} bytes too early")
        done += count
    return copy
