"""Reads the memory of a node's processes within a limit of time.

The kernel takes milliseconds to go through the pages of one process. On a node with hundreds, each
measurement therefore reads those whose size has changed, and then a few of the others.
"""

import time
from typing import NamedTuple

from shoal._runtime.linux.counters import ProcessStat
from shoal._runtime.linux.process_memory import memory_shares

_LONGEST_READING_S = 0.8
_LONGEST_REREADING_S = 0.05  # A share of a page also changes when its other users come or go.
_NOTICEABLE_CHANGE = 0.01


class _Reading(NamedTuple):
    stat: ProcessStat
    shares: tuple[int, int] | None

    def holds_for(self, stat: ProcessStat) -> bool:
        change = abs(stat.resident_pages - self.stat.resident_pages)
        is_same_process = stat.start_time == self.stat.start_time
        return is_same_process and change <= _NOTICEABLE_CHANGE * stat.resident_pages


class ProcessMemoryReader:
    """Remembers what it has read."""

    def __init__(self) -> None:
        self._readings: dict[int, _Reading] = {}  # By process id, the oldest first.

    def read(self, stats: dict[int, ProcessStat]) -> dict[int, tuple[int, int] | None]:
        """The `memory_shares` of these processes. If time runs out, the smallest are left out."""
        began = time.monotonic()
        self._readings = {
            pid: reading
            for pid, reading in self._readings.items()
            if pid in stats and reading.holds_for(stats[pid])
        }
        unchanged = list(self._readings)
        changed = sorted(stats.keys() - unchanged, key=lambda pid: -stats[pid].resident_pages)
        self._read_until(began + _LONGEST_READING_S, changed, stats)
        self._read_until(time.monotonic() + _LONGEST_REREADING_S, unchanged, stats)
        return {pid: reading.shares for pid, reading in self._readings.items()}

    def _read_until(self, deadline: float, pids: list[int], stats: dict[int, ProcessStat]) -> None:
        for pid in pids:
            if time.monotonic() >= deadline:
                return
            self._readings.pop(pid, None)
            self._readings[pid] = _Reading(stats[pid], memory_shares(pid))
