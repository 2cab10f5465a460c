"""Hands out blocks of the arena, lowest address first, so that the same pages are used again."""

import bisect
import mmap


class Allocator:
    """A first-fit allocator. Blocks are whole pages, since the system takes back nothing less."""

    def __init__(self, capacity: int) -> None:
        self._page = mmap.PAGESIZE
        self.capacity = capacity // self._page * self._page
        self.used = 0
        self.holes: list[tuple[int, int]] = [(0, self.capacity)]  # Start and end, in order.

    def allocate(self, size: int) -> int | None:
        """The block's offset, or None if no hole is large enough."""
        size = self.whole_pages(size)
        for index, (start, end) in enumerate(self.holes):
            if end - start >= size:
                if end - start > size:
                    self.holes[index] = (start + size, end)
                else:
                    del self.holes[index]
                self.used += size
                return start
        return None

    def release(self, start: int, size: int) -> None:
        """Makes the block a hole again, and joins it with the holes beside it."""
        end = start + self.whole_pages(size)
        self.used -= end - start
        holes = self.holes
        first = last = bisect.bisect(holes, (start, end))
        if first > 0 and holes[first - 1][1] == start:
            first -= 1
            start = holes[first][0]
        if last < len(holes) and holes[last][0] == end:
            end = holes[last][1]
            last += 1
        holes[first:last] = [(start, end)]

    def check(self) -> None:
        edges = [edge for hole in self.holes for edge in hole]
        assert edges == sorted(set(edges)) or not self.capacity, "holes overlap or touch"
        assert self.used + sum(end - start for start, end in self.holes) == self.capacity

    def whole_pages(self, size: int) -> int:
        return size + -size % self._page
