"""What /proc says about the threads of another process, and how to signal just one of them."""

import contextlib
import ctypes
import errno
import os
import re

from shoal._runtime.linux.libc import LIBC, last_error
from shoal._runtime.linux.processes import signal_set, stat_fields

# glibc has a function for this system call only since 2.30.
_SYS_TGKILL = {"x86_64": 234, "aarch64": 131, "riscv64": 131, "ppc64le": 250, "s390x": 241}
_SLEEPS = re.compile(rb"^voluntary_ctxt_switches:\s*(\d+)", re.MULTILINE)


def is_stopped(pid: int) -> bool:
    return stat_fields(pid)[0] in (b"T", b"t")


def thread_totals(pid: int) -> dict[int, tuple[float, int]]:
    """For each thread, its CPU seconds and how often it has gone to sleep."""
    totals = {}
    for thread in os.listdir(f"/proc/{pid}/task"):
        folder = f"/proc/{pid}/task/{thread}"
        with (
            contextlib.suppress(FileNotFoundError, ProcessLookupError),  # It has ended.
            open(f"{folder}/schedstat", "rb") as times,
            open(f"{folder}/status", "rb") as status,
        ):
            if sleeps := _SLEEPS.search(status.read()):
                totals[int(thread)] = int(times.read().split()[0]) / 1e9, int(sleeps[1])
    return totals


def blocked_signals(pid: int, thread: int) -> set[int]:
    """Those that a thread has masked, or whose handler it is running."""
    return signal_set(f"{pid}/task/{thread}", b"SigBlk")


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
