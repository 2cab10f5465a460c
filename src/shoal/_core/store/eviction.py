"""Makes room in a full arena, at the expense of the blobs that have gone unread for longest.

Such a blob is dropped if it is a copy, and otherwise moved to a file, from which it is read from
then on. It stays readable in the arena while the file is written. If it is read or freed meanwhile,
the file is thrown away, so a move holds no pin and delays no reader. A new blob for which no room
can be made is written straight to a file.

While the arena fills up again and again, room is also made for the next few blobs. Their writer
then works while the disk does, and several files are written at once.
"""

import math
from collections import OrderedDict, deque
from collections.abc import Callable
from functools import partial
from itertools import chain

from shoal._core.protocol.machine import Clock
from shoal._core.protocol.messages import Block
from shoal._core.store.blob import Blob
from shoal._core.store.space import Space
from shoal._core.store.storage import Storage

_EVICTIONS_PER_BLOB = 3  # The room may be taken by others, or its blobs may be read again.
_MOST_WRITES = 64  # No more are begun, except for the first blob that waits.
_STEADY_S = 1.0  # A shortage this soon after a move is taken to be one of many.
_BLOBS_AHEAD = 3
_SHARE_AHEAD = 0.2  # Of the arena, at most.


class _Unplaced:
    """A blob that waits for a block."""

    def __init__(self, blob: Blob, then: Callable[[], None]) -> None:
        self.blob = blob
        self.then = then
        self.evictions_left = _EVICTIONS_PER_BLOB
        self.has_evicted = False


class Evictor:
    """Finds a block for each blob that did not fit at once. `drop_copy` frees a blob."""

    def __init__(
        self, clock: Clock, space: Space, storage: Storage, drop_copy: Callable[[Blob], None]
    ) -> None:
        self._clock = clock
        self._space = space
        self._storage = storage
        self._drop_copy = drop_copy
        # In the arena and not pinned. The one that has been so for longest comes first.
        self._idle: OrderedDict[Blob, None] = OrderedDict()
        self._unplaced: deque[_Unplaced] = deque()
        self._unplaced_bytes = 0
        # Those that are being written to these files, and have not been touched since that began.
        self._moving: dict[Blob, Block] = {}
        self._write_count = 0  # With the writes whose files will be thrown away.
        self._last_move = -math.inf

    def note_idle(self, blob: Blob) -> None:
        if not blob.block.path:
            self._idle[blob] = None

    def forget(self, blob: Blob) -> None:
        """For a blob that has been pinned or freed."""
        self._idle.pop(blob, None)
        self._moving.pop(blob, None)

    def enqueue(self, blob: Blob, then: Callable[[], None]) -> None:
        """Has `place_waiting` give the blob a block, and then call back."""
        self._unplaced.append(_Unplaced(blob, then))
        self._unplaced_bytes += blob.size

    def place_waiting(self) -> None:
        while self._unplaced:
            first = self._unplaced[0]
            block = self._space.allocate_in_arena(first.blob.size)
            if block is None and first.has_evicted and self._write_count:
                return
            if block is None and first.evictions_left and self._make_room(first.blob.size):
                first.evictions_left -= 1
                first.has_evicted = True
                continue
            self._unplaced.popleft()
            self._unplaced_bytes -= first.blob.size
            first.blob.block = block or self._space.allocate_file(first.blob.key)
            first.then()

    def check(self) -> None:
        assert self._write_count >= len(self._moving)
        assert self._write_count or not self._unplaced, "a blob waits for room that nobody makes"
        assert not any(blob.pin_count or blob.block.path for blob in (*self._idle, *self._moving))

    def _make_room(self, size: int) -> bool:
        """Begins to free a block of this size, and room for others. Returns whether it can."""
        victims = dict.fromkeys(self._coldest_neighbours(size))
        if not victims:
            return False
        wanted = self._unplaced_bytes
        if self._write_count or self._clock.now() < self._last_move + _STEADY_S:
            wanted += min(size * _BLOBS_AHEAD, int(self._space.allocator.capacity * _SHARE_AHEAD))
        victims |= dict.fromkeys(self._moving)
        wanted -= max(size, sum(blob.size for blob in victims))
        for blob in self._idle:
            if wanted < min(size, blob.size) or len(victims) >= _MOST_WRITES:
                break
            if blob not in victims and not self._space.is_locked(blob):
                victims[blob] = None
                wanted -= blob.size
        for blob in victims:
            if blob not in self._moving:
                self._evict(blob)
        return True

    def _coldest_neighbours(self, size: int) -> list[Blob]:
        """The first blobs, going from the coldest, that would leave one hole of this size."""
        allocator = self._space.allocator
        if size > allocator.capacity:
            return []
        end_by_start = dict(allocator.holes)
        start_by_end = {end: start for start, end in allocator.holes}
        candidates = []
        for blob in chain(self._moving, self._idle):
            if self._space.is_locked(blob):
                continue
            candidates.append(blob)
            start = blob.block.offset
            end = start + allocator.whole_pages(blob.size)
            start, end = start_by_end.pop(start, start), end_by_start.pop(end, end)
            if end - start >= size:
                return [each for each in candidates if start <= each.block.offset < end]
            end_by_start[start], start_by_end[end] = end, start
        return []

    def _evict(self, blob: Blob) -> None:
        if blob.original is not None:
            self._drop_copy(blob)
            return
        del self._idle[blob]
        file = self._moving[blob] = self._space.allocate_file(blob.key)
        self._write_count += 1
        self._storage.write_file(blob.block, blob.size, file, partial(self._on_written, blob, file))

    def _on_written(self, blob: Blob, file: Block, has_worked: bool) -> None:
        self._write_count -= 1
        is_untouched = self._moving.get(blob) is file
        if is_untouched:
            del self._moving[blob]
        if is_untouched and has_worked and not self._space.is_locked(blob):
            self._space.note_written(file, blob.size)
            self._space.release_block(blob.block, blob.size)
            blob.block = file
            self._last_move = self._clock.now()
        else:
            self._space.release_block(file, blob.size)
            if is_untouched:
                self.note_idle(blob)
        if not has_worked:  # If the disk is full, the writers will find that out.
            for unplaced in self._unplaced:
                unplaced.evictions_left = 0
        self.place_waiting()
