"""Goes between PyTorch's storages and Python's buffers without copying.

PyTorch refuses to resize a storage whose memory it did not allocate, yet a tensor from a plain
pickle can be resized. Its own resizing copes with any memory: it allocates, copies, and lets go of
the old. So such a storage lacks only an allocator and a flag, which Python has no call to set. They
are set in the C++ object itself, at places that are first found and checked on sample storages.
With a version of PyTorch in which they are not found, the data is copied instead.
"""

import ctypes
import functools
import mmap
from typing import Any, NamedTuple

import torch

from shoal._runtime.linux.mappings import view_memory
from shoal._runtime.serialization.layout import ALIGNMENT

_SAMPLE_BYTES = 4321  # Unlike any other number in a storage.
_WORD_BYTES = 8
_WORDS_SEARCHED = 8


class _Fields(NamedTuple):
    """Offsets in a `c10::StorageImpl`, and the address of the allocator for CPUs."""

    resizable_at: int
    allocator_at: int
    allocator: int


def bytes_of(storage: torch.UntypedStorage) -> memoryview:
    """It keeps the storage alive. Going through NumPy would make the storage unresizable."""
    return view_memory(storage.data_ptr(), storage.nbytes(), storage)


def storage_over(data: memoryview) -> torch.UntypedStorage:
    """A storage of these writable bytes. A tiny one is a copy, so that it keeps nothing pinned."""
    if len(data) >= mmap.PAGESIZE and (fields := _find_fields()):
        storage = _borrow(data)
        if storage.data_ptr() % ALIGNMENT == 0:
            _make_resizable(storage, fields)
            return storage
    storage = _allocate(len(data))
    if data:
        bytes_of(storage)[:] = data
    return storage


def _allocate(size: int) -> torch.UntypedStorage:
    return torch.UntypedStorage(size, device="cpu")  # type: ignore[no-untyped-call]


def _borrow(data: memoryview | bytearray) -> torch.UntypedStorage:
    return torch.frombuffer(data, dtype=torch.uint8).untyped_storage()


def _make_resizable(storage: torch.UntypedStorage, fields: _Fields) -> None:
    ctypes.c_uint64.from_address(storage._cdata + fields.allocator_at).value = fields.allocator
    ctypes.c_bool.from_address(storage._cdata + fields.resizable_at).value = True


@functools.cache
def _find_fields() -> _Fields | None:
    """The size is followed by flags, of which the second is `resizable`, and then the allocator."""
    own, other = _allocate(_SAMPLE_BYTES), _allocate(_SAMPLE_BYTES)
    borrowed = _borrow(bytearray(_SAMPLE_BYTES))
    if not (hasattr(borrowed, "_cdata") and hasattr(borrowed, "resizable")):
        return None

    def read(kind: Any, offset: int) -> tuple[int, ...]:
        return tuple(
            kind.from_address(each._cdata + offset).value for each in (own, other, borrowed)
        )

    for size_at in range(0, _WORDS_SEARCHED * _WORD_BYTES, _WORD_BYTES):
        if read(ctypes.c_uint64, size_at) == (_SAMPLE_BYTES,) * 3:
            break
    else:
        return None
    resizable_at = size_at + _WORD_BYTES + 1
    if read(ctypes.c_uint8, resizable_at) != (1, 1, 0):
        return None
    for allocator_at in size_at + 2 * _WORD_BYTES, size_at + 3 * _WORD_BYTES:
        allocator, others, borrowed_one = read(ctypes.c_uint64, allocator_at)
        if allocator and allocator == others and not borrowed_one:
            fields = _Fields(resizable_at, allocator_at, allocator)
            _make_resizable(borrowed, fields)
            return fields if borrowed.resizable() else None
    return None
