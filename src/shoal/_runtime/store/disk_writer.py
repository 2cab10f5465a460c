"""Copies evicted blobs from the arena to files, in threads, so that the agent goes on serving."""

import contextlib
import queue
import threading
from collections.abc import Callable
from functools import partial

from shoal._core.protocol.messages import Block
from shoal._core.store.storage import WhenWritten
from shoal._runtime.net.loop import EventLoop
from shoal._runtime.store.arena import Arena
from shoal.exceptions import OutOfDiskError

_CHUNK_BYTES = 2**25  # `close` waits for one at most.
_MOST_THREADS = 4


class DiskWriter:
    """Its threads start with its first files."""

    def __init__(self, loop: EventLoop, arena: Arena) -> None:
        self._loop = loop
        self._arena = arena
        self._work: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._is_closed = False

    def write_file(self, source: Block, size: int, file: Block, then: WhenWritten) -> None:
        if len(self._threads) < _MOST_THREADS:
            thread = threading.Thread(target=self._serve, name="shoal-evict", daemon=True)
            with contextlib.suppress(RuntimeError):  # The system allows no more threads.
                thread.start()
                self._threads.append(thread)
        if self._threads:
            self._work.put(partial(self._write, source, size, file, then))
        else:
            self._loop.post(then, False)

    def close(self) -> None:
        """No file is made after this."""
        self._is_closed = True
        for _ in self._threads:
            self._work.put(None)
        for thread in self._threads:
            thread.join()

    def _serve(self) -> None:
        while (write := self._work.get()) is not None:
            write()

    def _write(self, source: Block, size: int, file: Block, then: WhenWritten) -> None:
        try:
            data = self._arena.read(source, size, None).data
            for start in range(0, size, _CHUNK_BYTES):
                if self._is_closed:
                    return
                self._arena.write(file, size, [(start, data[start:][:_CHUNK_BYTES])])
        except (OSError, OutOfDiskError, MemoryError):
            self._loop.post(then, False)
        else:
            self._loop.post(then, True)
