"""Sends what user code prints to the job's driver, and to the agent, which sends it to the head.

A line is sent before the result that follows it. What C code or a subprocess writes to the
descriptors themselves takes a slower way, through a pipe to the agent.
"""

import contextlib
import io
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator

from shoal._core.ids import NO_TASK, TaskId, creation_task_id
from shoal._core.protocol.messages import KeepLastLines, Output, Printed
from shoal._runtime.client.shell import OwnerShell
from shoal.exceptions import RayError

_LONGEST_PIECE = 2**16
_TASKS_REMEMBERED = 1000


class _Diversion(threading.local):
    """Where a thread's prints go instead, if anywhere."""

    write: Callable[[str], object] | None = None


_diversion = _Diversion()


@contextlib.contextmanager
def diverting_prints(write: Callable[[str], object]) -> Iterator[None]:
    """Only this thread's, on both streams, and also those of log handlers that hold a stream."""
    earlier, _diversion.write = _diversion.write, write
    try:
        yield
    finally:
        _diversion.write = earlier


class _Forwarder(io.RawIOBase):
    """The raw stream under `sys.stdout` or `sys.stderr`. It passes on whole lines."""

    def __init__(
        self, fd: int, send: Callable[[bytes, int], None], unfinished: set["_Forwarder"]
    ) -> None:
        self.name = "<stderr>" if fd == 2 else "<stdout>"
        self._fd = fd
        self._send = send
        self._unfinished = unfinished
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        """In a forked child, the unfinished line and the lock's holder are the parent's."""
        _diversion.write = None
        self._partial = b""
        self._lock = threading.RLock()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._fd

    def write(self, data: bytes) -> int:  # type: ignore[override]
        if _diversion.write is not None:
            _diversion.write(str(data, "utf-8", "replace"))
            return len(data)
        with self._lock:
            text = self._partial + data
            end = text.rfind(b"\n") + 1 if len(text) < _LONGEST_PIECE else _boundary(text)
            self._partial = text[end:]
            if self._partial:
                self._unfinished.add(self)
        if end:
            self._send(text[:end], self._fd)
        return len(data)

    def flush(self) -> None:
        with self._lock:
            text, self._partial = self._partial, b""
        if text:
            self._send(text, self._fd)


def _boundary(text: bytes) -> int:
    """Where to cut a long text without splitting a character of UTF-8."""
    for end in range(len(text), len(text) - 4, -1):
        if text[end - 1] < 0x80:  # A whole character.
            return end
        if text[end - 1] >= 0xC0:  # The first byte of a longer one.
            return end - 1
    return len(text)


class Printing:
    """Takes over `sys.stdout` and `sys.stderr`. `label` gives what each line is marked with."""

    def __init__(self, shell: OwnerShell, label: Callable[[], str]) -> None:
        self.unfinished: set[_Forwarder] = set()  # Those that may hold a line without its end.
        self._shell = shell
        self._label = label
        self._pid = os.getpid()
        self._printers = deque([NO_TASK], _TASKS_REMEMBERED)  # The latest tasks that have printed.
        self._readers = (
            [shell.job.driver, shell.agent] if shell.job.log_to_driver else [shell.agent]
        )
        # Kept, or they would close their buffers when a program wraps those anew.
        self._streams = self._redirect(sys.__stdout__, 1), self._redirect(sys.__stderr__, 2)
        sys.stdout, sys.stderr = self._streams

    def finish_lines(self) -> None:
        """Sends the lines that lack their end."""
        for forwarder in list(self.unfinished):
            self.unfinished.discard(forwarder)
            forwarder.flush()

    def keep_last_lines(self, task: TaskId) -> None:
        """For a task that has failed. What it has printed is then kept in preference to others'."""
        self.finish_lines()
        if task in self._printers:
            with contextlib.suppress(RayError):
                self._shell.reactor.step(self._post_to_agent, KeepLastLines(task))

    def flush(self) -> None:
        """Sends everything, also from buffered streams that the program has put in place."""
        for stream in sys.stdout, sys.stderr:
            with contextlib.suppress(Exception):
                stream.flush()
        self.finish_lines()

    def _redirect(self, stream: io.TextIOWrapper | None, fd: int) -> io.TextIOWrapper:
        """The stream stays the same object, since preloaded packages have log handlers on it."""
        assert stream is not None
        forwarder = _Forwarder(fd, self._send, self.unfinished)
        io.TextIOWrapper.__init__(
            stream, forwarder, "utf-8", "backslashreplace", write_through=True
        )
        stream.mode = "w"  # type: ignore[misc]
        return stream

    def _send(self, data: bytes, fd: int) -> None:
        shell, reactor = self._shell, self._shell.reactor
        if reactor.is_mid_step or reactor.failure is not None:
            os.write(fd, data)
            return
        printed = Printed(
            text=data.decode(errors="replace"),
            is_stderr=fd == 2,
            label=self._label(),
            pid=self._pid,
            task=self._current_task_id(),
        )
        try:
            reactor.step(self._post, printed)
            # Bounds what a flood of prints can queue.
            reactor.wait_until(lambda: not any(map(shell.endpoint.backlog, self._readers)))
        except RayError:
            os.write(fd, data)

    def _current_task_id(self) -> TaskId:
        if call := self._shell.current_call():
            return call.task_id
        role = self._shell.role
        return creation_task_id(role.info.actor_id) if role and role.info else NO_TASK

    def _post(self, printed: Printed) -> None:
        shell, outbox = self._shell, self._shell.endpoint.outbox
        if shell.job.log_to_driver:
            label = f"{printed.label} pid={printed.pid}".lstrip()
            outbox[shell.job.driver].append(Output(printed.text, printed.is_stderr, label))
        outbox[shell.agent].append(printed)
        if printed.task != self._printers[-1]:
            self._printers.append(printed.task)

    def _post_to_agent(self, message: KeepLastLines) -> None:
        self._shell.endpoint.outbox[self._shell.agent].append(message)
