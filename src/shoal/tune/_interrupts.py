"""Lets Ctrl-C end an experiment between two turns of its loop."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def noting_ctrl_c() -> Iterator[list[int]]:
    """The first press is only noted, so that the turn can end. A second interrupts."""
    presses: list[int] = []

    def note(number: int, frame: object) -> None:
        presses.append(number)
        if len(presses) > 1:
            raise KeyboardInterrupt

    is_ours = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )
    if is_ours:
        signal.signal(signal.SIGINT, note)
    try:
        yield presses
    finally:
        if is_ours:
            signal.signal(signal.SIGINT, signal.default_int_handler)
