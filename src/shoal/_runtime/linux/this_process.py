"""Changes how the kernel treats this process, and how others see it."""

import contextlib
import ctypes
import fcntl
import os
import signal
import sys
from collections.abc import Iterator
from types import CodeType

from shoal._runtime.linux.libc import LIBC
from shoal._runtime.linux.processes import stat_fields

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_ARG_START = 45  # Positions in the result of `stat_fields`.
_ARG_END = 46


def adopt_orphans() -> None:
    """From now on a descendant stays one when its parent ends, even if it has forked twice."""
    LIBC.prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


@contextlib.contextmanager
def dying_on_input(fd: int) -> Iterator[None]:
    """Until the block ends, the kernel ends this process if the socket gets input or is closed."""
    flags = fcntl.fcntl(fd, fcntl.F_GETFL)
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(fd, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(fd, fcntl.F_SETFL, flags | os.O_ASYNC)
    try:
        yield
    finally:
        fcntl.fcntl(fd, fcntl.F_SETFL, flags)


def other_threads() -> list[str]:
    """The names of all threads but the main one, whether Python knows of them or not."""
    names = []
    for thread in set(os.listdir("/proc/self/task")) - {str(os.getpid())}:
        with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/comm", "rb") as file:
            names.append(file.read().decode(errors="replace").strip())
    return names


def loaded_libraries() -> set[str]:
    """The paths of this process's shared libraries."""
    with open("/proc/self/maps", "rb") as maps:
        return {os.fsdecode(line.split(maxsplit=5)[-1].strip()) for line in maps if b".so" in line}


def volunteer_for_oom_kill() -> None:
    """If the kernel must kill a process to free memory, it now prefers this one."""
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "wb") as score:
        score.write(b"1000")


def set_title(name: str) -> None:
    """Names this process for `ps`, `top` and `nvidia-smi`.

    This overwrites the command line, of which Python has its own copy. The role stays in it.
    """
    title = f"shoal::{name}".encode(errors="replace")
    with contextlib.suppress(OSError):
        fields = stat_fields("self")
        start = int(fields[_ARG_START])
        size = int(fields[_ARG_END]) - start
        if size:  # Sandboxes such as gVisor give zeros.
            line = b"\0".join([title, sys.argv[0].encode(errors="replace")])
            ctypes.memmove(start, line[: size - 1].ljust(size, b"\0"), size)
        with open("/proc/self/comm", "wb", buffering=0) as file:
            file.write(title)


def interpreter_landmarks() -> tuple[int, int, int]:
    """The fields of `Landmarks` (`debugging/landmarks.py`). Only the main thread may call it."""
    thread_state = ctypes.pythonapi["PyThreadState_Get"]
    thread_state.restype = ctypes.c_void_p
    return sys.version_info.minor, thread_state(), id(CodeType)
