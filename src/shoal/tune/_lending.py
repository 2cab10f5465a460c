"""Lends out a trial's CPU while it waits for its tasks through futures or asyncio.

`get` and `wait` do that by themselves, but `await ref` and `ref.future().result()` keep the CPU.
With a trial on every CPU, their tasks would never run.
"""

import contextlib
import sys
import threading
import time
from typing import Any

import shoal
from shoal.exceptions import RayError

_LOOK_S = 0.5
_IDLE_SHARE = 0.05
_WAITING_ROOMS = ("concurrent.futures", "asyncio")


def lend_while_stalled(mailbox: Any) -> None:
    """For as long as this process lives. The calling thread is the one that is watched."""
    arguments = (threading.get_ident(), mailbox)
    threading.Thread(target=_watch, args=arguments, name="lender", daemon=True).start()


def _watch(thread: int, mailbox: Any) -> None:
    is_stalled = False
    with contextlib.suppress(RayError):
        while True:
            used = time.process_time()
            if is_stalled:
                shoal.get(mailbox.nap.remote(_LOOK_S))
            else:
                time.sleep(_LOOK_S)
            is_idle = time.process_time() - used < _IDLE_SHARE * _LOOK_S
            is_stalled = is_idle and _waits_for_a_future(thread)


def _waits_for_a_future(thread: int) -> bool:
    frame = sys._current_frames().get(thread)
    while frame is not None and frame.f_globals.get("__name__") in ("threading", "selectors"):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__", "").startswith(_WAITING_ROOMS)
