"""The head agent's side of the control service's process.

The agent holds the listening sockets, so while the service restarts, callers wait and are not
refused. A refusal therefore means that the whole head has gone.
"""

import contextlib
import logging
import socket
import sys
import time
from collections import deque
from collections.abc import Callable

import msgspec

from shoal._core.control.settings import ControlSettings
from shoal._runtime.limits import describe_limit, shortage_in
from shoal._runtime.net.loop import EventLoop
from shoal._runtime.net.node_folder import Site
from shoal._runtime.node.config import MAX_SETUP_BYTES
from shoal._runtime.node.launch import spawn_daemon

_log = logging.getLogger("shoal")
_MAX_RESTARTS = 20  # In a minute. More means that it cannot run at all.
_SHORTAGE_PAUSE_S = 1.0


class ControlSetup(msgspec.Struct):
    """The one message to the service's process. The listening sockets come with it."""

    site: Site
    settings: ControlSettings
    database: str


class ControlStartResult(msgspec.Struct):
    """The cluster's id if the service is serving, and otherwise why it is not."""

    cluster_id: str | None = None
    problem: str = "The control service did not start."


class ControlSupervisor:
    """Starts the control service, and starts it again whenever it ends.

    `give_up` is called if it keeps ending.
    """

    def __init__(
        self,
        setup: ControlSetup,
        listeners: list[socket.socket],
        loop: EventLoop,
        give_up: Callable[[], None],
    ) -> None:
        self._setup = msgspec.msgpack.encode(setup)
        self._listeners = listeners
        self._loop = loop
        self._give_up = give_up
        self._start_times: deque[float] = deque(maxlen=_MAX_RESTARTS)
        self._spawn()

    def wait_until_serving(self) -> str:
        """Returns the cluster's id. From then on the service is restarted when it ends."""
        result = self._read_result() or ControlStartResult()
        if result.cluster_id is None:
            raise ValueError(result.problem)
        self._loop.watch(self._process.channel.fileno(), self._on_readable)
        return result.cluster_id

    def close(self) -> None:
        for listener in self._listeners:
            listener.close()
        if self._process.channel.fileno() >= 0:
            self._process.kill()

    def _spawn(self) -> None:
        self._process = spawn_daemon("control", sys.executable, {})
        self._start_times.append(time.monotonic())
        self._process.channel.setblocking(True)
        with contextlib.suppress(ConnectionError):
            fds = [listener.fileno() for listener in self._listeners]
            socket.send_fds(self._process.channel, [self._setup], fds)

    def _read_result(self) -> ControlStartResult | None:
        """None if the process has ended."""
        try:
            data = self._process.channel.recv(MAX_SETUP_BYTES)
        except ConnectionError:
            return None
        return msgspec.msgpack.decode(data, type=ControlStartResult) if data else None

    def _on_readable(self, _: int) -> None:
        if (result := self._read_result()) is not None:
            if result.cluster_id is None:
                _log.error("%s", result.problem)
            return
        self._loop.unwatch(self._process.channel.fileno())
        self._process.kill()
        starts = self._start_times
        if len(starts) == _MAX_RESTARTS and time.monotonic() - starts[0] < 60:
            _log.error("The control service keeps ending, so the head stops.")
            self._give_up()
        self._restart()

    def _restart(self) -> None:
        try:
            self._spawn()
        except OSError as error:
            if not (code := shortage_in(error)):
                raise
            limit = describe_limit(code)
            _log.warning("The control service cannot start: the head has reached %s.", limit)
            self._loop.clock.after(_SHORTAGE_PAUSE_S, self._restart)
        else:
            self._loop.watch(self._process.channel.fileno(), self._on_readable)
