"""Tells a folder that a running node uses from one that a killed node has left.

A node locks its folders, and then notes in each which machine and which boot it runs in. The lock
alone would not do: machines may share a temporary folder, and not see each other's locks.
"""

import contextlib
import fcntl
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from shoal._runtime.files.tmpfiles import keep_folder
from shoal._runtime.linux.processes import boot_id

CLAIM_FILE = "claim"


def claim_folder(folder: str) -> int:
    """The folder counts as in use until the returned descriptor is closed."""
    fd = keep_folder(folder)
    with contextlib.suppress(OSError):
        Path(folder, CLAIM_FILE).write_bytes(f"{boot_id()} {_this_machine()}".encode())
    return fd


@contextlib.contextmanager
def lock_if_abandoned(folder: str) -> Iterator[bool]:
    """Gives whether the node that claimed a folder is certain to have ended.

    If so, it is the only one to be told that until the block ends.
    """
    with contextlib.ExitStack() as cleanup:
        try:
            boot, _, machine = Path(folder, CLAIM_FILE).read_bytes().decode().partition(" ")
            is_abandoned = boot == boot_id() or machine == _this_machine()
            if is_abandoned:
                cleanup.callback(os.close, fd := os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (OSError, ValueError):
            is_abandoned = False
        yield is_abandoned


def _this_machine() -> str:
    """The same after a reboot. Machines that are made from one image may share either part."""
    machine_id = b""
    with contextlib.suppress(OSError):
        machine_id = Path("/etc/machine-id").read_bytes().strip()
    return ascii((socket.gethostname(), machine_id))
