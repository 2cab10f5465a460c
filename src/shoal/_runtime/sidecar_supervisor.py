"""Starts the process that serves the dashboard, Ray's job API and the metrics again if it ends.

This runs in the process's parent: a head's agent, or the program that called `init`. The parent
holds the listening sockets, so during a restart callers wait and are not refused.
"""

import logging
import threading

from shoal._core.protocol.machine import Clock
from shoal._runtime.net.node_folder import Site
from shoal._runtime.sidecar import Sidecar

_log = logging.getLogger("shoal")
_CHECK_S = 0.5
_LONGEST_PAUSE_S = 30.0


class SidecarSupervisor:
    """Restarts the process whenever it ends: more slowly if it keeps ending."""

    def __init__(self, sidecar: Sidecar, site: Site, clock: Clock, lasts_as_the_node: bool) -> None:
        self._sidecar = sidecar
        self._site = site
        self._clock = clock
        self._lasts_as_the_node = lasts_as_the_node
        self._pause_s = 0.0
        self._started_at = 0.0
        self._lock = threading.Lock()  # In a program, the timers run on another thread.
        self._is_closed = False

    def start(self) -> None:
        """Starts the process, and watches it. If it cannot start, that is tried again later."""
        with self._lock:
            if self._is_closed:
                return
            try:
                self._sidecar.start(self._site, self._lasts_as_the_node)
            except (OSError, ValueError) as error:  # Out of processes, or a damaged token file.
                _log.warning("The dashboard's process cannot start: %s", error)
        self.watch()

    def watch(self) -> None:
        """For a process that has just been started."""
        self._started_at = self._clock.now()
        self._clock.after(_CHECK_S, self._check)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        self._sidecar.stop()

    def _check(self) -> None:
        if self._sidecar.is_running():
            self._clock.after(_CHECK_S, self._check)
            return
        if self._is_closed:
            return
        if self._clock.now() > self._started_at + _LONGEST_PAUSE_S:
            self._pause_s = 0.0
        _log.warning("The dashboard's process has ended. It starts again in %g s.", self._pause_s)
        self._clock.after(self._pause_s, self.start)
        self._pause_s = min(2 * self._pause_s + _CHECK_S, _LONGEST_PAUSE_S)
