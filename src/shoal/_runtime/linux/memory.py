"""How much memory is in use, and by which processes."""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

from shoal._runtime.limits import shortage_in
from shoal._runtime.linux import cgroups
from shoal._runtime.linux.processes import all_pids

MACHINE = "machine"

_KIB = 1024  # The unit of /proc/meminfo.


class _CgroupFiles(NamedTuple):
    limit: str
    usage: str


_V1 = _CgroupFiles(limit="memory.limit_in_bytes", usage="memory.usage_in_bytes")
_V2 = _CgroupFiles(limit="memory.max", usage="memory.current")


class MemoryGauge:
    """Measures the machine's memory, or that of the cgroup that will run out first."""

    def __init__(
        self, cgroup_root: str = cgroups.ROOT, membership: str = cgroups.MEMBERSHIP
    ) -> None:
        total = _fields("/proc/meminfo")[b"MemTotal:"] * _KIB
        self._limited_cgroups = [
            (folder, files)
            for folder in cgroups.cgroup_folders(cgroup_root, membership, "memory")
            for files in (_V2, _V1)
            if 0 < _number(folder, files.limit) < total
        ]

    def read(self) -> tuple[int, int]:
        """Bytes in use and the limit. Caches are not counted: the kernel can drop them."""
        return max(self.read_each().values(), key=lambda reading: reading[0] / reading[1])

    def read_each(self) -> dict[str, tuple[int, int]]:
        """Like `read`, for `MACHINE` and for the folder of each cgroup that has a limit."""
        machine = _fields("/proc/meminfo")
        total = machine[b"MemTotal:"] * _KIB
        available = machine.get(b"MemAvailable:", machine[b"MemFree:"]) * _KIB
        readings = {MACHINE: (total - available, total)}
        for folder, files in self._limited_cgroups:
            stat = _fields(os.path.join(folder, "memory.stat"))
            if files is _V1:
                cache = stat.get(b"total_inactive_file", 0) + stat.get(b"total_active_file", 0)
                # Version 1 does not say how much of the kernel's memory is its cache of names and
                # inodes. Where the amount matters, most is.
                kernel = _number(folder, "memory.kmem.usage_in_bytes")
                cache += min(kernel, machine.get(b"SReclaimable:", 0) * _KIB)
            else:
                cache = stat.get(b"inactive_file", 0) + stat.get(b"active_file", 0)
                cache += stat.get(b"slab_reclaimable", 0)
            if limit := _number(folder, files.limit):
                readings[folder] = (_number(folder, files.usage) - cache, limit)
        return readings


class ProcessMemory(NamedTuple):
    pid: int
    process_group: int
    command: str
    private_bytes: int  # Resident, and not shared with other processes.


def memory_of_processes() -> Iterator[ProcessMemory]:
    """Of every process on the machine that this one can see."""
    page_size = os.sysconf("SC_PAGE_SIZE")
    for pid in all_pids():
        try:
            with open(f"/proc/{pid}/statm", "rb") as statm:
                _, resident, shared, *_ = map(int, statm.read().split())
            with open(f"/proc/{pid}/comm", encoding="utf-8", errors="replace") as comm:
                command = comm.read().strip()
            group = os.getpgid(pid)
        except OSError:  # It has ended.
            continue
        yield ProcessMemory(pid, group, command, (resident - shared) * page_size)


def private_memory_exceeds(pid: int, limit: int) -> bool:
    """Whether a process has more bytes than this that no other shares, such as its fork server."""
    resident = _read(f"/proc/{pid}/statm").split()[1:3]
    if not resident or (int(resident[0]) - int(resident[1])) * os.sysconf("SC_PAGE_SIZE") <= limit:
        return False  # The usual case. The next file takes milliseconds for each gigabyte.
    fields = _fields(f"/proc/{pid}/smaps_rollup", skipped_lines=1)
    # The first includes what only this process has touched of the store, and the second its part
    # of the pages that it shares.
    anonymous = fields.get(b"Pss_Anon:", fields.get(b"Anonymous:", 0))
    return min(fields.get(b"Private_Dirty:", 0), anonymous) * _KIB > limit


def oom_kill_count() -> int:
    """How many processes the kernel has killed to free memory since the machine started."""
    return _fields("/proc/vmstat").get(b"oom_kill", 0)


def _fields(path: str, skipped_lines: int = 0) -> dict[bytes, int]:
    """For a file with a name and a number on each line."""
    lines = map(bytes.split, _read(path).splitlines()[skipped_lines:])
    return {words[0]: int(words[1]) for words in lines if len(words) > 1}


def _number(folder: str, name: str) -> int:
    """0 if the file is missing, or says "max"."""
    with contextlib.suppress(ValueError):
        return int(_read(os.path.join(folder, name)))
    return 0


def _read(path: str) -> bytes:
    """Empty if this system lacks the file."""
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        if shortage_in(error):
            raise
        return b""
