"""Python's pdb, fitted to one call in a worker.

It shows and stops in the program's frames only, and lets go of the thread when the call returns.
Several coroutines of one event loop may each have one, and share the thread's trace function.
"""

import ctypes
import dis
import pdb
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import FrameType, TracebackType
from typing import Any, Protocol

from shoal._core.protocol.messages import DebugStatus, Frame
from shoal._runtime.debugging.frames import is_runtime, outwards, program_positions
from shoal._runtime.debugging.sampling import describe_place

_SUSPENDING = {dis.opmap["YIELD_VALUE"], dis.opmap["RESUME"]}  # Which it is depends on the version.


class Terminal(Protocol):
    """What pdb talks to, and what it must know of its call."""

    @property
    def is_cancelled(self) -> bool:
        """Whether the call or the worker is to end, so that nobody must be waited for."""

    @property
    def is_task(self) -> bool: ...

    def write(self, text: str) -> int: ...

    def flush(self) -> None: ...

    def showing_prints(self) -> AbstractContextManager[None]:
        """Meanwhile, what this thread prints is written here."""

    def read_command(self) -> str | None:
        """Waits for a line. None if the call is cancelled."""

    def fetch_source(self, path: str) -> None:
        """Puts a file in `linecache` that only the driver has."""

    def stop(self, frame: Frame, location: str) -> None: ...

    def resume(self) -> None: ...

    def end(self, status: DebugStatus) -> None: ...


class _Tracing(threading.local):
    """The debuggers that are tracing this thread, and the trace function from before them."""

    def __init__(self) -> None:
        self.debuggers: list[RemotePdb] = []
        self.usual: Any = None


_tracing = _Tracing()


def debugger_of(frame: FrameType) -> "RemotePdb | None":
    """The one that is stepping through this frame's call already."""
    callers = list(outwards(frame))
    return next((each for each in _tracing.debuggers if each.outermost in callers), None)


def program_frames(frames: Sequence[FrameType]) -> list[FrameType]:
    """Of frames that are given from the outermost on."""
    positions = program_positions([frame.f_code.co_filename for frame in frames])
    return [frames[position] for position in positions]


class _Input:
    """The standard input of pdb."""

    def __init__(self, terminal: Terminal) -> None:
        self._terminal = terminal

    def readline(self) -> str:
        line = self._terminal.read_command()
        return "" if line is None else f"{line}\n"


