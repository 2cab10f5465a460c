"""The kernel's running totals of CPU time, and of traffic to disks and networks."""

import contextlib
import os
from typing import NamedTuple

from shoal._runtime.linux import cgroups
from shoal._runtime.linux.processes import all_pids, stat_fields

TICKS_PER_S = os.sysconf("SC_CLK_TCK")

_SECTOR_BYTES = 512  # In /proc/diskstats, whatever the disk's own size.

# Positions in the result of `stat_fields`.
_STATE = 0
_PARENT = 1
_GROUP = 2
_SESSION = 3
_OWN_TIMES = slice(11, 13)
_CHILDREN_TIMES = slice(13, 15)
_START_TIME = 19
_RESIDENT_PAGES = 21


class CpuTicks(NamedTuple):
    busy: int
    idle: int  # With time that a hypervisor gave to other machines.


class DiskCounters(NamedTuple):
    read_bytes: int
    written_bytes: int
    reads: int
    writes: int


class NetworkCounters(NamedTuple):
    received_bytes: int
    sent_bytes: int
    is_hardware: bool  # Whether they are of the machine's own interfaces, and not a container's.


class ProcessStat(NamedTuple):
    parent: int
    group: int
    session: int
    start_time: int
    own_ticks: int
    reaped_ticks: int  # Of the children that it has waited for.
    resident_pages: int
    is_zombie: bool


def cpu_ticks(root: str = "/") -> dict[int, CpuTicks]:
    """Of each CPU that is online, by its number."""
    ticks = {}
    for name, *words in _lines(root, "proc/stat"):
        if name.startswith("cpu") and name != "cpu":
            user, nice, system, idle, iowait, irq, softirq, steal = map(int, words[:8])
            busy = user + nice + system + irq + softirq
            ticks[int(name.removeprefix("cpu"))] = CpuTicks(busy, idle + iowait + steal)
    return ticks


def cgroup_cpu_s(
    folder: str, cgroup_root: str = cgroups.ROOT, membership: str = cgroups.MEMBERSHIP
) -> float | None:
    """The CPU time of a cgroup, given as one of the `cpu` controller's folders."""
    for name, value in _lines(folder, "cpu.stat"):
        if name == "usage_usec":
            return int(value) / 1e6
    # Version 1 counts with another controller, which may have a tree of its own.
    path = os.path.relpath(folder, os.path.join(cgroup_root, "cpu"))
    counting = os.path.normpath(os.path.join(cgroup_root, "cpuacct", path))
    if counting in cgroups.cgroup_folders(cgroup_root, membership, "cpuacct"):
        for (nanoseconds,) in _lines(counting, "cpuacct.usage"):
            return int(nanoseconds) / 1e9
    return None


def disk_counters(root: str = "/") -> DiskCounters | None:
    """Of whole disks. Partitions, and RAID or loop devices on top of disks, would count twice."""
    disks = [
        DiskCounters(
            read_bytes=int(words[2]) * _SECTOR_BYTES,
            written_bytes=int(words[6]) * _SECTOR_BYTES,
            reads=int(words[0]),
            writes=int(words[4]),
        )
        for _, _, name, *words in _lines(root, "proc/diskstats")
        if os.path.exists(os.path.join(root, "sys/block", name, "device"))
    ]
    return DiskCounters(*map(sum, zip(*disks, strict=True))) if disks else None


def network_counters(root: str = "/") -> NetworkCounters | None:
    """Of the hardware's interfaces, since bridges, bonds and tunnels repeat their traffic.

    A container has none of those, so there all but loopback count.
    """
    lines = _lines(root, "proc/net/dev")
    if not lines:
        return None
    interfaces = {}
    for line in lines[2:]:
        name, _, numbers = " ".join(line).rpartition(":")
        if name != "lo":
            interfaces[name] = numbers.split()
    hardware = [
        name
        for name in interfaces
        if os.path.exists(os.path.join(root, "sys/class/net", name, "device"))
    ]
    counted = [interfaces[name] for name in hardware or interfaces]
    received, sent = sum(int(each[0]) for each in counted), sum(int(each[8]) for each in counted)
    return NetworkCounters(received, sent, bool(hardware))


def process_stats() -> dict[int, ProcessStat]:
    """Of every process that this one can see, by its id."""
    stats = {}
    for pid in all_pids():
        try:
            fields = stat_fields(pid)
        except (FileNotFoundError, ProcessLookupError, PermissionError):
            continue
        stats[pid] = ProcessStat(
            parent=int(fields[_PARENT]),
            group=int(fields[_GROUP]),
            session=int(fields[_SESSION]),
            start_time=int(fields[_START_TIME]),
            own_ticks=sum(map(int, fields[_OWN_TIMES])),
            reaped_ticks=sum(map(int, fields[_CHILDREN_TIMES])),
            resident_pages=int(fields[_RESIDENT_PAGES]),
            is_zombie=fields[_STATE] == b"Z",
        )
    return stats


def process_disk_bytes(pid: int) -> tuple[int, int] | None:
    """What a process and its reaped children have read from disks, and have written."""
    fields = dict(_lines("/proc", f"{pid}/io"))
    return (int(fields["read_bytes:"]), int(fields["write_bytes:"])) if fields else None


def open_file_count(pid: int) -> int | None:
    with contextlib.suppress(OSError):
        return len(os.listdir(f"/proc/{pid}/fd"))
    return None


def _lines(folder: str, name: str) -> list[list[str]]:
    """The words of each line. Empty if the file cannot be read."""
    try:
        with open(os.path.join(folder, name), encoding="ascii", errors="replace") as file:
            return [line.split() for line in file]
    except OSError:
        return []
