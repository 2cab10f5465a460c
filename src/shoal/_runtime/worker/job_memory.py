"""Holds a job's command, with all that it starts, to the memory that it asked for.

Where a cgroup was delegated to the node, the kernel does that. Elsewhere the supervisor measures
its descendants, more often the nearer they are to the limit.
"""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

from shoal._core.protocol.machine import Clock
from shoal._runtime.linux.delegated_cgroups import MemoryCgroup
from shoal._runtime.linux.process_memory import held_bytes, resident_bytes
from shoal._runtime.linux.processes import descendants
from shoal._support.sizes import format_size

LEAST_LIMIT_BYTES = 8 * 2**20
"""Hardly any program starts in less, so a smaller limit counts as this."""

_SHORTEST_PAUSE_S = 0.05
_LONGEST_PAUSE_S = 1.0
_FASTEST_GROWTH = 4 * 2**30  # Bytes a second.
_PAUSE_PER_MEASURING = 20  # So that measuring takes a twentieth of a CPU at most.


class MemoryLimit:
    """The limit of one run. `kill` must end all its processes at once."""

    def __init__(
        self, asked_bytes: int, delegated: Path | None, clock: Clock, kill: Callable[[], None]
    ) -> None:
        self._asked_bytes = asked_bytes
        self._limit_bytes = max(asked_bytes, LEAST_LIMIT_BYTES)
        self._clock = clock
        self._kill = kill
        self._suspects: dict[int, int] = {}  # The last measurement, if it was over the limit.
        self._exceeded_with = 0
        self._is_closed = False
        self._cgroup: MemoryCgroup | None = None
        if delegated is not None:
            with contextlib.suppress(OSError):  # Then it is watched instead.
                self._cgroup = MemoryCgroup(delegated, self._limit_bytes)
        if self._cgroup is None:
            clock.after(_SHORTEST_PAUSE_S, self._watch)

    @property
    def before_exec(self) -> Callable[[], None] | None:
        """What the command's process must call before it becomes the command."""
        return None if self._cgroup is None else self._cgroup.enter

    def close(self) -> str:
        """Returns a sentence on why the command was killed, or nothing if it kept to its limit."""
        self._is_closed = True
        asked = f"the {format_size(self._asked_bytes)} that it asked for"
        if self._cgroup is not None:
            was_exceeded = self._cgroup.was_exceeded()
            self._cgroup.remove()
            if was_exceeded:
                return f"It ran out of memory, and was killed: it needed more than {asked}."
        if self._exceeded_with:
            used = format_size(self._exceeded_with)
            return f"It ran out of memory, and was killed: it held {used}, more than {asked}."
        return ""

    def _watch(self) -> None:
        if self._is_closed:
            return
        began = time.thread_time()
        sizes = resident_bytes(descendants())
        if sum(sizes.values()) > self._limit_bytes:
            sizes = {pid: held_bytes(pid) for pid in sizes}
        # A fork or an exit during one measurement can make shared pages count twice.
        certain = sum(min(size, self._suspects.get(pid, 0)) for pid, size in sizes.items())
        total = sum(sizes.values())
        if certain > self._limit_bytes:
            self._exceeded_with = total
            self._kill()
            return
        if total > self._limit_bytes and not self._suspects:
            pause_s = 0.0
        else:
            until_full_s = min((self._limit_bytes - total) / _FASTEST_GROWTH, _LONGEST_PAUSE_S)
            pause_s = max(until_full_s, _PAUSE_PER_MEASURING * (time.thread_time() - began))
        self._suspects = sizes if total > self._limit_bytes else {}
        self._clock.after(max(pause_s, _SHORTEST_PAUSE_S), self._watch)
