"""What /proc says about the threads of another process, and how to signal just one of them."""

import ctypes
import enum
import errno
import os

from shoal._runtime.linux.libc import LIBC, last_error
from shoal._runtime.linux.processes import signal_set, stat_fields

# glibc has a function for this system call only since 2.30.
_SYS_TGKILL = {"x86_64": 234, "aarch64": 131, "riscv64": 131, "ppc64le": 250, "s390x": 241}


class ThreadState(enum.Enum):
    """What the kernel is doing with a thread."""

    SLEEPING = enum.auto()
    STOPPED = enum.auto()
    OTHER = enum.auto()


_STATES = {b"S": ThreadState.SLEEPING, b"T": ThreadState.STOPPED, b"t": ThreadState.STOPPED}


def thread_state(pid: int, thread: int) -> ThreadState:
    return _STATES.get(stat_fields(f"{pid}/task/{thread}")[0], ThreadState.OTHER)


def thread_count(pid: int) -> int:
    return len(os.listdir(f"/proc/{pid}/task"))


def caught_signals(pid: int) -> set[int]:
    """Those for which a process has a handler."""
    return signal_set(pid, b"SigCgt")


def signal_thread(pid: int, thread: int, signal: int) -> None:
    machine = os.uname().machine
    if hasattr(LIBC, "tgkill"):
        result = LIBC.tgkill(pid, thread, signal)
    elif machine in _SYS_TGKILL:
        result = LIBC.syscall(ctypes.c_long(_SYS_TGKILL[machine]), pid, thread, signal)
    else:
        raise OSError(errno.ENOSYS, f"On {machine}, this needs glibc 2.30 or later")
    if result < 0:
        raise last_error()
