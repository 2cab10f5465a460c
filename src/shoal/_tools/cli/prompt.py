"""Reads a line from the user, and stops waiting for it when it is no longer needed."""

import signal
import threading
from collections.abc import Callable

import click

_CHECK_S = 0.5
_WAKE_SIGNAL = signal.SIGURG  # It is ignored by default, so a late one does no harm.


class InterruptedPromptError(Exception):
    """The line is no longer needed."""


def read_line(prompt: str, unless: Callable[[], bool]) -> str:
    """`unless` is called now and then, in another thread. Only a signal can end `input`."""
    is_over, is_unneeded = threading.Event(), threading.Event()
    reader = threading.get_ident()

    def watch() -> None:
        while not is_over.wait(_CHECK_S):
            if unless():
                is_unneeded.set()
                signal.pthread_kill(reader, _WAKE_SIGNAL)

    def interrupt(*_: object) -> None:
        if is_unneeded.is_set() and not is_over.is_set():
            raise InterruptedPromptError

    earlier = signal.signal(_WAKE_SIGNAL, interrupt)
    try:
        threading.Thread(target=watch, daemon=True).start()
        return _input(prompt)
    finally:
        is_over.set()
        signal.signal(_WAKE_SIGNAL, earlier)


def _input(prompt: str) -> str:
    """As in a shell, Ctrl-C discards what has been typed."""
    while True:
        try:
            return input(prompt).encode(errors="replace").decode()
        except KeyboardInterrupt:
            click.echo()
