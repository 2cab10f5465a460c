"""Cgroups of version 2 with a memory limit, made inside one that was delegated to this process.

Being allowed to write a cgroup is not enough: root may write them all, and systemd manages them.
Only one that carries systemd's mark of delegation (`Delegate=yes`) is ever changed.
"""

import contextlib
import os
from pathlib import Path

from shoal._runtime.linux import cgroups
from shoal._runtime.linux.processes import is_running

_MARKS = ("user.delegate", "trusted.delegate")
# A cgroup that has limited children may have no processes itself, so they are moved to this child.
_NODE_CGROUP = "shoal-node"
_JOB_PREFIX = "shoal-job-"


def find_delegated(root: str = cgroups.ROOT, membership: str = cgroups.MEMBERSHIP) -> Path | None:
    """This process's cgroup, if that was delegated to it with the memory controller."""
    folders = list(cgroups.cgroup_folders(root, membership, "memory"))
    if not folders:
        return None
    own = Path(folders[-1])  # Version 2 is listed last.
    folder = own.parent if own.name == _NODE_CGROUP else own
    for mark in _MARKS:
        with contextlib.suppress(OSError):
            if os.getxattr(folder, mark) == b"1":
                controllers = (folder / "cgroup.controllers").read_text().split()
                return folder if "memory" in controllers else None
    return None


class MemoryCgroup:
    """A cgroup whose processes the kernel kills together when they need more than the limit."""

    def __init__(self, delegated: Path, limit_bytes: int) -> None:
        """May raise `OSError`. A process can have one of these at a time."""
        _enable_memory_controller(delegated)
        _remove_abandoned(delegated)
        self._folder = delegated / f"{_JOB_PREFIX}{os.getpid()}"
        self._folder.mkdir()
        (self._folder / "memory.max").write_text(str(limit_bytes))
        (self._folder / "memory.oom.group").write_text("1")
        with contextlib.suppress(OSError):  # A kernel without swap lacks the file.
            (self._folder / "memory.swap.max").write_text("0")
        self._members = os.open(self._folder / "cgroup.procs", os.O_WRONLY | os.O_CREAT, 0o644)

    def enter(self) -> None:
        """Moves the calling process here. It takes no lock, so a forked child may call it."""
        os.write(self._members, b"0")

    def was_exceeded(self) -> bool:
        """Whether processes were killed for this limit, and not for the machine's memory."""
        try:
            lines = (self._folder / "memory.events").read_text().splitlines()
        except OSError:
            return False
        counts = {name: int(count) for name, count in map(str.split, lines)}
        return bool(counts.get("oom") and counts.get("oom_kill"))

    def remove(self) -> None:
        os.close(self._members)
        with contextlib.suppress(OSError):  # A process is stuck in it. A later job removes it.
            self._folder.rmdir()


def _enable_memory_controller(delegated: Path) -> None:
    control = delegated / "cgroup.subtree_control"
    if "memory" in control.read_text():
        return
    (delegated / _NODE_CGROUP).mkdir(exist_ok=True)
    for pid in (delegated / "cgroup.procs").read_text().split():
        with contextlib.suppress(ProcessLookupError):
            (delegated / _NODE_CGROUP / "cgroup.procs").write_text(pid)
    control.write_text("+memory")


def _remove_abandoned(delegated: Path) -> None:
    """Removes the cgroups of processes that were killed before they could."""
    for folder in delegated.glob(f"{_JOB_PREFIX}[0-9]*"):
        maker = int(folder.name.removeprefix(_JOB_PREFIX))
        if maker == os.getpid() or not is_running(maker):
            with contextlib.suppress(OSError):
                folder.rmdir()
