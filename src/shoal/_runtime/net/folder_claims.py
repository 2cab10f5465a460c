"""Tells a folder that a running node uses from one that a killed node has left.

A node locks its folders, and then marks them as claimed. So a claimed folder without a lock is
abandoned. That holds only on a local file system: on NFS or FUSE, other machines and other mounts
may not see the lock. Neither side takes its lock on trust, since a sandbox may make locks fail or
do nothing.
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator

from shoal._runtime.files.tmpfiles import keep_folder
from shoal._runtime.linux.files import is_on_local_file_system

CLAIM_FILE = "claim"


def claim_folder(folder: str) -> int:
    """The folder counts as in use until the returned descriptor is closed."""
    fd = keep_folder(folder)
    with contextlib.suppress(OSError):
        if is_on_local_file_system(folder) and _is_locked(folder):
            open(os.path.join(folder, CLAIM_FILE), "ab").close()
    return fd


@contextlib.contextmanager
def lock_if_abandoned(folder: str) -> Iterator[bool]:
    """Gives whether the node that claimed a folder is certain to have ended.

    If so, it is the only one to be told that until the block ends.
    """
    with contextlib.ExitStack() as cleanup:
        try:
            is_claimed = os.path.exists(os.path.join(folder, CLAIM_FILE))
            is_abandoned = is_claimed and is_on_local_file_system(folder)
            if is_abandoned:
                cleanup.callback(os.close, fd := os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_abandoned = _is_locked(folder)
        except OSError:
            is_abandoned = False
        yield is_abandoned


def _is_locked(folder: str) -> bool:
    """Whether a second lock is refused, which shows that the caller's own has taken effect."""
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(fd)
    return False
