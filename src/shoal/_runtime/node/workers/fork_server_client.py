"""The agent's side of a fork server, the process from which workers are forked."""

import contextlib
import os
import socket
import sys
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from shoal._core.protocol.machine import Debounce
from shoal._runtime.limits import RETRY_S
from shoal._runtime.net.loop import WRITE, EventLoop
from shoal._runtime.node.accelerators import DEVICE_VARIABLES
from shoal._runtime.node.config import MAX_SETUP_BYTES, ForkServerEvent
from shoal._runtime.node.launch import Daemon, code_command, own_import_folders, spawn_daemon_with
from shoal._runtime.node.runtime_envs.environment import Environment

# These are read once, when an interpreter starts, so setting them after a fork has no effect.
_STARTUP_VARIABLES = ("LD_", "PYTHON", "MALLOC_", "GLIBC_", "LC_", "LANG", "TZ")

_decode_event = msgspec.msgpack.Decoder(ForkServerEvent).decode


class Interpreter(NamedTuple):
    """How a Python process was started. Workers that agree on this can share a fork server."""

    command: tuple[str, ...] = ()  # Empty for the node's own.
    variables: tuple[tuple[str, str], ...] = ()
    shoal_folder: str = ""  # As in `Environment`.

    @classmethod
    def for_environment(cls, environment: Environment) -> "Interpreter":
        given = sorted(environment.variables.items())
        if environment.shoal_folder:  # Its command may be any program, which reads any variable.
            # A worker must see the node's devices before it gets an environment's.
            variables = [(name, value) for name, value in given if name not in DEVICE_VARIABLES]
        else:
            variables = [
                (name, value)
                for name, value in given
                if name.startswith(_STARTUP_VARIABLES) and os.environ.get(name) != value
            ]
        return cls(environment.command, tuple(variables), environment.shoal_folder)

    def variables_after_fork(self, environment: Environment) -> dict[str, str]:
        """A command such as `uv run` may have changed those that it got, and that is to stand."""
        passed = dict(self.variables) if self.shoal_folder else {}
        return {name: value for name, value in environment.variables.items() if name not in passed}

    def start_fork_server(self) -> Daemon:
        command = self.command or code_command(sys.executable)
        folders = [self.shoal_folder] if self.shoal_folder else own_import_folders()
        return spawn_daemon_with("fork-server", command, dict(self.variables), folders)


class ForkServerClient:
    """The channel to one fork server. Sending never blocks the agent.

    `on_event` is called with each message from the server, and with None when it has ended.
    """

    def __init__(
        self,
        loop: EventLoop,
        process: Daemon,
        on_event: Callable[["ForkServerClient", ForkServerEvent | None], None],
    ) -> None:
        self._pid = process.pid  # 0 if another server has forked it.
        self.workers: set[str] = set()  # Asked for, and not yet ended.
        self._loop = loop
        self._channel = process.channel
        self._on_event = on_event
        self._backlog: deque[tuple[bytes, list[int]]] = deque()
        self._flush_later = Debounce(loop.clock, self._flush, RETRY_S)
        self._channel.setblocking(False)
        loop.watch(self._channel.fileno(), self._on_ready)

    def send(self, message: msgspec.Struct, fds: list[int] | None = None) -> None:
        """Closes the descriptors once they have been sent."""
        self._backlog.append((msgspec.msgpack.encode(message), fds or []))
        self._flush()

    def close(self) -> None:
        """The server ends its workers and itself. If it is the agent's child, this waits."""
        self._loop.unwatch(self._channel.fileno())
        self._channel.close()
        while self._backlog:
            close_all(self._backlog.pop()[1])
        if self._pid:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self._pid, 0)

    def _flush(self) -> None:
        is_blocked = False
        while self._backlog:
            data, fds = self._backlog[0]
            try:
                socket.send_fds(self._channel, [data], fds)
            except BlockingIOError:
                is_blocked = True
                break
            except ConnectionError:  # The server has ended, as the next read will show.
                pass
            except OSError:  # The kernel limits how many descriptors may be in transit.
                self._flush_later()
                break
            close_all(self._backlog.popleft()[1])
        if self._channel.fileno() >= 0:
            self._loop.want_writable(self._channel.fileno(), is_blocked)

    def _on_ready(self, mask: int) -> None:
        if mask & WRITE:
            self._flush()
        try:
            data = self._channel.recv(MAX_SETUP_BYTES)
        except BlockingIOError:
            return
        except ConnectionError:
            data = b""
        self._on_event(self, _decode_event(data) if data else None)


def close_all(fds: list[int]) -> None:
    for fd in fds:
        os.close(fd)
