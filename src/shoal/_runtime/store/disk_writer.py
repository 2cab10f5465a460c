"""Copies evicted blobs from the arena to files, in a thread, so that the agent goes on serving."""

import contextlib
import threading
from collections.abc import Callable

from shoal._core.protocol.messages import Block
from shoal._core.store.storage import Move
from shoal._runtime.net.loop import EventLoop
from shoal._runtime.store.arena import Arena
from shoal.exceptions import OutOfDiskError

_CHUNK_BYTES = 2**25  # `close` waits for one at most.


class DiskWriter:
    """It does one list of moves at a time."""

    def __init__(self, loop: EventLoop, arena: Arena) -> None:
        self._loop = loop
        self._arena = arena
        self._thread: threading.Thread | None = None
        self._is_closed = False

    def write_files(self, moves: list[Move], then: Callable[[int], None]) -> None:
        thread = threading.Thread(target=self._run, args=(moves, then), name="shoal-evict")
        try:
            thread.start()
        except RuntimeError:  # The system allows no more threads.
            self._loop.post(then, 0)
        else:
            self._thread = thread

    def close(self) -> None:
        """No file is made after this."""
        self._is_closed = True
        if self._thread is not None:
            self._thread.join()

    def _run(self, moves: list[Move], then: Callable[[int], None]) -> None:
        written_count = 0
        try:
            # The new blob then goes to a file itself, and its writer gets the error.
            with contextlib.suppress(OSError, OutOfDiskError):
                for offset, size, file in moves:
                    data = self._arena.read(Block(offset), size, None).data
                    for start in range(0, size, _CHUNK_BYTES):
                        if self._is_closed:
                            return
                        self._arena.write(file, size, [(start, data[start:][:_CHUNK_BYTES])])
                    written_count += 1
        finally:
            self._loop.post(then, written_count)
