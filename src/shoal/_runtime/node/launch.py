"""Starts a node as a child process, and ends it."""

import contextlib
import os
import pickle
import signal
import socket
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from shoal._core.protocol.messages import EXIT_GRACE_S
from shoal._runtime.limits import naming_limits
from shoal._runtime.linux.portable import spawn_in_new_session
from shoal._runtime.net.node_folder import NodeFile
from shoal._runtime.net.tokens import RAY_TOKEN_VARIABLE, TOKEN_IN_VARIABLE, read_token
from shoal._runtime.node.config import MAX_SETUP_BYTES, NodeConfig, NodeNotStarted, NodeStarted
from shoal._runtime.node.left_files import clear_node_folder
from shoal.exceptions import RaySystemError

_START_TIMEOUT_S = 120.0
_STOP_TIMEOUT_S = EXIT_GRACE_S + 10.0

# The child finds Shoal and its dependencies even where only this process's sys.path has them.
# Imports make no garbage, so collection is off until `main` has done them.
_BOOTSTRAP = (
    "import gc, sys; gc.disable(); sys.path += [p for p in sys.argv[2:] if p not in sys.path];"
    "from shoal._runtime.node.main import main; main(sys.argv[1])"
)


class Daemon(NamedTuple):
    """One of Shoal's own processes, as its parent knows it."""

    channel: socket.socket
    pid: int

    def kill(self) -> None:
        self.channel.close()
        os.kill(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)


def spawn_daemon(role: str, python: str, variables: dict[str, str]) -> Daemon:
    """Starts a process in a session of its own, with a channel to it as its standard input."""
    return spawn_daemon_with(role, code_command(python), variables, own_import_folders())


def code_command(python: str) -> tuple[str, ...]:
    """The command that runs the code which is added to it."""
    return python, "-P", "-c"


def own_import_folders() -> list[str]:
    """Where this process has found Shoal and its dependencies."""
    import cloudpickle  # Only to find its folder. Most callers have imported it already.

    modules = (sys.modules["shoal"], msgspec, cloudpickle)
    return list(dict.fromkeys(os.path.dirname(os.path.dirname(m.__file__ or "")) for m in modules))


@naming_limits("start a process")
def spawn_daemon_with(
    role: str, runner: Sequence[str], variables: dict[str, str], import_folders: list[str]
) -> Daemon:
    """Like `spawn_daemon`, with any command that does what `code_command`'s does."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        theirs.setblocking(True)
        command = [*runner, _BOOTSTRAP, f"shoal-{role}", *import_folders]
        pid = spawn_in_new_session(command, {**os.environ, **variables}, theirs.fileno())
    return Daemon(ours, pid)


class NodeProcess:
    """A node as a child process. Unless `outlives_launcher`, it ends when this process does."""

    node_file: NodeFile

    def __init__(
        self,
        config: NodeConfig,
        variables: dict[str, str] | None = None,
        listeners: Sequence[socket.socket] = (),
    ) -> None:
        """`listeners` are those of `config.sidecar`."""
        variables = dict(variables or {})
        if config.token_file and RAY_TOKEN_VARIABLE in os.environ:
            # Work that prints its environment must not put the token in logs that others may view.
            variables[RAY_TOKEN_VARIABLE] = ""
        if config.token_file == TOKEN_IN_VARIABLE:
            config = msgspec.structs.replace(config, token=read_token(TOKEN_IN_VARIABLE))
        setup = msgspec.msgpack.encode(config)
        if len(setup) > MAX_SETUP_BYTES:
            raise ValueError(
                f"A node's resources and labels may take {MAX_SETUP_BYTES} bytes at most"
            )
        self._channel, self.pid = spawn_daemon("node", sys.executable, variables)
        self._status: int | None = None
        self._folder = ""
        socket.send_fds(self._channel, [setup], [listener.fileno() for listener in listeners])
        _launched.add(self)

    def wait_until_started(self) -> NodeFile:
        try:
            self._channel.settimeout(_START_TIMEOUT_S)
            data = b""
            with contextlib.suppress(ConnectionError, TimeoutError):
                data = self._channel.recv(MAX_SETUP_BYTES)
            if not data:
                raise RaySystemError("The node did not start. It may have printed why, above.")
            reply = msgspec.msgpack.decode(data, type=NodeStarted | NodeNotStarted)
            if isinstance(reply, NodeNotStarted):
                raise pickle.loads(reply.error)
        except BaseException:
            self.stop()
            raise
        self.node_file = reply.node_file
        self._folder = self.node_file.site.folder
        return self.node_file

    def is_running(self) -> bool:
        if self._status is None:
            try:
                pid, status = os.waitpid(self.pid, os.WNOHANG)
            except ChildProcessError:  # The program reaps all children itself.
                pid, status = self.pid, 0
            if pid:
                self._status = status
        return self._status is None

    def wait(self) -> int:
        """Returns the node's exit status once it has ended."""
        if self._status is None:
            self._status = os.waitpid(self.pid, 0)[1]
        return os.waitstatus_to_exitcode(self._status)

    def detach(self) -> None:
        """Closes the channel, which stops a node that was not started to outlive this process."""
        _launched.discard(self)
        self._channel.close()

    def ask_to_stop(self, gracefully: bool = True) -> None:
        if self.is_running():
            os.kill(self.pid, signal.SIGINT if gracefully else signal.SIGKILL)
        self.detach()

    def stop(self, gracefully: bool = True) -> None:
        self.ask_to_stop(gracefully)
        deadline = time.monotonic() + _STOP_TIMEOUT_S
        while self.is_running():
            if time.monotonic() > deadline:
                self.ask_to_stop(gracefully=False)
            time.sleep(0.001)
        if self._status and self._folder:
            clear_node_folder(self._folder)


_launched: set[NodeProcess] = set()


def _detach_in_child() -> None:
    """Otherwise a forked child would keep the nodes alive after its parent's death."""
    for node in list(_launched):
        node._status = 0
        node._folder = ""
        node.detach()


os.register_at_fork(after_in_child=_detach_in_child)