class RemotePdb(pdb.Pdb):
    """`open_terminal` is given the function that makes the running code stop."""

    def __init__(self, open_terminal: Callable[[Callable[[], None]], Terminal]) -> None:
        self.header: str | None = None  # Shown at the next stop.
        self.outermost: FrameType | None = None  # Of the program's. The session ends with it.
        self._callers: list[FrameType] = []  # The frames at the latest breakpoint.
        self._thread = threading.get_ident()
        self._is_at_prompt = False
        self._has_ended = False
        self._terminal = terminal = open_terminal(self._interrupt)
        # A worker's SIGINT is for cancelling, and a .pdbrc on its node is not the user's.
        super().__init__(
            stdin=_Input(terminal),  # type: ignore[arg-type]
            stdout=terminal,  # type: ignore[arg-type]
            nosigint=True,
            readrc=False,
        )

    def pause_in(self, frame: FrameType) -> None:
        """Starts tracing, so that the thread stops as soon as it is back in this frame."""
        self._callers = list(outwards(frame))
        self.outermost = self.outermost or (program_frames(self._callers[::-1]) or [frame])[0]
        if not _tracing.debuggers:
            _tracing.usual = sys.gettrace()
        if self not in _tracing.debuggers:
            _tracing.debuggers.append(self)
        self.set_trace(frame)

    def inspect(self, error: BaseException | None, entries: TracebackType) -> None:
        """Debugs the frames of an exception, in which nothing can run any more."""
        if error is not None:
            self.header = "".join(traceback.format_exception_only(error)).rstrip()
        self.reset()
        self.interaction(None, entries)

    # What pdb calls

    def trace_dispatch(self, frame: FrameType, event: str, arg: Any) -> Any:
        if self._has_ended:
            return None
        trace = super().trace_dispatch(frame, event, arg)
        if event == "return" and frame is self.outermost and not _is_suspending(frame):
            self._end(DebugStatus.CONTINUED)
        return None if self._has_ended else trace

    def stop_here(self, frame: FrameType) -> bool:
        return super().stop_here(frame) and self._belongs_to_call(frame)

    def break_here(self, frame: FrameType) -> bool:
        return self._belongs_to_call(frame) and super().break_here(frame)

    def get_stack(
        self, f: FrameType | None, t: TracebackType | None
    ) -> tuple[list[tuple[FrameType, int]], int]:
        stack, _ = super().get_stack(f, t)
        shown = program_frames([frame for frame, _ in stack])
        stack = [entry for entry in stack if entry[0] in shown or entry[0] is f]
        for frame, _ in stack:
            self._terminal.fetch_source(frame.f_code.co_filename)
        return stack, len(stack) - 1

    def interaction(self, frame: FrameType | None, entries: Any) -> None:
        stack, _ = self.get_stack(frame, entries)
        innermost, line = stack[-1]
        header, self.header = f"{self.header}\n" if self.header else "", None
        self._terminal.write(header)
        location = f"{header}> {self.format_stack_entry(stack[-1], pdb.line_prefix)}\n"
        code = innermost.f_code
        try:
            self._is_at_prompt = True
            self._terminal.stop(describe_place(code.co_filename, line, code.co_qualname), location)
            super().interaction(frame, entries)
        except BaseException:  # The task has been cancelled, or the worker is stopping.
            self._end(DebugStatus.CANCELLED)
            raise
        finally:
            self._is_at_prompt = False
        if self._terminal.is_cancelled:
            self._end(DebugStatus.CANCELLED)
            if self._terminal.is_task and frame is not None:  # pdb has caught the first one.
                raise KeyboardInterrupt
        elif frame is None:
            self._end(DebugStatus.CONTINUED)
        elif self.quitting:
            self._end(DebugStatus.ABORTED)
        elif sys.gettrace() is None:  # `continue`, with no breakpoint of pdb's left to stop at.
            self._end(DebugStatus.CONTINUED)
        else:
            self._terminal.resume()

    def precmd(self, line: str) -> str:
        return "continue" if self._terminal.is_cancelled else super().precmd(line)

    def onecmd(self, line: str) -> bool:
        with self._terminal.showing_prints():
            return super().onecmd(line)

    def default(self, line: str) -> None:
        """Before Python 3.13, `where` and `up` would undo an assignment to a local variable."""
        super().default(line)
        if sys.version_info < (3, 13):
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self.curframe), 0)

    def lookupmodule(self, filename: str) -> str | None:
        """Lets `break script.py:12` name a file of the stack that is not on this node."""
        paths = [frame.f_code.co_filename for frame, _ in self.stack]
        in_stack = (path for path in paths if f"/{path}".endswith(f"/{filename}"))
        return super().lookupmodule(filename) or next(in_stack, None)

    def do_run(self, arg: str) -> None:
        """A call in a worker cannot be restarted from here."""
        self.error("A call in a worker cannot be restarted from here.")

    do_restart = do_run

    def do_interact(self, arg: str) -> None:
        """It is not available in a worker. Type statements at this prompt."""
        self.error("`interact` is not available in a worker. Type statements at this prompt.")

    def _belongs_to_call(self, frame: FrameType) -> bool:
        """Not if the runtime has called it, which may hold its lock, or is running another call."""
        for caller in outwards(frame):
            path = caller.f_code.co_filename
            if is_runtime(path) or "/asyncio/" in path:
                return False
            if caller in self._callers:
                return any(each is self.outermost for each in outwards(caller))
        return False

    def _interrupt(self) -> None:
        """From another thread: has this one stop at its next line."""
        if not self._is_at_prompt:
            self.set_step()
            for frame in outwards(sys._current_frames().get(self._thread)):
                if self._belongs_to_call(frame):
                    frame.f_trace = self.trace_dispatch

    def _end(self, status: DebugStatus) -> None:
        if self._has_ended:
            return
        self._has_ended = True
        if self in _tracing.debuggers:
            _tracing.debuggers.remove(self)
            others = _tracing.debuggers
            sys.settrace(others[-1].trace_dispatch if others else _tracing.usual)
        self._clear_own_breaks()
        # Frames would keep the call's variables alive.
        for frame in self._callers:
            if frame.f_trace == self.trace_dispatch:
                frame.f_trace = None
        self._callers = []
        self.outermost = self.botframe = self.stopframe = self.returnframe = None
        self._terminal.end(status)

    def _clear_own_breaks(self) -> None:
        """pdb keeps breakpoints for the whole process, and would give them to the next call."""
        for path, lines in list(self.breaks.items()):
            for line in list(lines):
                self.clear_break(path, line)


def _is_suspending(frame: FrameType) -> bool:
    """A generator or a coroutine is traced as if it returned whenever it yields or awaits."""
    return frame.f_code.co_code[frame.f_lasti] in _SUSPENDING
