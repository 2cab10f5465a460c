"""Shows the driver's user what workers print, and the errors that nobody asked about."""

import contextlib
import os
import pickle
import sys
import threading
from collections import deque
from collections.abc import Callable

from shoal.wire.messages import ErrorIgnored, Output

_QUIET_VARIABLE = "RAY_IGNORE_UNHANDLED_ERRORS"


class Printer:
    """Queues during a step and prints after it, because the streams are the program's code."""

    def __init__(self, wanted: Callable[[], None]) -> None:
        self.pending: deque[Output | ErrorIgnored] = deque()
        self._wanted = wanted
        self._lock = threading.RLock()
        self._is_printing = False

    def on_output(self, peer: str, message: Output) -> None:
        self.pending.append(message)
        self._wanted()

    def on_error_ignored(self, peer: str, message: ErrorIgnored) -> None:
        if os.environ.get(_QUIET_VARIABLE, "0") in ("", "0"):
            self.pending.append(message)
            self._wanted()

    def drain(self) -> None:
        """Returns once all that has arrived is printed, whichever thread prints it."""
        with self._lock:
            if self._is_printing:
                return
            try:
                self._is_printing = True
                while self.pending:
                    with contextlib.suppress(Exception):  # A closed stream is not our failure.
                        _print(self.pending[0])
                    self.pending.popleft()
            finally:
                self._is_printing = False


def _print(message: Output | ErrorIgnored) -> None:
    if isinstance(message, ErrorIgnored):
        stream = sys.stderr
        text = f"Unhandled error (hide with {_QUIET_VARIABLE}=1): {pickle.loads(message.data)}\n"
    else:
        stream = sys.stderr if message.is_stderr else sys.stdout
        prefix = f"\x1b[36m({message.label})\x1b[0m" if stream.isatty() else f"({message.label})"
        lines = message.text.removesuffix("\n").split("\n")
        text = "".join(f"{prefix} {line}\n" for line in lines)
    try:
        stream.write(text)
    except UnicodeEncodeError as error:
        stream.write(text.encode(error.encoding, "backslashreplace").decode(error.encoding))
    stream.flush()
