"""Defers signal handlers that raise, such as Ctrl-C's, while the runtime changes its state.

Python runs handlers in the main thread between any two instructions, and has no way to mask them.
So for the few microseconds of a step, the program's handlers are swapped for one that only notes
the signal.
"""

import _signal  # The `signal` module's wrappers cost several times more.
import os
from collections.abc import Callable
from types import FrameType
from typing import Any

Handler = Callable[[int, FrameType | None], Any]

_SIGNALS: tuple[int, ...] = (_signal.SIGALRM, _signal.SIGTERM, _signal.SIGINT)
_get_handler = _signal.getsignal
_set_handler = _signal.signal
_noted: dict[int, FrameType | None] = {}  # As in the kernel, a signal is pending once at most.
_latest_held: dict[int, Handler] = {}


def _note(number: int, frame: FrameType | None) -> None:
    _noted[number] = frame


def defer_signals(held: dict[int, Handler]) -> None:
    """Moves the handlers into `held`. The caller keeps that, since a signal may interrupt this."""
    global _latest_held
    _latest_held = held
    for number in _SIGNALS:
        handler = _get_handler(number)
        if callable(handler):
            held[number] = handler
            _set_handler(number, _note)


def resume_signals(held: dict[int, Handler]) -> None:
    """Puts the handlers back, and calls them for the signals that came meanwhile."""
    try:
        for number, handler in held.items():
            _set_handler(number, handler)
    except BaseException:  # From a handler that is back already. The rest must be put back too.
        resume_signals(held)
        raise
    held.clear()  # Or `_latest_held` would keep the handlers alive, and all that they refer to.
    while _noted:
        number, frame = _noted.popitem()
        _get_handler(number)(number, frame)


def _resume_in_child() -> None:
    """Another thread may have forked while the main one was deferring signals."""
    _noted.clear()
    for number, handler in _latest_held.items():
        if _get_handler(number) is _note:
            _set_handler(number, handler)


os.register_at_fork(after_in_child=_resume_in_child)
