"""The calls that a threaded or async actor is running, in memory that its agent can read.

An actor that is in a call which holds the GIL answers no query, and its callers cannot tell which
of their calls have begun. The table is in the file of the worker's gate, after the first page.
"""

import contextlib
import functools
import itertools
import mmap
import os
import struct
import time

from shoal._core.ids import PROCESS_ID_SIZE, ProcessId, TaskId, make_task_id
from shoal._core.protocol.addresses import process_id_of

_START = mmap.ALLOCATIONGRANULARITY
_ROW = struct.Struct(f"dQ{PROCESS_ID_SIZE}s")  # When it began (0 once ended), number, owner.
_BEGAN = struct.Struct("d")
_MOST_ROWS = 2**17
_BYTES_PER_READ = 1024 * _ROW.size

_process_id_of = functools.lru_cache(1024)(process_id_of)


class CallTable:
    """The worker's side. Any thread may use it. Until it is opened, it keeps nothing."""

    def __init__(self, gate_fd: int) -> None:
        self._fd = gate_fd
        self._memory: mmap.mmap | bytearray = bytearray()
        self._size = 0
        self._free: list[int] = []  # Offsets. They are used again, so that few pages are touched.
        self._unused = itertools.count(0, _ROW.size)

    def open(self, most_calls: int) -> None:
        size = min(most_calls, _MOST_ROWS) * _ROW.size
        try:
            os.ftruncate(self._fd, _START + size)
            self._memory = mmap.mmap(self._fd, size, offset=_START)
            self._size = size
        except OSError:  # A limit has been reached. The agent must not find an empty table.
            with contextlib.suppress(OSError):
                os.ftruncate(self._fd, _START)

    def add(self, number: int, caller: str) -> int:
        """Returns what `remove` takes."""
        try:
            offset = self._free.pop()
        except IndexError:
            offset = next(self._unused)
        if offset < self._size:
            _ROW.pack_into(self._memory, offset, time.time(), number, _process_id_of(caller))
        return offset

    def remove(self, offset: int) -> None:
        if offset < self._size:
            _BEGAN.pack_into(self._memory, offset, 0.0)
        self._free.append(offset)


def read_call_table(gate_fd: int) -> list[tuple[TaskId, float]] | None:
    """The running calls, and when they began. None if the worker keeps no table."""
    calls = []
    for offset in itertools.count(_START, _BYTES_PER_READ):
        data = os.pread(gate_fd, _BYTES_PER_READ, offset)
        if not data and offset == _START:
            return None
        if not data.strip(b"\0"):
            break
        calls += [
            (make_task_id(number, ProcessId(owner)), began)
            for began, number, owner in _ROW.iter_unpack(data)
            if began
        ]
    return calls
