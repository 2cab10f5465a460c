"""The head agent's side of the autoscaler's process."""

import contextlib
import logging
import os
import select
import socket
import sys
import time

import msgspec

from shoal._runtime.net.loop import EventLoop
from shoal._runtime.net.node_folder import Site
from shoal._runtime.node.config import CLUSTER_FILE, NODE_VARIABLES, NodeConfig
from shoal._runtime.node.launch import spawn_daemon

_log = logging.getLogger("shoal")
_RESTART_PAUSE_S = 1.0
_SHUTDOWN_TIMEOUT_S = 20.0
_NOT_INHERITED = dict.fromkeys(NODE_VARIABLES, "")  # They describe the head, not its workers.


class AutoscalerSetup(msgspec.Struct):
    """The one message to the autoscaler's process."""

    site: Site
    state_dir: str
    started_by: str


class AutoscalerSupervisor:
    """Starts the autoscaler, and starts it again whenever it ends."""

    def __init__(self, config: NodeConfig, site: Site, loop: EventLoop) -> None:
        os.symlink(config.cluster_file, os.path.join(site.folder, CLUSTER_FILE))
        self._setup = msgspec.msgpack.encode(
            AutoscalerSetup(site, config.state_dir, config.started_by)
        )
        self._loop = loop
        self._is_closing = False
        self._spawn()

    def begin_closing(self) -> None:
        """Tells the autoscaler to end, without waiting for that."""
        if not self._is_closing and self._process.channel.fileno() >= 0:
            self._loop.unwatch(self._process.channel.fileno())
            self._process.channel.shutdown(socket.SHUT_WR)
        self._is_closing = True

    def close(self) -> None:
        """Gives the autoscaler time to terminate the workers."""
        self.begin_closing()
        if self._process.channel.fileno() >= 0:
            select.select([self._process.channel], [], [], _SHUTDOWN_TIMEOUT_S)
            self._process.kill()

    def _spawn(self) -> None:
        self._started_at = time.monotonic()
        self._process = spawn_daemon("autoscaler", sys.executable, _NOT_INHERITED)
        with contextlib.suppress(ConnectionError):
            self._process.channel.send(self._setup)
        self._loop.watch(self._process.channel.fileno(), self._on_ended)

    def _on_ended(self, _: int) -> None:
        self._loop.unwatch(self._process.channel.fileno())
        self._process.kill()
        self._loop.clock.after(
            self._started_at + _RESTART_PAUSE_S - time.monotonic(), self._restart
        )

    def _restart(self) -> None:
        if self._is_closing:
            return
        try:
            self._spawn()
        except OSError as error:  # Out of descriptors or processes.
            _log.warning("The autoscaler cannot start: %s", error)
            self._loop.clock.after(_RESTART_PAUSE_S, self._restart)
