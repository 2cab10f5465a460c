"""The head agent's side of the process that serves the dashboard, Ray's job API and the metrics.

The agent holds the listening sockets, so while that process restarts, callers wait and are not
refused.
"""

import logging
import socket

from shoal._runtime.net.loop import EventLoop
from shoal._runtime.net.node_folder import Site
from shoal._runtime.node.config import SidecarPorts
from shoal._runtime.sidecar import Sidecar

_log = logging.getLogger("shoal")
_CHECK_S = 0.5
_LONGEST_PAUSE_S = 30.0


class SidecarSupervisor:
    """Starts the process, and starts it again whenever it ends: more slowly if it keeps ending."""

    def __init__(
        self, ports: SidecarPorts, listeners: list[socket.socket], site: Site, loop: EventLoop
    ) -> None:
        self._sidecar = Sidecar.taking_over(ports, listeners)
        self._site = site
        self._clock = loop.clock
        self._pause_s = 0.0
        self._start()

    def close(self) -> None:
        self._sidecar.stop()

    def _start(self) -> None:
        self._started_at = self._clock.now()
        try:
            self._sidecar.start(self._site, lasts_as_the_node=True)
        except (OSError, ValueError) as error:  # Out of processes, or a damaged token file.
            _log.warning("The dashboard's process cannot start: %s", error)
        self._clock.after(_CHECK_S, self._check)

    def _check(self) -> None:
        if self._sidecar.is_running():
            self._clock.after(_CHECK_S, self._check)
            return
        if self._clock.now() > self._started_at + _LONGEST_PAUSE_S:
            self._pause_s = 0.0
        _log.warning("The dashboard's process has ended. It starts again in %g s.", self._pause_s)
        self._clock.after(self._pause_s, self._start)
        self._pause_s = min(2 * self._pause_s + _CHECK_S, _LONGEST_PAUSE_S)
