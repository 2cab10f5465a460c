"""Shows the driver's user what workers print, and the errors that nobody asked about."""

import contextlib
import pickle
import sys
import threading
from collections import deque
from typing import TextIO

from shoal._core.protocol.messages import ErrorIgnored, Output
from shoal._support.variables import late_flag

_QUIET_VARIABLE = "RAY_IGNORE_UNHANDLED_ERRORS"
_CURSOR_UP = "\x1b[A"


class OutputPrinter:
    """Queues output during a step, and prints it afterwards."""

    def __init__(self) -> None:
        self.has_news = False  # Whether output has come that no thread has begun to print.
        self.pending: deque[Output | ErrorIgnored] = deque()
        self.reports_errors = True
        self._lock = threading.RLock()
        self._is_printing = False
        self._lines = _LineWriter()

    def on_output(self, peer: str, message: Output) -> None:
        self.pending.append(message)
        self.has_news = True

    def on_error_ignored(self, peer: str, message: ErrorIgnored) -> None:
        if self.reports_errors and not late_flag(_QUIET_VARIABLE, False):
            self.pending.append(message)
            self.has_news = True

    def drain(self) -> None:
        """Returns once all that has arrived is printed, whichever thread prints it."""
        self.has_news = False
        with self._lock:
            if self._is_printing:
                return
            try:
                self._is_printing = True
                while self.pending:
                    with contextlib.suppress(Exception):  # A closed stream is not our failure.
                        self._lines.show(self.pending[0])
                    self.pending.popleft()
            finally:
                self._is_printing = False

    def finish(self) -> None:
        self.drain()
        with self._lock:
            self._lines.end_open_line()


class _LineWriter:
    """Prefixes each line with its source. A progress bar's line is left open, to be redrawn."""

    def __init__(self) -> None:
        self._open: tuple[TextIO, str] | None = None  # The stream and label of the open line.
        self._width = 0
        self._drawn: dict[tuple[TextIO, str], str] = {}  # What each unfinished bar last showed.

    def show(self, message: Output | ErrorIgnored) -> None:
        if isinstance(message, ErrorIgnored):
            error = pickle.loads(message.data)
            self.end_open_line()
            _write(sys.stderr, f"Unhandled error (hide with {_QUIET_VARIABLE}=1): {error}\n")
            return
        stream = sys.stderr if message.is_stderr else sys.stdout
        source = stream, message.label
        prefix = _prefix(stream, message.label)
        *lines, rest = message.text.split("\n")
        is_plain_text = "\r" not in rest and rest.replace(_CURSOR_UP, "")
        if is_plain_text:  # It lacks a newline, but other workers' output must not join it.
            lines.append(rest)
            rest = ""
        if lines and source in self._drawn:
            is_end_of_bar = not lines[0] or "\r" in lines[0].rstrip("\r")
            if is_end_of_bar:
                last_drawing = lines.pop(0)
                if last_drawing or self._open != source:
                    self._redraw(source, prefix, last_drawing)
                self.end_open_line()
            del self._drawn[source]
        if lines:
            self.end_open_line()
            _write(stream, "".join(f"{prefix}{line}\n" for line in lines))
        if "\r" in rest:
            self._redraw(source, prefix, rest)
        elif rest:  # A nested bar is moving the cursor back up to the outer one.
            _write(stream, rest)

    def end_open_line(self) -> None:
        if self._open is not None:
            stream, _label = self._open
            self._open = None
            self._width = 0
            with contextlib.suppress(Exception):  # The program may have closed that stream.
                _write(stream, "\n")

    def _redraw(self, source: tuple[TextIO, str], prefix: str, text: str) -> None:
        """The bars of several workers take turns on one line."""
        stream = source[0]
        if self._open is not None and self._open[0] is not stream:
            self.end_open_line()
        shown = text.rstrip("\r").rpartition("\r")[2] or self._drawn.get(source, "")
        line = f"{prefix}{shown}"
        _write(stream, f"\r{line:{self._width}}")
        self._open = source
        self._width = len(line)
        self._drawn[source] = shown


def _prefix(stream: TextIO, label: str) -> str:
    if late_flag("RAY_DISABLE_WORKER_LOG_PREFIX", False):
        return ""
    if late_flag("RAY_COLOR_PREFIX", stream.isatty()):
        return f"\x1b[36m({label})\x1b[0m "
    return f"({label}) "


def _write(stream: TextIO, text: str) -> None:
    try:
        stream.write(text)
    except UnicodeEncodeError as error:
        stream.write(text.encode(error.encoding, "backslashreplace").decode(error.encoding))
    stream.flush()
