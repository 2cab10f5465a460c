"""Measures the memory of the machine, or of the cgroup that will run out first."""

import contextlib
from collections.abc import Callable

from shoal._core.agent.workers.memory_pressure import MemoryPressure, MemoryShortage, MemoryUser
from shoal._core.protocol.machine import Clock
from shoal._runtime.linux.memory import MemoryGauge, memory_of_processes, oom_kill_count

_LONGEST_PAUSE_S = 0.5
_SHORTEST_PAUSE_S = 0.01
_FORK_SERVER_EXIT_S = 0.05
_FASTEST_GROWTH = 2 * 2**30  # Bytes a second, by one process.


class MemoryMonitor:
    """Measures more often the less memory is left, and reports when the threshold is passed.

    `workers` returns the workers' names by process id. `free_fork_servers` ends those that keep
    preloaded packages for future workers, and returns whether there were any.
    """

    def __init__(
        self,
        clock: Clock,
        pressure: MemoryPressure,
        threshold: float,
        workers: Callable[[], dict[int, str]],
        free_fork_servers: Callable[[], bool],
        is_busy: Callable[[], bool],
    ) -> None:
        self._clock = clock
        self._pressure = pressure
        self._threshold = threshold
        self._workers = workers
        self._free_fork_servers = free_fork_servers
        self._is_busy = is_busy
        self._gauge = MemoryGauge()
        self._last_used = 0
        self._kills_seen = self._kills_lately = oom_kill_count()
        self._forget_old_kills()
        clock.after(_SHORTEST_PAUSE_S, self._poll)

    def _forget_old_kills(self) -> None:
        """The kernel counts kills of any program, so only a recent one may explain a worker's."""
        self._kills_seen = max(self._kills_seen, self._kills_lately)
        with contextlib.suppress(OSError):
            self._kills_lately = oom_kill_count()
        self._clock.after(2.0, self._forget_old_kills)

    def explain_kill(self, name: str) -> bytes:
        """An error for a worker that got SIGKILL, if the kernel has just killed for memory."""
        try:
            if oom_kill_count() <= self._kills_seen:
                return b""
            self._kills_seen += 1
            users = _users(self._workers())
            shortage = MemoryShortage(
                self._last_used, self._gauge.read()[1], self._threshold, users
            )
        except OSError:
            return b""
        return self._pressure.blame_memory(name, shortage)

    def _poll(self) -> None:
        try:
            pause_s = self._measure()
        except OSError:  # Out of descriptors. Half a reading could get a worker killed.
            pause_s = _LONGEST_PAUSE_S
        self._clock.after(pause_s, self._poll)

    def _measure(self) -> float:
        """Returns how long to wait before measuring again."""
        used, limit = self._gauge.read()
        headroom = limit * self._threshold - used
        if headroom > 0:
            self._pressure.relax()
        elif self._free_fork_servers():
            return _FORK_SERVER_EXIT_S
        elif (workers := self._workers()) and self._pressure.is_ready:
            self._pressure.relieve(MemoryShortage(used, limit, self._threshold, _users(workers)))
        # Measure again before the rest can have been used up.
        is_growing = used > self._last_used + 2**20
        if is_growing:
            shortest_s = _SHORTEST_PAUSE_S
        elif self._is_busy():
            shortest_s = 3 * _SHORTEST_PAUSE_S
        else:
            shortest_s = 10 * _SHORTEST_PAUSE_S
        self._last_used = used
        return min(_LONGEST_PAUSE_S, max(shortest_s, headroom / _FASTEST_GROWTH))


def _users(workers: dict[int, str]) -> list[MemoryUser]:
    """Every process's own memory. What a worker has started counts as the worker's."""
    users: dict[int, MemoryUser] = {}
    for process in memory_of_processes():
        pid = process.process_group if process.process_group in workers else process.pid
        size = process.private_bytes + (users[pid].size if pid in users else 0)
        users[pid] = MemoryUser(size, pid, workers.get(pid, ""), process.command)
    return list(users.values())
