"""Backs new parts of the arena with huge pages, for as long as those are quick to get.

One huge page is several times cheaper to allocate, map, read and free than its 512 small ones. But
the kernel may have to compact memory to find one, and in a virtual machine the host may have to
supply it. So each attempt is timed, and after a slow one the next ranges get small pages.
"""

import time

from shoal._runtime.linux.mappings import HUGE_PAGE_BYTES, SharedMapping

_SLOW_S = 0.0015  # About what the small pages would cost.
_FEWEST_SKIPS = 32
_MOST_SKIPS = 512


class HugePages:
    """One process's attempts. Threads may share it, since a lost count does no harm."""

    def __init__(self, mapping: SharedMapping) -> None:
        self.are_in_use = False  # Whether the last attempt went well.
        self._mapping = mapping
        self._skips_left = 0
        self._skips = _FEWEST_SKIPS  # After the next slow attempt.

    def allocate(self, offset: int, size: int) -> None:
        """Gets each huge page that begins in a block which is about to be written."""
        end = min(offset + size, len(self._mapping.memory) - HUGE_PAGE_BYTES + 1)
        for start in range(offset + -offset % HUGE_PAGE_BYTES, end, HUGE_PAGE_BYTES):
            if self._skips_left > 0:
                self._skips_left -= 1
                continue
            began = time.thread_time()
            self._mapping.prefault_pages(start, 1)  # The kernel leaves a range with no page alone.
            has_worked = self._mapping.make_huge_page(start)
            self.are_in_use = has_worked and time.thread_time() - began < _SLOW_S
            if self.are_in_use:
                self._skips = max(self._skips - 1, _FEWEST_SKIPS)
            else:
                self._skips_left = self._skips
                self._skips = min(self._skips * 4, _MOST_SKIPS)
