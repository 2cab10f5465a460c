"""Makes room in a full arena, at the expense of the blobs that have gone unread for longest.

Such a blob is dropped if it is a copy, and otherwise moved to a file, from which it is read from
then on. It stays readable in the arena while the file is written. If it is read or freed meanwhile,
the file is thrown away, so a move holds no pin and delays no reader. A new blob for which no room
can be made is written straight to a file.
"""

from collections import OrderedDict, deque
from collections.abc import Callable
from functools import partial

from shoal._core.store.blob import Blob
from shoal._core.store.space import Space
from shoal._core.store.storage import Move, Storage

_EVICTIONS_PER_BLOB = 3  # The room may be taken by others, or its blobs may be read again.


class _Unplaced:
    """A blob that waits for a block."""

    def __init__(self, blob: Blob, then: Callable[[], None]) -> None:
        self.blob = blob
        self.then = then
        self.evictions_left = _EVICTIONS_PER_BLOB


class Evictor:
    """Finds a block for each blob that did not fit at once. `drop_copy` frees a blob."""

    def __init__(self, space: Space, storage: Storage, drop_copy: Callable[[Blob], None]) -> None:
        self._space = space
        self._storage = storage
        self._drop_copy = drop_copy
        # In the arena and not pinned. The one that has been so for longest comes first.
        self._idle: OrderedDict[Blob, None] = OrderedDict()
        self._unplaced: deque[_Unplaced] = deque()
        self._moving: set[Blob] = set()  # Being written to files, and not touched since that began.
        self._is_writing = False

    def note_idle(self, blob: Blob) -> None:
        if not blob.block.path:
            self._idle[blob] = None

    def forget(self, blob: Blob) -> None:
        """For a blob that has been pinned or freed."""
        self._idle.pop(blob, None)
        self._moving.discard(blob)

    def enqueue(self, blob: Blob, then: Callable[[], None]) -> None:
        """Has `place_waiting` give the blob a block, and then call back."""
        self._unplaced.append(_Unplaced(blob, then))

    def place_waiting(self) -> None:
        while self._unplaced and not self._is_writing:
            first = self._unplaced[0]
            block = self._space.allocate_in_arena(first.blob.size)
            if block is None and first.evictions_left:
                first.evictions_left -= 1
                if victims := self._choose_victims(first.blob.size):
                    self._evict(victims)
                    continue
            self._unplaced.popleft()
            first.blob.block = block or self._space.allocate_file(first.blob.key)
            first.then()

    def check(self) -> None:
        assert self._is_writing or not (self._unplaced or self._moving)
        assert not any(blob.pin_count or blob.block.path for blob in (*self._idle, *self._moving))

    def _choose_victims(self, size: int) -> list[Blob]:
        """Enough for a block of this size, and then for the others that wait. Or else none."""
        victims = dict.fromkeys(self._coldest_neighbours(size))
        if victims:
            shortfall = sum(each.blob.size for each in self._unplaced)
            shortfall -= max(size, sum(blob.size for blob in victims))
            for blob in self._idle:
                if shortfall <= 0:
                    break
                if blob not in victims and not self._space.is_locked(blob):
                    victims[blob] = None
                    shortfall -= blob.size
        return list(victims)

    def _coldest_neighbours(self, size: int) -> list[Blob]:
        """The first blobs, going from the coldest, that would leave one hole of this size."""
        allocator = self._space.allocator
        if size > allocator.capacity:
            return []
        end_by_start = dict(allocator.holes)
        start_by_end = {end: start for start, end in allocator.holes}
        candidates = []
        for blob in self._idle:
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

    def _evict(self, victims: list[Blob]) -> None:
        moves = {}
        for blob in victims:
            if blob.original is not None:
                self._drop_copy(blob)
            else:
                del self._idle[blob]
                file = self._space.allocate_file(blob.key)
                moves[blob] = Move(blob.block.offset, blob.size, file)
        if moves:
            self._is_writing = True
            self._moving = set(moves)
            self._storage.write_files(list(moves.values()), partial(self._on_written, moves))

    def _on_written(self, moves: dict[Blob, Move], written_count: int) -> None:
        for number, (blob, move) in enumerate(moves.items()):
            if blob in self._moving and number < written_count and not self._space.is_locked(blob):
                self._space.note_written(move.file, blob.size)
                self._space.release_block(blob.block, blob.size)
                blob.block = move.file
            else:
                self._space.release_block(move.file, blob.size)
                if blob in self._moving:
                    self.note_idle(blob)
        if written_count < len(moves):  # If the disk is full, the writers will find that out.
            for unplaced in self._unplaced:
                unplaced.evictions_left = 0
        self._moving = set()
        self._is_writing = False
        self.place_waiting()
