"""Kills workers and what they have started, but lets their *cleaners* finish.

`multiprocessing`, joblib and PyTorch each start a cleaner: a process that removes their files in
/dev/shm once all who use them have ended. Without it, the files would hold memory until a reboot.
"""

import contextlib
import os
import signal
from collections.abc import Iterable

from shoal._runtime.linux.processes import command_line, descendants


def is_cleaner(pid: int) -> bool:
    """False once it has ended."""
    program, *arguments = command_line(pid) or [""]
    return program.endswith("torch_shm_manager") or any(
        "resource_tracker import main" in argument for argument in arguments
    )


def groups_with_cleaners(pids: Iterable[int]) -> set[int]:
    """The process groups of the cleaners among these processes and their descendants."""
    groups = set()
    for pid in pids:
        for cleaner in filter(is_cleaner, [pid, *descendants(pid)]):
            with contextlib.suppress(ProcessLookupError):
                groups.add(os.getpgid(cleaner))
    return groups


def kill(pid: int, with_group: bool) -> None:
    """Without its group, its children live until they are found as orphans."""
    for send in (os.kill, os.killpg) if with_group else (os.kill,):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            send(pid, signal.SIGKILL)
