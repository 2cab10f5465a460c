"""Starts pdb in a worker's thread, with a session of the worker's for its terminal."""

import bdb
import io
import linecache
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from traceback import walk_tb
from types import FrameType, TracebackType

from shoal._core.ids import NO_ACTOR, NO_TASK, job_of_hex
from shoal._core.protocol.addresses import name_of
from shoal._core.protocol.messages import DebugStatus, Frame, Pause, ReadSource
from shoal._core.worker.debug_sessions import DebugSessions
from shoal._core.worker.machine import WorkerMachine
from shoal._core.worker.states import ServingState
from shoal._runtime.client.shell import OwnerShell
from shoal._runtime.debugging.frames import outwards
from shoal._runtime.debugging.remote_pdb import RemotePdb, debugger_of, program_frames
from shoal._runtime.debugging.sampling import encodable
from shoal._runtime.worker.printing import diverting_prints
from shoal.exceptions import RayError

_SOURCE_TIMEOUT_S = 2.0


class Debuggers:
    """The entries to the debugger. It must be made inside a step."""

    def __init__(self, shell: OwnerShell, worker: WorkerMachine) -> None:
        self._shell = shell
        self._worker = worker
        self._sessions = DebugSessions(shell.agent, shell.endpoint.outbox, shell.loop.clock)
        shell.endpoint.router.add(self._sessions)

    def set_trace(self, frame: FrameType, header: str | None, commands: Sequence[str]) -> None:
        if any(each.f_code is RemotePdb.interaction.__code__ for each in outwards(frame)):
            return  # In code that was called from the prompt, where nothing is traced.
        debugger = debugger_of(frame) or self._new_debugger(error=None)
        debugger.header = header
        debugger.rcLines += commands
        debugger.pause_in(frame)

    def post_mortem(self, error: BaseException | None, traceback: TracebackType | None) -> None:
        frames = [frame for frame, _ in walk_tb(traceback)]
        # Without frames of the program's, the error is one of pickling, say.
        if traceback and program_frames(frames) and not isinstance(error, bdb.BdbQuit):
            self._new_debugger(error).inspect(error, traceback)

    def _new_debugger(self, error: BaseException | None) -> RemotePdb:
        return RemotePdb(
            lambda interrupt: SessionTerminal(
                self._shell, self._worker, self._sessions, interrupt, error
            )
        )


class SessionTerminal(io.TextIOBase):
    """The `Terminal` of a thread's pdb. Its thread reads the sockets while it waits for a line."""

    encoding = "utf-8"

    def __init__(
        self,
        shell: OwnerShell,
        worker: WorkerMachine,
        sessions: DebugSessions,
        interrupt: Callable[[], None],
        error: BaseException | None,
    ) -> None:
        self._shell = shell
        self._reactor = shell.reactor
        self._worker = worker
        self._sessions = sessions
        self._error_name = type(error).__name__ if error else ""
        self._open_line = ""
        self._thread: int | None = threading.get_ident()  # Until the session ends.
        self._lacking_source: set[str] = set()
        call = shell.current_call()
        # A thread or a coroutine may outlive the call that started it.
        self._call = call if call in self._reactor.step(worker.running.calls) else None
        listeners = [shell.job.driver]
        if self._call and job_of_hex(name_of(self._call.caller)) != shell.job.job_id:
            listeners.append(self._call.caller)  # A detached actor's own driver may be gone.
        self._session = self._reactor.step(sessions.begin, listeners, interrupt)

    @property
    def is_cancelled(self) -> bool:
        is_call_cancelled = self._call is not None and self._call.cancelled
        return is_call_cancelled or self._worker.state is ServingState.STOPPING

    @property
    def is_task(self) -> bool:
        return self._call is not None and self._call.ticket != 0

    def write(self, text: str) -> int:
        # While a statement runs, pdb makes this the `sys.stdout` of all threads.
        if threading.get_ident() != self._thread and sys.__stdout__ is not None:
            return sys.__stdout__.write(text)
        return self._add_output(text)

    def _add_output(self, text: str) -> int:
        if self._reactor.is_mid_step:
            self._sessions.write(self._session, encodable(text))
        else:
            self._reactor.step(self._sessions.write, self._session, encodable(text))
        self._open_line = (self._open_line + text).rpartition("\n")[2]
        return len(text)

    def showing_prints(self) -> AbstractContextManager[None]:
        return diverting_prints(self._add_output)

    def read_command(self) -> str | None:
        session = self._session
        prompt, self._open_line = encodable(self._open_line), ""
        self._reactor.step(self._sessions.ask_for_line, session, prompt)
        self._reactor.wait_until(
            lambda: session.status is not DebugStatus.PROMPTING or self.is_cancelled
        )
        return None if self.is_cancelled else session.line

    def fetch_source(self, path: str) -> None:
        if path in self._lacking_source or linecache.getlines(path):
            return
        self._lacking_source.add(path)
        driver = self._shell.job.driver
        try:
            lines = self._shell.ask(driver, ReadSource(driver, encodable(path)), _SOURCE_TIMEOUT_S)
        except (TimeoutError, RayError):
            return
        if lines:  # With no time of modification, it is never checked against a file.
            linecache.cache[path] = (sum(map(len, lines)), None, lines, path)

    def stop(self, frame: Frame, location: str) -> None:
        role, call = self._shell.role, self._call
        assert role is not None
        task, title, actor_id = NO_TASK, "a thread", NO_ACTOR
        if role.info is not None:
            title, actor_id = role.info.class_name, role.info.actor_id
        if call is not None:
            task, title = call.task_id, role.title(call)
        pause = Pause(
            worker=self._shell.address,
            session=self._session.number,
            pid=os.getpid(),
            title=title,
            frame=frame,
            since=time.time(),
            task=task,
            actor_id=actor_id,
            error=self._error_name,
        )
        self._reactor.step(self._sessions.stop, self._session, pause, encodable(location))

    def resume(self) -> None:
        self._reactor.step(self._sessions.resume, self._session)

    def end(self, status: DebugStatus) -> None:
        self._thread = None
        self._reactor.step(self._sessions.end, self._session, status)
