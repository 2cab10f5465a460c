"""The arena's free space, and when its pages go back to the system.

A page that has been written before is many times faster to write again. So free pages are kept
while the store is busy, and given back only after it has been quiet for a while. A block that a
process has locked (see `shoal._runtime.store.views`) is not free until the lock has gone.
"""

from collections.abc import Callable

from shoal._core.protocol.machine import Clock
from shoal._core.protocol.messages import Block, StoreUsage
from shoal._core.store.allocator import Allocator
from shoal._core.store.blob import Blob
from shoal._core.store.storage import Storage

_QUIET_BEFORE_TRIM_S = 10.0
LOCK_CHECK_S = 0.5


class Space:
    """Makes blocks, in the arena or in files. `changed` is called after each change."""

    def __init__(
        self, clock: Clock, storage: Storage, capacity: int, changed: Callable[[], None]
    ) -> None:
        self.allocator = Allocator(capacity)
        self.locked: list[Blob] = []  # Freed, but still viewed by a process without a pin.
        # Of all the blobs that have been written to files so far.
        self._overflowed_bytes = 0
        self._overflowed_count = 0
        self._overflow_writing_s = 0.0
        self._writing_since: dict[str, float] = {}  # By path, for files that are being written.
        self._clock = clock
        self._storage = storage
        self._changed = changed
        self._written_end = 0  # No page beyond this has been written since the last trim.
        self._last_change = 0.0
        self._will_trim = False
        self._will_check_locks = False

    def allocate_in_arena(self, size: int) -> Block | None:
        offset = self.allocator.allocate(size)
        if offset is None and self.locked:
            self._release_unlocked()
            offset = self.allocator.allocate(size)
        if offset is None:
            return None
        self._note_change()
        block = Block(offset, fresh=offset + size > self._written_end)
        self._written_end = max(self._written_end, offset + size)
        return block

    def allocate_file(self, key: bytes) -> Block:
        path = self._storage.overflow_path(key)
        self._writing_since[path] = self._clock.now()
        self._note_change()
        return Block(0, path)

    def note_written(self, block: Block, size: int) -> None:
        if (began := self._writing_since.pop(block.path, None)) is not None:
            self._overflowed_bytes += size
            self._overflowed_count += 1
            self._overflow_writing_s += self._clock.now() - began

    def usage(self, blob_count: int) -> StoreUsage:
        return StoreUsage(
            capacity=self.allocator.capacity,
            used=self.allocator.used,
            blob_count=blob_count,
            overflowed_bytes=self._overflowed_bytes,
            overflowed_count=self._overflowed_count,
            overflow_writing_s=self._overflow_writing_s,
        )

    def is_locked(self, blob: Blob) -> bool:
        return not blob.block.path and self._storage.is_locked(blob.block.offset, blob.size)

    def release(self, blob: Blob) -> None:
        """Gives back the block of a blob that is freed and unpinned, once it is not locked."""
        if not self.is_locked(blob):
            self.release_block(blob.block, blob.size)
            return
        self.locked.append(blob)
        if not self._will_check_locks:
            self._will_check_locks = True
            self._clock.after(LOCK_CHECK_S, self._check_locks)

    def release_block(self, block: Block, size: int) -> None:
        if block.path:
            self._writing_since.pop(block.path, None)
            self._storage.remove_file(block.path)
        else:
            self.allocator.release(block.offset, size)
        self._note_change()
        if not self._will_trim:
            self._will_trim = True
            self._clock.after(_QUIET_BEFORE_TRIM_S, self._trim_when_quiet)

    def give_back_free_pages(self) -> None:
        self._written_end = 0
        for start, end in self.allocator.holes:
            self._storage.discard_pages(start, end)

    def _note_change(self) -> None:
        self._last_change = self._clock.now()
        self._changed()

    def _check_locks(self) -> None:
        self._will_check_locks = False
        self._release_unlocked()

    def _release_unlocked(self) -> None:
        locked, self.locked = self.locked, []
        for blob in locked:
            self.release(blob)

    def _trim_when_quiet(self) -> None:
        remaining_s = self._last_change + _QUIET_BEFORE_TRIM_S - self._clock.now()
        if remaining_s > 0:
            self._clock.after(remaining_s, self._trim_when_quiet)
        else:
            self._will_trim = False
            self.give_back_free_pages()
